"""The string formats that are enforced, each as a pattern. Any other is only a label, as JSON Schema has it."""

from typing import Any

_LEAP = "(0[48]|[2468][048]|[13579][26])"
_DAYS = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
DATE = f"({_YEAR}-({_DAYS})|([0-9]{{2}}{_LEAP}|{_LEAP}00)-02-29)"
CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
SECONDS = r":[0-5][0-9](\.[0-9]{1,9})?"
ZONE = f"([Zz]|[-+]{CLOCK})"
_N = "[0-9]{1,9}"
_HOURS = f"T({_N}H({_N}M)?({_N}S)?|{_N}M({_N}S)?|{_N}S)"
_DURATION = f"P(({_N}Y({_N}M)?({_N}D)?|{_N}M({_N}D)?|{_N}D)({_HOURS})?|{_HOURS}|{_N}W)"

_HEX = "[0-9a-fA-F]"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_GROUP = f"{_HEX}{{1,4}}"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_WORD = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


_SHORTENED = "|".join(f"{_groups(before)}::{_groups(7 - before)}" for before in range(8))
_IPV6 = f"(({_GROUP}:){{7}}{_GROUP}|{_SHORTENED}|::([fF]{{4}}:)?{_IPV4})"
_NETWORKS = f"{_IPV4}/(3[0-2]|[12]?[0-9])", f"{_IPV6}/(12[0-8]|1[01][0-9]|[1-9]?[0-9])"


def uuid(version: int | None = None) -> str:
    third, fourth = (_HEX, _HEX) if version is None else (version, "[89abAB]")
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{third}{_HEX}{{3}}-{fourth}{_HEX}{{3}}-{_HEX}{{12}}"


def _uri(letters: str = "", relative: bool = False) -> str:
    def one(more: str) -> str:
        return f"([A-Za-z0-9{letters}._~!$&'()*+,;={more}-]|%{_HEX}{{2}})"

    authority = rf"//({one(':')}*@)?(\[{_IPV6}\]|{one('')}*)(:[0-9]*)?(/{one(':@/')}*)?"
    rooted = f"{authority}|/({one(':@')}{one(':@/')}*)?"
    whole = f"[A-Za-z][A-Za-z0-9+.-]*:({rooted}|{one(':@')}{one(':@/')}*)?"
    start = f"({whole}|{rooted}|{one('@')}+(/{one(':@/')}*)?)?" if relative else whole
    return rf"{start}(\?{one(':@/?')}*)?(#{one(':@/?')}*)?"


_UNICODE = "\u00a0-\ud7ff"
FORMATS = {
    name: f"^({pattern})$"
    for name, pattern in {
        "date": DATE,
        "time": f"{CLOCK}{SECONDS}{ZONE}",
        "date-time": f"{DATE}[Tt]{CLOCK}{SECONDS}{ZONE}",
        "duration": _DURATION,
        "email": rf"{_WORD}(\.{_WORD})*@{_LABEL}(\.{_LABEL})*",
        "idn-email": r"[^@\s]+@[^@\s]+",
        "hostname": rf"{_LABEL}(\.{_LABEL})*",
        "ipv4": _IPV4,
        "ipv6": _IPV6,
        "uri": _uri(),
        "uri-reference": _uri(relative=True),
        "iri": _uri(_UNICODE),
        "iri-reference": _uri(_UNICODE, relative=True),
        "json-pointer": "(/([^/~]|~[01])*)*",
        "uuid": uuid(),
        # pydantic's own names
        **{f"uuid{version}": uuid(version) for version in range(1, 9)},
        "ipvanyaddress": f"{_IPV4}|{_IPV6}",
        **{f"ipv4{kind}": f"{_IPV4}|{_NETWORKS[0]}" for kind in ("network", "interface")},
        **{f"ipv6{kind}": f"{_IPV6}|{_NETWORKS[1]}" for kind in ("network", "interface")},
        **{f"ipvany{kind}": "|".join([_IPV4, _IPV6, *_NETWORKS]) for kind in ("network", "interface")},
        "base64": "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?",
    }.items()
}


def pattern_of_format(node: dict[str, Any]) -> str | None:
    """zod 3 says "base64" with another keyword."""
    return FORMATS.get(str(node.get("format", node.get("contentEncoding"))))
