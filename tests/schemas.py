"""Seeded JSON Schemas that use every supported keyword. Each is bounded: no value that fits it is very long."""

from random import Random

NAMES = ["id", "name", "Größe", "first name", "a", "ab", "tags", "x-1", "名", "type", "properties", "format"]
CONSTANTS = [None, True, 0, -7, 2.5, "", "a", 'say "hi"\n', "back\\slash/", "é🙂", "```", [1, "x"], {"k": [None]}]
PATTERNS = [
    r"^[A-Z]{2}-\d{3}$",
    r"^(cat|dog)s?$",
    r"^#[0-9a-f]{6}$",
    r"^\w{1,4}\.\w{2}$",
    r'^["\\ ]{2}$',
    "^[é-ü]{1,3}$",
]
FORMATS = ["date", "time", "date-time", "uuid", "ipv4", "ipv6", "email", "hostname", "uri", "duration"]
RANGES = [(0, 1), (-1, 1), (0.5, 0.75), (-273.15, -0.001), (10, 1000), (-(10**9), 10**12), (0, 0.001)]


def bounded_schema(seed, root=None):
    rng, shared = Random(seed), {}
    schema = _object(rng, 3, shared) if root == "object" or rng.random() < 0.6 else _schema(rng, 3, shared)
    return schema | ({"$defs": shared} if shared else {})


def _schema(rng, depth, shared):
    roll = rng.random() if depth else 1
    if roll < 0.15:
        return _object(rng, depth, shared)
    if roll < 0.3:
        least = rng.randint(0, 2)
        array = {"type": "array", "minItems": least, "maxItems": least + rng.randint(0, 2)}
        first = {"prefixItems": [_leaf(rng)]} if rng.random() < 0.3 else {}
        return array | first | {"items": _schema(rng, depth - 1, shared)}
    if roll < 0.4:
        return {"anyOf": [_schema(rng, depth - 1, shared) for _ in range(rng.randint(2, 3))]}
    if roll < 0.48:
        target = _schema(rng, depth - 1, shared)
        shared[name := f"d{len(shared)}"] = target
        return {"$ref": f"#/$defs/{name}"}
    return _leaf(rng)


def _object(rng, depth, shared):
    fields = {name: _schema(rng, depth - 1, shared) for name in rng.sample(NAMES, rng.randint(1, 4))}
    closed = {"additionalProperties": False} if rng.random() < 0.5 else {}
    return {"type": "object", "properties": fields, "required": [n for n in fields if rng.random() < 0.8], **closed}


def _leaf(rng):
    least, (low, high) = rng.randint(0, 4), rng.choice(RANGES)
    lower, upper = rng.choice(("minimum", "exclusiveMinimum")), rng.choice(("maximum", "exclusiveMaximum"))
    start = rng.randint(-1000, 1000)
    return rng.choice(
        [
            {"type": rng.choice(("boolean", "null", "integer", "number", ["boolean", "null"]))},
            {"enum": rng.sample(CONSTANTS, rng.randint(1, 4))},
            {"const": rng.choice(CONSTANTS)},
            {"type": "integer", lower: start, upper: start + rng.randint(2, 500)},
            {"type": "integer", "minimum": start, "maximum": start + 50, "multipleOf": rng.choice((2, 5, 7))},
            {"type": rng.choice(("number", ["number", "null"])), lower: low, upper: high},
            {"type": "string", "minLength": least, "maxLength": least + rng.randint(0, 8)},
            {"type": "string", "pattern": rng.choice(PATTERNS)},
            {"type": "string", "pattern": "ab", "maxLength": 6},
            {"type": "string", "format": rng.choice(FORMATS), "maxLength": 40},
        ]
    )
