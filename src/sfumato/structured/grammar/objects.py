"""An object whose keys come in any order. A rule in llguidance carries 64 bits, which note the keys that have come."""

from collections import defaultdict
from math import inf
from typing import NamedTuple

from sfumato.structured.grammar.lark import Lark, repeated

_BITS = 64
_NOTED = 52  # with more keys than bits, so many keep one each, and the rest count the other required keys
_MOST_COUNTED = 500  # each takes two of the parser's items when the object closes
_COUNTER = f"[{_NOTED}:{_BITS}]"


class Member(NamedTuple):
    key: str  # a terminal
    value: str  # a rule
    required: bool = False


def in_any_order(lark: Lark, listed: list[Member], others: list[Member], least: int, most: float) -> tuple[str, bool]:
    """And whether that is exact. `listed` has the required first, and `least` and `most` bound the number of keys."""
    if not most or not (listed or others):
        return "BRACE END_BRACE", not least
    if not listed:
        one = _any_of(lark, others)
        members = f"({one} {repeated(f'COMMA {one}', max(0, least - 1), most - 1)}){'' if least else '?'}"
        return f"BRACE {members} END_BRACE", least <= 1  # a key may be written twice

    noted = listed if len(listed) <= _BITS else listed[:_NOTED]
    counted = [member for member in listed[len(noted) :] if member.required][:_MOST_COUNTED]
    free = listed[len(noted) + len(counted) :] + others
    required, bits = sum(member.required for member in noted), f"[0:{len(noted)}]"
    member, after = lark.fresh("member"), lark.fresh("after")
    ways = [f"{_any_of(lark, [one])} {after}::set_bit({at}) %if bit_clear({at})" for at, one in enumerate(noted)]
    may_end, may_go_on = [f"is_ones([0:{required}])"] * bool(required), f"not(is_ones({bits}))"
    exact = len(noted) == len(listed) and least <= max(1, required) and most == inf
    if counted:
        room = f"lt({_COUNTER}, {len(counted)})"
        ways.append(f"{_any_of(lark, counted)} {after}::incr({_COUNTER}) %if {room}")
        may_end, may_go_on = [*may_end, f"not({room})"], f"or({may_go_on}, {room})"
    elif not free:
        may_end += [f"bit_count_ge({bits}, {min(least, len(noted))})"] * (least > required)
        if not required:  # else optional keys could take the places of required ones
            may_go_on = f"bit_count_lt({bits}, {min(most, len(noted))})"
        exact = least <= len(noted) and (not required or most >= len(noted))

    starts = [f"BRACE {member}::0x0", *["BRACE END_BRACE"] * (not required and not least)]
    loop = ""
    if free:  # a rule that recurred for each of these would take as many items to close
        loop = f"{lark.rule(f'COMMA {_any_of(lark, free)}')}*"
        starts.append(f"BRACE {_any_of(lark, free)} {after}::0x0")
    ending = f"%if and({may_end[0]}, {may_end[-1]})" if may_end else ""
    lark.lines.append(f"{member}::_: " + "\n | ".join(ways))
    lark.lines.append(f"{after}::_: {loop} END_BRACE {ending}\n | {loop} COMMA {member}::_ %if {may_go_on}")
    return lark.rule(" | ".join(starts)), exact  # llguidance panics if recursion enters a rule with bits directly


def _any_of(lark: Lark, members: list[Member]) -> str:
    """A key and its colon are one terminal, since the parser's time goes by their number."""
    keys = defaultdict(list)
    for member in members:
        keys[member.value].append(member.key)
    ways = [" ".join([lark.terminal(f"({' | '.join(keys[value])}) COLON"), value]) for value in keys]
    return ways[0] if len(ways) == 1 else lark.rule(" | ".join(ways))
