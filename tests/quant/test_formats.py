import gguf
import pytest
import torch

from sfumato import OptionError
from sfumato.quant import pack, take, unpack


def weights(*shape):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    values[..., 0, :] = 0
    return values


@pytest.mark.parametrize("format", ["q4_0", "q8_0"])
def test_blocks_are_ggufs_byte_for_byte(format):
    values, kind = weights(3, 40, 96), gguf.GGMLQuantizationType[format.upper()]
    ours, theirs = pack(values, format), gguf.quantize(values.numpy(), kind)
    assert torch.equal(ours.data.flatten(-2), torch.from_numpy(theirs))
    assert torch.equal(unpack(ours, torch.float32), torch.from_numpy(gguf.dequantize(theirs, kind)))


def test_fp8_keeps_three_bits_at_any_size_of_row():
    values = weights(40, 96) * torch.logspace(-6, 6, 40)[:, None]
    error = (unpack(pack(values, "fp8"), torch.float32) - values).abs()
    assert (error <= values.abs() / 16 + values.abs().amax(1, keepdim=True) * 1e-5).all()


@pytest.mark.parametrize("format", ["q4_0", "q8_0", "fp8"])
def test_a_part_unpacks_as_the_whole_does(format):
    packed, index = pack(weights(3, 40, 96), format), torch.tensor([2, 0, 2])
    whole = unpack(packed, torch.float32)
    assert packed.shape == whole.shape and packed.nbytes < whole.nbytes / 3
    assert all(torch.equal(packed.unpack(part), whole[part]) for part in (1, slice(1, 3), index))
    assert torch.equal(unpack(take(packed, index), torch.float32), whole[index])


def test_rows_that_do_not_divide_into_blocks_are_refused():
    with pytest.raises(OptionError, match="48"):
        pack(weights(4, 48), "q4_0")
