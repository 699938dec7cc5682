"""Each drafter's forward against its oracle, and what is refused at load."""

import json

import pytest
import torch
from gemmas import assistant, dflash, gemma, load, relative, write_dflash_gguf, write_gemma_gguf
from llamas import named_model
from safetensors.torch import load_file, save_file
from tiny import tiny_checkpoint

import sfumato

pytestmark = pytest.mark.filterwarnings("ignore:.*has no tokenizer")

IDS = torch.randint(5, 160, (80,), generator=torch.Generator().manual_seed(0)).tolist()
BACKENDS = ["reference", "cpu", "triton"]


def context(backend):
    """Past both windows; and past a page, where that does not take the interpreter."""
    return IDS[:14] if backend == "triton" else IDS


def cached(llm, ids):
    """A table of all but the last, after a prefill and a rejected draft; and the state that predicted the last."""
    runner = llm.engine.runner
    runner.prefill(table := runner.cache.open(), ids[:-3])
    hidden = runner.forward([table], [[*ids[-3:-1], 7]])[0].rows[1:2]
    runner.cache.rewind(table, len(ids) - 1)
    runner.cache.reserve(table, 16)
    return runner, table, hidden


@torch.no_grad()
def check_assistant(llm, target, oracle, ids):
    """transformers' own loop shows the drafter one key too many, so its forward is called by hand."""
    stack = target.model.language_model
    theirs = stack(input_ids=torch.tensor([ids[:-1]]), return_shared_kv_states=True, use_cache=False)
    kv = dict(theirs.shared_kv_states)
    kv["sliding_attention"] = tuple(part[:, :, -8:] for part in kv["sliding_attention"])
    (runner, table, hidden), token, state = cached(llm, ids), torch.tensor(ids[-1:]), theirs.last_hidden_state[:, -1:]
    model, draft, first = runner.drafter.model, [], hidden[0]
    for _ in range(2):
        inputs = torch.cat([stack.embed_tokens(token[None]), state], -1)
        result = oracle(inputs_embeds=inputs, position_ids=torch.tensor([[len(ids) - 1]]), shared_kv_states=kv)
        states, hidden = model.states(token.to(runner.device), hidden, runner.storage.metadata([table]), runner.storage)
        logits, state = result.logits[0], result.last_hidden_state
        if model.config.centroids:
            scored, ours = model.shortlist(states[0])
            assert set(scored[0].tolist()) == set((logits[0] > logits.min()).nonzero()[:, 0].tolist())
            assert relative(ours, logits.gather(1, scored.cpu())) < 1e-4
        else:
            assert relative(model.logits(states[0]), logits) < 1e-4
        assert relative(hidden, state[0]) < 1e-4
        draft += (token := logits.argmax(-1)).tolist()
    assert llm.backend == "triton" or runner.propose([table], ids[-1:], [first], 2) == [draft]


@torch.no_grad()
def check_dflash(llm, target, oracle, ids):
    stack, outputs = getattr(target.model, "language_model", target.model), []
    hooks = [
        stack.layers[n].register_forward_hook(lambda *call: outputs.append(call[2])) for n in oracle.target_layer_ids
    ]
    target(input_ids=torch.tensor([ids[:-1]]))
    for hook in hooks:
        hook.remove()
    block = stack.embed_tokens(torch.tensor([[ids[-1], 4, 4, 4, 4]]))  # which Gemma scales
    positions = torch.arange(len(ids) + 4)[None]
    logits = target.lm_head(oracle(positions, noise_embedding=block, target_hidden=torch.cat(outputs, -1)))[0, 1:]
    if cap := getattr(stack.config, "final_logit_softcapping", None):
        logits = (logits / cap).tanh() * cap
    runner, table, hidden = cached(llm, ids)
    model, token = runner.drafter.model, torch.tensor(ids[-1:], device=runner.device)
    states, _ = model.states(token, hidden, runner.storage.metadata([table]), runner.storage)
    assert relative(model.logits(states[0].contiguous()), logits) < 1e-4
    assert llm.backend == "triton" or runner.propose([table], ids[-1:], [hidden[0]], 3) == [
        logits[:3].argmax(-1).tolist()
    ]


@pytest.mark.parametrize(
    ("name", "centroids", "backend"),
    [*(("moe", False, one) for one in BACKENDS[:2]), *(("e2b", True, one) for one in BACKENDS)],
)
def test_an_assistant(tmp_path, name, centroids, backend, quick_interpreter):
    (oracle := assistant(name, centroids)).save_pretrained(tmp_path / "drafter")
    llm = load(tiny_checkpoint(tmp_path / "model", gemma(name)), backend, drafter=tmp_path / "drafter", context=128)
    check_assistant(llm, gemma(name), oracle, context(backend))


@pytest.mark.parametrize(
    ("name", "taps", "settings", "backend"),
    [
        *(("dense", [0, 2], {}, backend) for backend in BACKENDS),
        ("moe", [1, 3], {"is_causal": True}, "cpu"),  # a prefill must then finish its last layer
        ("e2b", [1, 3], {"use_sliding_window": False}, "cpu"),  # and here go on into the shared ones
        ("qwen3", [0, 1], {"layer_types": ["full_attention"] * 2}, "cpu"),
        ("llama", [0], {}, "reference"),
    ],
)
def test_dflash(tmp_path, name, taps, settings, backend, quick_interpreter):
    target = named_model(name) if name in ("qwen3", "llama") else gemma(name)
    text = target.config.get_text_config()
    oracle = dflash(text.num_hidden_layers, taps, text.hidden_size, text.vocab_size, **settings)
    oracle.save_pretrained(tmp_path / "drafter")
    target.save_pretrained(tmp_path / "model")
    check_dflash(
        load(tmp_path / "model", backend, drafter=tmp_path / "drafter", context=128), target, oracle, context(backend)
    )


def test_from_gguf_files_that_lie_beside_their_models(tmp_path):
    target = write_gemma_gguf(tmp_path / "gemma.gguf", gemma("dense"))
    oracle = write_gemma_gguf(tmp_path / "mtp-gemma.gguf", assistant("dense"), "q8_0")
    check_assistant(load(tmp_path, drafter=tmp_path), target, oracle, IDS)
    write_dflash_gguf(tmp_path / "dflash-gemma.gguf", oracle := dflash(4, [0, 2]))
    check_dflash(load(tmp_path, drafter=tmp_path / "dflash-gemma.gguf"), target, oracle, IDS)


def test_beside_a_quantised_model_it_is_packed_and_planned_for(tmp_path):
    from sfumato.llm import load_with
    from sfumato.loading.loader import Loader

    dflash(4, [0, 2]).save_pretrained(tmp_path / "drafter")
    plans, folder = [], tiny_checkpoint(tmp_path / "model", gemma("dense"))
    for drafter in (None, tmp_path / "drafter"):
        loader = Loader(folder, "cpu", quantize="q4_0", drafter=drafter)
        runner = load_with(loader, lambda _, plan: plans.append(plan)).engine.runner
    assert runner.drafter.model.layers[0].mlp_down.format == "q8_0"
    for_images = plans[1].vision - loader.vision.size(loader.dtype)
    assert plans[0].cache < plans[1].cache == -for_images + sum(layer.nbytes for layer in runner.storage.layers)
    assert 70_000 < plans[1].weights - plans[0].weights < 80_000  # 69,632 values at 8.5 bits, and the gains


def edited(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


@pytest.mark.parametrize(
    ("make", "changes", "cause"),
    [
        (lambda: assistant("e2b"), {}, "reads a cache of 2 heads of 32 with no window .* the model has 1 heads of 32"),
        (lambda: assistant("dense", sliding_window=9), {}, "a window of 9 .* a window of 8"),
        (lambda: assistant("dense", vocab_size=256), {}, "has a vocabulary of 256, and the model 512"),
        (lambda: dflash(4, [0], hidden=32), {}, "hidden size of 32, and the model's is 64"),
        (lambda: dflash(6, [0]), {}, "made for 6 layers, and the model has 4"),
        (lambda: dflash(4, [4]), {}, "reads layer 4, and the model's are 0 to 3"),
        (lambda: dflash(4, [0], block_size=65), {}, "blocks of 65"),
        (lambda: dflash(4, [0]), {"architectures": ["DFlash2DraftModel"]}, "the architecture is 'DFlash2DraftModel'"),
        (lambda: dflash(4, [0]), {"dflash_config": {"mask_token_id": 4, "conv_kernel_size": 2}}, "conv_kernel_size"),
        (lambda: dflash(4, [0]), {"dflash_config": {"target_layer_ids": [0]}}, "mask_token_id must be"),
        (lambda: gemma("dense"), {}, "is a model, not a drafter"),
    ],
)
def test_one_that_does_not_fit_is_refused_by_name(tmp_path, make, changes, cause):
    make().save_pretrained(tmp_path / "wrong")
    edited(tmp_path / "wrong", **changes)
    with pytest.raises(sfumato.CheckpointError, match=f"wrong.*{cause}"):
        load(tiny_checkpoint(tmp_path / "model", gemma("dense")), drafter=tmp_path / "wrong")


def test_other_mistakes(tmp_path):
    assistant("e2b", centroids=True).save_pretrained(folder := tmp_path / "drafter")
    named_model("llama").save_pretrained(tmp_path / "llama")
    with pytest.raises(sfumato.CheckpointError, match="is a drafter, which cannot write alone"):
        load(folder)
    with pytest.raises(sfumato.CheckpointError, match="neither Gemma 4 nor DiffusionGemma"):
        load(tmp_path / "llama", drafter=folder)
    with pytest.raises(sfumato.CheckpointError, match="no such drafter folder or GGUF file: look-up"):
        load("mini", drafter="look-up")
    with pytest.raises(sfumato.OptionError, match="drafter must be"):
        load("mini", drafter=True)
    with pytest.raises(sfumato.OptionError, match="needs a canvas or a drafter"):
        load(tmp_path / "llama").generate([1], mode="verified")
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["masked_embedding.token_ordering"][0] = 512
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(sfumato.CheckpointError, match="token_ordering must hold each token id once"):
        load(tiny_checkpoint(tmp_path / "model", gemma("e2b")), drafter=folder)
