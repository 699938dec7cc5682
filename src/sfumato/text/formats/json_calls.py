"""Tool calls as JSON objects, as Qwen and Llama write them."""

import json

from sfumato.outputs import ToolCall
from sfumato.text.calls import Tools, read_json


def to_json(value: object, indent: int | None = None) -> str:
    """As the `tojson` of transformers."""
    return json.dumps(value, ensure_ascii=False, indent=indent)


def write_call(call: ToolCall, arguments_key: str) -> str:
    return to_json({"name": call.name, arguments_key: call.arguments})


def read_calls(source: str, tools: Tools | None = None, closed: bool = False, bare: bool = False) -> list[ToolCall]:
    return read_json(source, tools or {}, closed, bare)
