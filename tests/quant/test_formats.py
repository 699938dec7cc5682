import gguf
import numpy as np
import pytest
import torch
from blocks import any_blocks

from sfumato import OptionError
from sfumato.models import slots
from sfumato.models.diffusion_gemma import DiffusionGemmaConfig
from sfumato.quant import (
    FORMATS,
    MIXES,
    NARROW,
    STORED,
    Blocks,
    Mixed,
    bytes_a_value,
    concatenate,
    format_in_mix,
    is_finite,
    pack,
    stack,
    take,
    unpack,
    widened,
)

GGUF = [format for format in STORED if format.startswith(("q", "iq"))] + ["mxfp4", "bf16", "f16"]
ALL = [*FORMATS, "fp8"]


def weights(*shape):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    values[..., 0, :] = 0
    return values


def plain(weight):
    return unpack(weight, torch.float32)


@pytest.mark.parametrize("format", GGUF)
def test_any_bytes_decode_as_in_gguf_py(format):
    data = torch.randint(256, (50, 3, STORED[format].bytes), generator=torch.Generator().manual_seed(0)).byte()
    with np.errstate(all="ignore"):
        theirs = gguf.dequantize(data.flatten(1).numpy(), gguf.GGMLQuantizationType[format.upper()])
    torch.testing.assert_close(plain(Blocks(format, data)), torch.from_numpy(theirs), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("format", NARROW)
def test_widening_changes_no_value(format):
    narrow = any_blocks(format, 3, 5, 512)
    assert is_finite(narrow) and widened(narrow).format == NARROW[format].wider
    assert torch.equal(plain(widened(narrow)), plain(narrow))


@pytest.mark.parametrize("format", ["q4_0", "q5_0", "q5_1", "q8_0"])
def test_blocks_are_written_as_in_gguf_py(format):
    values = weights(3, 40, 96)
    theirs = gguf.quantize(values.numpy(), gguf.GGMLQuantizationType[format.upper()])
    assert torch.equal(pack(values, format).data.flatten(-2), torch.from_numpy(theirs))


@pytest.mark.parametrize(
    ("formats", "most"),
    [
        (["q4_0", "q4_k", "nvfp4", "affine4", "iq4_nl", "iq4_xs"], 0.1),
        (["mxfp4", "odd4"], 0.14),
        (["q5_0", "q5_1", "q5_k"], 0.045),
        (["q6_k", "fp8"], 0.028),
        (["q8_0", "affine8", "bf16", "f16"], 0.006),
    ],
)
def test_rounding_errors_are_those_of_the_bits(formats, most):
    values = weights(2, 40, 512) / 50
    for format in formats:
        assert (plain(pack(values, format)) - values).norm() < most * values.norm(), format


def test_fp8_keeps_three_bits_at_any_size_of_row():
    values = weights(40, 96) * torch.logspace(-6, 6, 40)[:, None]
    error = (plain(pack(values, "fp8")) - values).abs()
    assert (error <= values.abs() / 16 + values.abs().amax(1, keepdim=True) * 1e-5).all()


@pytest.mark.parametrize("format", ALL)
def test_a_part_unpacks_as_the_whole_does(format):
    packed, index = pack(weights(3, 40, 256), format), torch.tensor([2, 0, 2])
    whole = plain(packed)
    assert packed.shape == whole.shape
    assert packed.nbytes == pytest.approx(whole.numel() * bytes_a_value(format), rel=0.03)
    assert all(torch.equal(packed.unpack(part), whole[part]) for part in (1, slice(1, 3), index))
    assert torch.equal(plain(take(packed, index)), whole[index])
    assert torch.equal(plain(stack([take(packed, 2), take(packed, 0)])), whole[[2, 0]])


@pytest.mark.parametrize("shape", [(5, 256), (2, 5, 256)])
def test_concatenation_merges_neighbours_of_one_format(shape):
    parts = [pack(weights(*shape) * n, format) for n, format in enumerate(["nvfp4", "nvfp4", "fp8", "fp8"], 1)]
    parts.append(weights(*shape))
    mixed = concatenate(parts)
    assert isinstance(mixed, Mixed) and len(mixed.parts) == 3 and isinstance(concatenate(parts[:2]), Blocks)
    assert torch.equal(plain(mixed), torch.cat([*map(plain, parts)], -2)) and mixed.shape == plain(mixed).shape


@pytest.mark.parametrize("format", FORMATS)
def test_every_byte_that_can_spoil_a_block_is_looked_at(format):
    packed = pack(weights(2, 256), format)
    for at in range(FORMATS[format].bytes):
        for byte in (0x7C, 0x7F, 0xFF):
            data = packed.data.clone()
            data[1, -1, at] = byte
            spoilt = Blocks(format, data)
            assert is_finite(spoilt) == bool(plain(spoilt).isfinite().all())


def test_nan_in_fp8_values_and_in_factors_is_seen():
    values, scales, factors = (pack(weights(2, 32), format) for format in ("fp8", "fp8", "nvfp4"))
    assert is_finite(values) and is_finite(factors)
    values.values.view(torch.uint8)[1, 3], scales.scales[1], factors.factors[1] = 0xFF, torch.inf, torch.nan
    assert not any(map(is_finite, (values, scales, factors)))


def test_rows_that_do_not_divide_into_blocks_are_refused():
    with pytest.raises(OptionError, match="48"):
        pack(weights(4, 48), "q4_0")


def test_the_mixes_give_the_released_files_sizes():
    """The files' sizes less the Q8_0 one's, which leaves out the header and the float32 tensors."""
    config, sizes = DiffusionGemmaConfig(), {"q4_k_m": 16_806_810_336, "q5_k_m": 19_145_543_392, "q6_k": 22_654_490_592}
    shapes = {name: torch.Size(shape) for slot in slots(config) if slot.role for name, shape in slot.parts.items()}
    for mix in MIXES:
        formats = {name: format_in_mix(mix, config, name, shape[-1]) for name, shape in shapes.items()}
        saved = sum(shapes[name].numel() * (34 / 32 - bytes_a_value(format)) for name, format in formats.items())
        assert saved == 26_878_831_328 - sizes[mix]
