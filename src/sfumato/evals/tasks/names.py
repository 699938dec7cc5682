"""Names of people and places. Those for training are invented on the spot, so that a model must copy them."""

# ruff: noqa: SIM905, RUF001 (word lists read best as text, and names have unusual letters)

from random import Random
from string import ascii_lowercase

HELD_OUT_GIVEN = """
Ines Amara Björn Chloé Dmitri Eleanor Farid Giulia Hiroshi Isabella Jean-Luc Kwame Leila Mateo Nguyen Olivia Priya
Quentin Rafael Siobhan Tomás Ursula Vikram Wei Ximena Yusuf Zoë John Mary Łukasz Anne-Marie Christopher Hannah Bob
Alice Mohammed
""".split()
HELD_OUT_FAMILY = """Barlow Okafor Lindqvist Dubois Petrov Whitfield Haddad Rossi Tanaka García O'Connor Mensah Müller
Fernández Patel Smith Kowalski McAllister Smith-Jones Papadopoulos Li Johnson Novák Yılmaz Andersson Williams Kim
Abernathy Schwarzenberg Ito""".split()
HELD_OUT_PLACES = """Porto,Lagos,Malmö,Lyon,Kraków,Osaka,Nairobi,São Paulo,New York,Buenos Aires,Rio de Janeiro,Zürich,
Cape Town,Kuala Lumpur,Reykjavík,Stoke-on-Trent,San Francisco,Mumbai,Tallinn,Ho Chi Minh City,Berlin,London,Paris,
Addis Ababa,Aix-en-Provence,St. Louis,Philadelphia,Oslo,Montréal,Tel Aviv""".replace("\n", "").split(",")

_HELD_OUT = frozenset(" ".join(HELD_OUT_GIVEN + HELD_OUT_FAMILY + HELD_OUT_PLACES).lower().replace("-", " ").split())
_ONSETS = [
    "",
    "",
    "",
    *"bcdfghjklmnprstvwyzbdklmnrstl",
    *"br ch cl cr dr fl fr gr kh ph pr qu sch sh st th tr wh".split(),
]
_VOWELS = [*"aaaaeeeeiiiooouuy", *"ai au ea ee ei ia ie io oo ou".split()]
_CODAS = [*[""] * 24, *"nnrrllssmtdkhwx", *"ck ff ld ll nd ng nn nt rd rg rt ss tt tz son ton ski man".split()]
_COMMON_ACCENTS = "áàâãäåçéèêëíîïñóôõöøúüýłšžčćřńşğıßő"
_ACCENTS = [letter for letter in map(chr, range(0xDF, 0x17F)) if letter.islower() and len(letter.title()) == 1]
_PARTICLES = "van|von|de|da|del|di|van der|de la|bin|al|dos".split("|")
_LINKS = "de|del|am|upon|on|la|sur|es|do|en|an der".split("|")
_PLACE_PREFIXES = "New San Santa Saint St. Port Fort Los Las El La Le North South East West Bad Mount".split()
_PLACE_SUFFIXES = "City Town Bay Beach Springs Falls Park Heights".split()


def word(rng: Random) -> str:
    """A lower-case word: pronounceable, or just letters."""
    if rng.random() < 0.25:
        letters = "".join(rng.choices(ascii_lowercase, k=rng.randint(2, 10)))
    else:
        syllables = range(rng.choice((1, 1, 2, 2, 2, 2, 3, 3, 4)))
        letters = "".join([rng.choice(_ONSETS) + rng.choice(_VOWELS) + rng.choice(_CODAS) for _ in syllables])[:14]
    while rng.random() < 0.13:
        at = rng.randrange(len(letters))
        letters = letters[:at] + rng.choice(_COMMON_ACCENTS if rng.random() < 0.8 else _ACCENTS) + letters[at + 1 :]
    return word(rng) if len(letters) < 2 or letters in _HELD_OUT else letters


def person(rng: Random) -> str:
    given, family, roll = _proper(rng), _proper(rng), rng.random()
    if roll < 0.08:
        return given
    if roll < 0.14:
        family = rng.choice(("O'", "Mc", "Mac", "D'", "Al-", "O\u2019")) + family
    elif roll < 0.20:
        family = f"{rng.choice(_PARTICLES)} {family}"
    elif roll < 0.33:
        family = f"{_proper(rng)} {family}"
    elif roll < 0.36:
        family = f"{rng.choice(ascii_lowercase).upper()}. {family}"
    return f"{given} {family}"


def place(rng: Random) -> str:
    name, roll = _proper(rng), rng.random()
    if roll < 0.10:
        return f"{rng.choice(_PLACE_PREFIXES)} {name}"
    if roll < 0.14:
        return f"{name} {rng.choice(_PLACE_SUFFIXES)}"
    if roll < 0.23:
        return rng.choice("  -").join((name, rng.choice(_LINKS), _proper(rng)))
    if roll < 0.42:
        return " ".join([name, *(_proper(rng) for _ in range(rng.choice((1, 1, 1, 1, 2, 3))))])
    return name


def held_out_person(rng: Random) -> str:
    return " ".join([*rng.sample(HELD_OUT_GIVEN, rng.choice((1, 1, 1, 1, 2))), rng.choice(HELD_OUT_FAMILY)])


def _proper(rng: Random) -> str:
    name = word(rng).capitalize()
    return f"{name}-{word(rng).capitalize()}" if rng.random() < 0.05 else name
