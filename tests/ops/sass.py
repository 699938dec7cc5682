"""Read a kernel's machine code, for what only a card would otherwise show."""

import math
import re

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?(\S+)\s*([^&?;]*?)\s*(?:[&?][^;]*)?;")
_WIDTHS = {".128": 4, ".M88.4": 4, ".MT88.4": 4, ".64": 2, ".WIDE": 2, ".M88.2": 2, ".MT88.2": 2, "CS2R": 2}


def clobbered_operands(sass):
    """The addresses of writes to registers that Hopper's tensor cores may still be reading.

    Each loop is walked twice, to see what one turn leaves in flight for the next.
    """
    return sorted(set().union(*(_walk(loop * 2) for loop in _loops(sass))))


def inner_loop(sass, warps):
    """Of the loop that multiplies most: a warp's instructions, and the multiplications of all warps together."""
    loops = (loop for loop in _loops(sass) if not any(opcode == "EXIT" for _, opcode, _ in loop))  # not a retried wait
    counts = [(sum(_products(opcode) for _, opcode, _ in loop) * warps, len(loop)) for loop in loops]
    products, instructions = max(counts, default=(0, 0))
    return {"instructions": instructions, "products": products}


def _products(opcode):
    if shape := re.match(r"\wGMMA\.(\d+)x(\d+)x(\d+)", opcode):  # four warps share it
        return math.prod(map(int, shape.groups())) // 4
    shape = re.match(r"\wMMA\.(16)(8)(\d+)", opcode)
    return math.prod(map(int, shape.groups())) if shape else 0


def _loops(sass):
    code = [(int(address, 16), opcode, operands) for address, opcode, operands in _LINE.findall(sass)]
    for end, opcode, operands in code:
        if opcode.startswith("BRA") and (target := re.search(r"0x([0-9a-f]+)$", operands)):
            yield [line for line in code if int(target[1], 16) <= line[0] <= end]


def _walk(code):
    groups, open_group, found = [], set(), set()
    for address, opcode, operands in code:
        if "GMMA" in opcode:
            if left := re.match(r"R\d+, R(\d+),", operands):
                open_group |= set(range(int(left[1]), int(left[1]) + 4))
            if "gsb0" in operands:
                groups, open_group = [*groups, open_group], set()
        elif opcode.startswith("WARPGROUP.DEPBAR"):
            pending = int(operands.rpartition("0x")[2], 16)
            groups = groups[-pending:] if pending else []
        elif written := re.match(r"(?:P\w+, )?R(\d+),", operands) if "SETP" not in opcode else None:
            width = next((width for suffix, width in _WIDTHS.items() if suffix in opcode), 1)
            if open_group.union(*groups) & set(range(int(written[1]), int(written[1]) + width)):
                found.add(address)
    return found
