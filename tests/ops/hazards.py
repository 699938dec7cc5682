"""Find, in Hopper machine code, writes to registers that the tensor cores may still be reading.

On a card this race shows only now and then, so it is looked for in the code instead.
"""

import re

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?(\S+)\s*(.*?)\s*;")
_WIDTHS = {".128": 4, ".M88.4": 4, ".MT88.4": 4, ".64": 2, ".WIDE": 2, ".M88.2": 2, ".MT88.2": 2, "CS2R": 2}


def clobbered_operands(sass):
    """The addresses of such writes. Each loop is walked twice, to see what one turn leaves in flight for the next."""
    code = [(int(address, 16), opcode, operands) for address, opcode, operands in _LINE.findall(sass)]
    found = set()
    for end, opcode, operands in code:
        target = re.search(r"0x([0-9a-f]+)$", operands)
        if opcode.startswith("BRA") and target:
            found |= _walk([line for line in code if int(target[1], 16) <= line[0] <= end] * 2)
    return sorted(found)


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
