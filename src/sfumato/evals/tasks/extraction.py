"""From a sentence about someone to JSON with their name, age and city."""

import json
from random import Random

from sfumato.evals.tasks import names
from sfumato.evals.tasks.case import Case, expand, recase

COMMAND = "Extract JSON:"
COMMANDS = (
    "[Extract JSON|Extract the JSON|Extract as JSON|Extract JSON from this|Please extract JSON|Convert to JSON|To JSON"
    "|Extract|Turn this into JSON|Extract name, age and city as JSON][:|:|:|.| -|]"
)

# {n} is the name, {a} the age, {c} the city, and {w} an invented word, which stands for any that we did not list.
_JOB = "[teacher|nurse|engineer|student|doctor|writer|chef|driver|man|woman|{w}|{w}|{w} {w}]"
_AGE = "[{a}|{a}|aged {a}|age {a}|{a} years old|who is {a}|now {a}]"
_IS_AGED = (
    "[is {a}|is {a} years old|is aged {a}|[just |recently |has |]turned {a}|is {a} years of age|is now {a}|{w} {a}]"
)
_LIVES = (
    "[lives in|lives in|lives in|resides in|is from|comes from|is based in|works in|moved to|has settled in"
    "|is living in|now lives in|lives near|grew up in|has a home in|[{w}|{w} {w}|is {w}] [in|to|from|at]] {c}"
)
_FROM = "[from|of|in|based in|living in|who lives in|a resident of|originally from|{w} in] {c}"
_OPENER = (
    "[Meet|This is|Say hello to|Introducing|Please welcome|We [met|hired|{w}]|I [met|know|spoke to|{w}]|Here is"
    f"|[Yesterday|Today|Last week] I [met|{{w}}]|[Our|My|The] [new |]{_JOB} is]"
)
_SUBJECT = "[||||||||||My friend |Our colleague |The customer |[Our|My|The] {w} ]{n}"
_TAIL = "[||||||||||| now| these days| with [her|his|their] [family|dog|{w}]| and [likes|loves|{w}] {w}| {w}]"
_FIELDS = ("[Name|name|Full name|Person]{is}{n}", "[Age|age]{is}{a}", "[City|city|Location|Town|Home]{is}{c}")
PHRASINGS = (
    f"{_SUBJECT}, {{a}}, lives in {{c}}",
    f"{_SUBJECT}[, {_AGE},|, {_AGE},| ({_AGE})| - {{a}} -] {_LIVES}{_TAIL}",
    f"{_SUBJECT} {_IS_AGED}[ and| and|, and|,|. [He|She]] {_LIVES}{_TAIL}",
    f"{_SUBJECT} {_LIVES}[ and| and|, and|,|. [He|She]|; [he|she]] {_IS_AGED}",
    f"{_SUBJECT}[ {_FROM}|, {_FROM},| ({{c}})] {_IS_AGED}",
    f"{_SUBJECT}[ is|,] [a|an] {{a}}[-year-old|-year-old| year old] [{_JOB} |]{_FROM}",
    f"{_SUBJECT}, a {_JOB}[ {_FROM}, {_IS_AGED}| aged {{a}}, {_LIVES}]",
    f"{_OPENER} {{n}}[, {_AGE}, {_FROM}| {_FROM}, {_AGE}|, a {{a}}-year-old {_FROM}"
    f"|. [He|She] {_IS_AGED} and {_LIVES}]",
    "[My name is|I am|I'm|Hi, I'm|Hello, my name is|They call me] {n}[, | and |. ][[I am |I'm |]{a}[| years old]"
    "[, | and |, and |. ]I [live in|come from|am from] {c}"
    "|I [live in|am from] {c}[, | and |. ][I am|I'm] {a}[| years old]]",
    f"[At|Aged|At the age of|Now|At just] {{a}}, {{n}} {_LIVES}{_TAIL}",
    f"[In|From|Based in|Living in|Born in|Over in] {{c}}, {{n}}[ {_IS_AGED}|, {_AGE}, [works as a {_JOB}|{{w}} {{w}}]]",
    f"[|The |A ]{{a}}-year-old [|{_JOB} ]{{n}} [{_LIVES}|{_FROM}]{_TAIL}",
    f"{{c}}[ is home to| is the home of| resident| native|'s| is where we met] {{n}}[, {_AGE}| ({{a}})]",
    f"[A|The] {_JOB} {_FROM}[, | named | called ]{{n}}[, {_AGE}| {_IS_AGED}]",
    f"[In {{c}} [lives|there is|we met] {{n}}, {_AGE}|{{n}} ({{a}}, {{c}})|{{n}}, {{a}}, {{c}}|{{n}}, {{c}}, {{a}}]",
    f"{_SUBJECT}, who {_LIVES}, {_IS_AGED}",
)
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "city": {"type": "string"}},
    "required": ["name", "age", "city"],
}
HELD_OUT_PHRASINGS = (
    "{n}, {a}, currently stays in {c}.",
    "{n} relocated to {c} and is {a} years old.",
    "Meet {n} ({a}), who lives in {c}.",
    "{n}, a pianist from {c}, celebrated turning {a}.",
    "Aged {a} and living in {c}, {n} is a writer.",
    "We interviewed {n}, {a}, at home in {c}.",
)


def command(rng: Random) -> str:
    return recase(rng, COMMAND if rng.random() < 0.7 else expand(rng, COMMANDS)) + rng.choice("       \n")


def sentence(rng: Random, name: str, age: object, city: str) -> str:
    if rng.random() < 0.07:
        template = rng.choice((", ", "; ", "\n", ". ")).join(rng.sample(_FIELDS, 3))
    else:
        template = rng.choice(PHRASINGS)
    template = expand(rng, template + "[.|.|.|.|.||!]")
    while "{w}" in template:
        template = template.replace("{w}", names.word(rng), 1)
    return template.format(n=name, a=age, c=city, **{"is": rng.choice((": ", ": ", "=", " is "))})


def extract(rng: Random) -> Case:
    name, age, city = names.person(rng), rng.randint(1, 120), names.place(rng)
    if rng.random() < 0.03:
        name, city = name.lower(), city.lower()
    return _case(command(rng) + sentence(rng, name, age, city), name, age, city)


def held_out(rng: Random, new_phrasing: bool = False) -> Case:
    """Real names and places, none of which `extract` can produce."""
    name, age, city = names.held_out_person(rng), rng.randint(1, 99), rng.choice(names.HELD_OUT_PLACES)
    if new_phrasing:
        return _case(f"{COMMAND} {rng.choice(HELD_OUT_PHRASINGS).format(n=name, a=age, c=city)}", name, age, city)
    return _case(command(rng) + sentence(rng, name, age, city), name, age, city)


def _case(prompt: str, name: str, age: int, city: str) -> Case:
    return Case("extract", prompt, json.dumps({"name": name, "age": age, "city": city}, ensure_ascii=False))
