import pytest
import torch


@pytest.fixture(scope="module")
def quick_interpreter():
    """Triton's interpreter patches its language anew at each call within a kernel. Once a launch is enough."""
    if not pytest.importorskip("triton").__version__.startswith("3.6."):
        yield
        return
    from triton.runtime import interpreter

    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_patch_lang", once)
        patch.setattr(interpreter.GridExecutor, "__call__", lambda *a, **k: patched.clear() or launch(*a, **k))
        yield


@pytest.fixture
def triton_ops(quick_interpreter):
    """Makes the Triton back end, with every output buffer poisoned and no op falling back."""
    from sfumato.ops.triton.backend import TritonOps
    from sfumato.ops.triton.card import Card

    def make(dtype):
        card = Card.of(torch.device("cuda:0" if torch.cuda.is_available() else "cpu"))
        card.poison = True
        return TritonOps(card, dtype, 1e-6)

    return make
