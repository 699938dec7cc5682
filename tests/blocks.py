"""Random bytes in any block format, which reach every code, multiple and sign as an encoder's output does not."""

import torch

from sfumato.quant import STORED, Blocks


def any_blocks(format, *shape, seed=0):
    generator, (values, size, floats, *_) = torch.Generator().manual_seed(seed), STORED[format]
    data = torch.randint(256, (*shape[:-1], shape[-1] // values, size), dtype=torch.uint8, generator=generator)
    scales = torch.randn(*data.shape[:-1], 2, generator=generator)
    if format == "nvfp4":
        data[..., floats] = (scales**5).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        return Blocks(format, data, torch.rand(*shape[:-1], 1, generator=generator))
    if format == "mxfp8":
        data[data & 0x7F == 0x7F] = 0  # NaN
    if format.startswith("mx"):
        data[..., 0] = data[..., 0] % 6 + 118
    else:
        data[..., floats] = (scales / 100).half().view(torch.uint8)[..., : floats.stop - floats.start]
    return Blocks(format, data)
