"""JSON's numbers as terminals. Bounds are compared digit by digit, so they are exact at any size."""

import json
import math
import sys
from decimal import Decimal
from fractions import Fraction

from sfumato.errors import OptionError
from sfumato.structured.grammar.lark import Lark
from sfumato.structured.grammar.schema import Schema, bounds

MAX_DIGITS = 100  # that are significant, in a bound
_EXACT = 2**53  # a float holds every integer up to this
_LARGEST = 10**39  # that a bound may demand
_FRACTION = r"(\.[0-9]+)?"
# JSON lets a number go on for ever. These end, and stay finite as floats.
_WHOLE, _PLACES = "(0|[1-9][0-9]{0,39})", r"(\.[0-9]{1,38})?"
_POWER = r"\+?[01]?[0-9]?[0-9]|-(0?[1-9]|1?[1-9][0-9]|10[0-9])"
_NUMBER = f"-?{_WHOLE}{_PLACES}([eE][-+]?[01]?[0-9]?[0-9])?"
# With a fraction or an exponent an integer is read as a float, so it must be small enough to be one.
_INTEGER = rf"{_WHOLE}|(0|[1-9][0-9]{{0,14}})\.0{{1,6}}|[1-9][eE]\+?(0?[0-9]|1[0-4])"
_BOUNDED = f"{_WHOLE}{_PLACES}|[1-9]{_PLACES}[eE]({_POWER})"


def exact(number: float) -> Decimal:
    """As it was written, not as a float rounds it."""
    return Decimal(repr(number))


def literal(number: float) -> str:
    """A regular expression."""
    value = exact(number)
    if value.copy_abs() >= _EXACT:
        return json.dumps(number).replace(".", r"\.").replace("+", r"\+?")
    return "-" * (value < 0) + f"({_equal(value.copy_abs())})"


def within(lark: Lark, nodes: list[Schema], integer: bool) -> str | None:
    """What fits the bounds and steps of all `nodes`, or None if nothing does."""
    low = max((_inside(*bound, 1, integer) for node in nodes for bound in bounds(node, "minimum")), default=None)
    high = min((_inside(*bound, -1, integer) for node in nodes for bound in bounds(node, "maximum")), default=None)
    if low is not None and high is not None and low > high:
        return None
    steps = [Fraction(exact(node["multipleOf"])) for node in nodes if "multipleOf" in node]
    if not (steps or integer) and low is high is None:
        return lark.regex(_NUMBER)
    shape = _INTEGER if integer else _BOUNDED
    if steps:
        steps += [Fraction(1)] * integer
        step = Fraction(math.lcm(*(one.numerator for one in steps)), math.gcd(*(one.denominator for one in steps)))
        if low is not None and high is not None and math.ceil(Fraction(low) / step) * step > high:
            return None
        if (places := next((at for at in range(25) if step * 10**at == 1), None)) is None:
            return _multiples(lark, step, low, high, integer)
        shape = rf"{_WHOLE}(\.[0-9]{{1,{places}}}0{{0,6}})?" if places else _INTEGER
    sides = []
    if high is None or high >= 0:
        sides.append(_magnitudes(lark, shape, low, high))
    if low is None or low < 0:
        nearest, farthest = (None if end is None else end.copy_negate() for end in (high, low))
        sides.append(f'"-" {_magnitudes(lark, shape, nearest, farthest)}')
    return lark.terminal(" | ".join(sides))


def _inside(bound: float, exclusive: bool, inward: int, integer: bool) -> Decimal:
    """The inclusive bound. 0.99999999999999999 is below 1 as text, and 1 once it is read."""
    if len(f"{exact(bound):f}".strip("-0.")) > MAX_DIGITS or abs(bound) > sys.float_info.max:
        raise OptionError(f"a minimum or maximum must fit in a float, and in {MAX_DIGITS} significant digits")
    if bound * inward > _LARGEST:
        raise OptionError(f"a minimum or maximum of {bound:.3g} cannot be met: numbers have at most 40 digits")
    if integer or (isinstance(bound, int) and abs(bound) > _EXACT):
        turned = Fraction(bound) * inward
        return Decimal(inward * (math.floor(turned) + 1 if exclusive else math.ceil(turned)))
    if exclusive and abs(bound) < 1e308:
        return exact(math.nextafter(bound, inward * math.inf) if bound else inward * 1e-199)
    return exact(bound)


def _multiples(lark: Lark, step: Fraction, low: Decimal | None, high: Decimal | None, integer: bool) -> str:
    """No short expression says "a multiple of 7", but llguidance has a machine for it."""
    if not 1e-9 <= step < 2**32:
        raise OptionError("multipleOf cannot be enforced: it is too complex; keep it between 1e-9 and 4e9")
    if not (step <= 1000 and step * 100 % 1 == 0):
        lark.extra_cost = math.inf  # a divisor of many digits can send it into a loop that its own limits do not see
    lark.has_endless_numbers = True
    schema = {"type": "integer" if integer else "number", "multipleOf": float(step)}
    for key, bound, inward in (("minimum", low, math.ceil), ("maximum", high, math.floor)):
        if bound is not None:
            schema[key] = max(-_EXACT, min(_EXACT, float(inward(Fraction(bound) / step) * step)))
    number = lark.rule(f"%json {json.dumps(schema | {'x-guidance': {'whitespace_flexible': False}})}")
    return lark.rule(f"{number} {lark.regex('[.]0{1,6}')}?") if integer else number


def _magnitudes(lark: Lark, shape: str, low: Decimal | None, high: Decimal | None) -> str:
    conditions = [lark.regex(shape)]
    if low is not None and low > 0:
        conditions.append(lark.regex(_at_least(low)))
    if high is not None:
        below = f" | ~{lark.regex(_at_least(high))}" if high else ""
        conditions.append(f"({lark.regex(_equal(high.copy_abs()))}{below})")
    return lark.terminal(" & ".join(conditions))


def _scientific(value: Decimal) -> tuple[Decimal, int]:
    digits = value.as_tuple().digits
    return Decimal((0, digits, 1 - len(digits))), value.adjusted()


def _exponent(power: int) -> str:
    return f"[eE]{'-' if power < 0 else '[+]?'}0{{0,2}}{abs(power)}"


def _equal(value: Decimal) -> str:
    def plain(number: Decimal) -> str:
        whole, _, fraction = f"{number:f}".partition(".")
        return rf"{whole}\.{fraction.rstrip('0')}0*" if fraction.strip("0") else rf"{whole}(\.0+)?"

    mantissa, power = _scientific(value)
    return f"{plain(value)}|{plain(mantissa)}{_exponent(power)}" if value else plain(value)


def _at_least(value: Decimal) -> str:
    mantissa, power = _scientific(value)
    if power >= 0:
        higher = f"[+]?0*({_plain_at_least(Decimal(power + 1))})"
    else:
        higher = "[+]?[0-9]+" + (f"|-0*({'|'.join(map(str, range(1, -power)))})" if power < -1 else "")
    ways = [_plain_at_least(value), f"({_plain_at_least(mantissa)}){_exponent(power)}", f"[0-9.]+[eE]({higher})"]
    return "|".join(ways)


def _plain_at_least(value: Decimal) -> str:
    """Longer, or greater at the first digit that differs, or the same for as long as `value` has digits but 0."""
    whole, _, fraction = f"{value:f}".partition(".")
    fraction, size = fraction.rstrip("0"), len(whole)
    head = whole if fraction else whole.rstrip("0")
    ways = [f"[1-9][0-9]{{{size},}}"]
    ways += [f"{head[:at]}[{int(one) + 1}-9][0-9]{{{size - at - 1}}}" for at, one in enumerate(head) if one != "9"]
    if not fraction:
        return f"({'|'.join(ways)}|{head}[0-9]{{{size - len(head)}}}){_FRACTION}"
    rest = fraction.lstrip("0")
    zeros = len(fraction) - len(rest)
    greater = "|".join([rest, *(f"{rest[:at]}[{int(one) + 1}-9]" for at, one in enumerate(rest) if one != "9")])
    after = f"0{{{zeros}}}({greater})" + (f"|0{{0,{zeros - 1}}}[1-9]" if zeros else "")
    return rf"({'|'.join(ways)}){_FRACTION}|{whole}\.({after})[0-9]*"
