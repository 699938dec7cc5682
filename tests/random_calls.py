"""Random tools, valid calls to them as each format writes those, and the slips that a model makes in them."""

import json
import re
from typing import NamedTuple

QUOTE = '<|"|>'
_KEYS = ("title", "days", "renew", "a", "note", "name", "x_1", "cité", "type", "Zed")
_WORDS = ("Moss", "a fern", "é日🙂", "007", "7", "1.50", "true", "null", "Ada")
_AWKWARD = (*"{}[](),:=\"'\\ \n", ",days:7", ', "a": "', " note: ", "call:f{", "\\n", "}}")
_MARKUP = {
    "gemma": "<|tool_call>{}<tool_call|>",
    "hermes": "<tool_call>\n{}\n</tool_call>",
    "llama": "{}",
}


class RandomCall(NamedTuple):
    tool: dict  # as OpenAI declares one
    name: str
    arguments: dict  # valid under the tool's schema, with keys in any order


def random_call(rng, markers=(), awkward=0.3):
    """Its strings hold punctuation with probability `awkward` a piece, and may hold any of `markers`."""

    def text():
        pools = [_AWKWARD if rng.random() < awkward else _WORDS for _ in range(rng.randint(0, 4))]
        return "".join(rng.choice(markers if markers and rng.random() < 0.3 else pool) for pool in pools)

    def value(schema):
        if "$ref" in schema:
            return value(definitions[schema["$ref"].rpartition("/")[2]])
        if "anyOf" in schema:
            return value(rng.choice(schema["anyOf"]))
        if "enum" in schema:
            return rng.choice(schema["enum"])
        if schema["type"] == "object":
            keys = [key for key in schema["properties"] if key in schema["required"] or rng.random() < 0.7]
            return {key: value(schema["properties"][key]) for key in rng.sample(keys, len(keys))}
        if schema["type"] == "array":
            return [value(schema["items"]) for _ in range(rng.randint(0, 3))]
        makers = {
            "string": text,
            "integer": lambda: rng.randint(-20, 2000),
            "number": lambda: rng.randint(-99, 99) / 4,
            "boolean": lambda: rng.random() < 0.5,
            "null": lambda: None,
        }
        return makers[schema["type"]]()

    def record(depth):
        properties = {key: schema(depth) for key in rng.sample(_KEYS, rng.randint(1, 4))}
        return {"type": "object", "properties": properties, "required": [k for k in properties if rng.random() < 0.4]}

    def schema(depth):
        simple = ["string", "string", "string", "integer", "number", "boolean", "enum"]
        match rng.choice(simple + ["object", "array", "optional", "reference"] * bool(depth)):
            case "enum":
                return {"type": "string", "enum": ["in", "on loan"]}
            case "object":
                return record(depth - 1)
            case "array":
                return {"type": "array", "items": schema(depth - 1)}
            case "optional":
                return {"anyOf": [schema(depth - 1), {"type": "null"}]}
            case "reference":
                made = record(depth - 1)
                definitions[label := f"D{len(definitions)}"] = made
                return {"$ref": f"#/$defs/{label}"}
            case kind:
                return {"type": kind}

    definitions, name = {}, rng.choice(["lend", "get_loan", "shelf.find", "call"])
    parameters = record(2) | {"$defs": definitions}
    return RandomCall(
        {"type": "function", "function": {"name": name, "parameters": parameters}}, name, value(parameters)
    )


def lexemes(call, style):
    """The call between its markers, as pairs of a role and its text. `style` is "gemma", "hermes" or "llama"."""
    is_json = style != "gemma"
    quote, gap = ('"', " ") if is_json else (QUOTE, "")

    def string(text):
        return [
            ("open", quote),
            ("text", json.dumps(text, ensure_ascii=False)[1:-1] if is_json else text),
            ("close", quote),
        ]

    def member(key, item):
        return [*(string(key) if is_json else [("key", key)]), ("colon", ":"), ("gap", gap), *of(item)]

    def of(value):
        if isinstance(value, str):
            return string(value)
        if not isinstance(value, dict | list):
            return [("null" if value is None else "scalar", json.dumps(value))]
        is_list = isinstance(value, list)
        members = [*map(of, value)] if is_list else [member(*pair) for pair in value.items()]
        inside = [one for member in members for one in [("comma", ","), ("gap", gap), *member]][2:]
        return [("opener", "{["[is_list]), *inside, ("closer", "}]"[is_list])]

    if is_json:
        return of({"name": call.name, "arguments" if style == "hermes" else "parameters": call.arguments})
    return [("prefix", "call:"), ("name", call.name), *of(call.arguments)]


def spelled(call, style):
    """With its markers spelled out, as the scripted denoiser takes it."""
    return _MARKUP[style].format("".join(text for _, text in lexemes(call, style)))


# The role of the lexeme that slips, and what is written for it.
SLIPS = {
    "no opening quote": ("open", ""),
    "no closing quote": ("close", ""),
    "no comma": ("comma", ""),
    "a space for a comma": ("comma", " "),
    "no colon": ("colon", ""),
    "no closing bracket": ("closer", ""),
    "a closing bracket twice": ("closer", "{0}{0}"),
    "a trailing comma": ("closer", ",{0}"),
    "a quoted scalar": ("scalar", "{1}{0}{1}"),
    "half a prefix": ("prefix", ":"),
    "no prefix": ("prefix", ""),
}


def slipped(rng, call, style, slip):
    """As `spelled`, with one slip. None if the call has no place for one that leaves a trace."""
    (role, instead), parts = SLIPS[slip], lexemes(call, style)
    texts = [text for _, text in parts]
    places = [at for at, (own, _) in enumerate(parts) if own == role]
    if not places:
        return None
    at = rng.choice(places)
    if slip == "no comma" and re.fullmatch(r"\d\d", texts[at - 1][-1] + (texts[at + 1] + texts[at + 2])[:1]):
        return None  # `[1,2]` becomes `[12]`, a valid call
    texts[at] = instead.format(texts[at], QUOTE if style == "gemma" else '"')
    return _MARKUP[style].format("".join(texts))
