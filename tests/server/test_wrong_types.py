"""Items, blocks and tools are read by hand, so each of their fields is tried with a value of every wrong type."""

import pytest
from denoiser import scripted_llm
from pydantic import ValidationError

from sfumato.errors import SfumatoError
from sfumato.server.apis import anthropic_input, chat_input, responses_input
from sfumato.server.errors import ApiError
from sfumato.server.request import GenerationRequest

WRONG = (None, 7, "", [[]], {"type": {}})
TEXT, SCHEMA = {"type": "text", "text": "a"}, {"type": "object"}
FOUND = [
    {"type": "tool_reference", "tool_name": "f"},
    {"type": "search_result", "title": "t", "source": "s", "content": [TEXT]},
    {"type": "document", "source": {"type": "text", "data": "a"}},
]
USES = [{"type": "thinking", "thinking": "a"}, {"type": "tool_use", "id": "1", "name": "f", "input": {}}]
ADDED = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "g"}}}
MESSAGES = {
    "system": [TEXT],
    "messages": [
        {"role": "assistant", "content": USES},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "is_error": True, "content": FOUND}]},
        {"role": "system", "content": [ADDED]},
    ],
    "tools": [{"type": "custom", "name": "f", "description": "d", "input_schema": SCHEMA, "strict": False}],
}
FUNCTION = {"type": "function", "name": "f", "description": "d", "parameters": SCHEMA, "strict": False}
CUSTOM = {"type": "custom", "name": "g", "format": {"type": "grammar", "definition": "start: /a/"}}
RESPONSES = {
    "input": [
        {"type": "message", "role": "user", "content": [TEXT]},
        {"type": "reasoning", "summary": [TEXT]},
        {"type": "function_call", "call_id": "1", "namespace": "n", "name": "f", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "2", "name": "g", "input": "a"},
        {"type": "function_call_output", "call_id": "1", "output": [TEXT]},
        {"type": "custom_tool_call_output", "call_id": "2", "output": "a"},
        {"type": "additional_tools", "tools": [CUSTOM]},
        {"type": "mcp_call", "id": "3", "name": "h", "arguments": "{}", "output": "a"},
        {"type": "configuration_update", "tools": {"add": [{"definition": CUSTOM}, {"reference": CUSTOM}]}},
    ],
    "tools": [{"type": "namespace", "name": "n", "description": "d", "tools": [FUNCTION]}],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [FUNCTION | {"namespace": "n"}]},
}
CALLS = [{"id": "1", "function": {"name": "f"}}, {"type": "custom", "custom": {"name": "g", "input": "a"}}]
NAMED = [{"type": "function", "function": {"name": "f"}}, {"type": "custom", "custom": CUSTOM}]
CHAT = {
    "messages": [
        {"role": "assistant", "content": [USES[0], {"type": "refusal", "refusal": "a"}], "tool_calls": CALLS},
        {"role": "tool", "tool_call_id": "1", "content": [TEXT]},
        {"role": "assistant", "content": [TEXT]},
    ],
    "continue_final_message": True,
    "echo": True,
    "tools": NAMED,
    "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": NAMED}},
}


def spoiled(value):
    """Copies of `value` in which one part is wrong or missing."""
    yield from WRONG
    if isinstance(value, dict):
        for key, field in value.items():
            yield {name: kept for name, kept in value.items() if name != key}
            yield from (value | {key: other} for other in spoiled(field))
    elif isinstance(value, list):
        for at, item in enumerate(value):
            yield from ([*value[:at], other, *value[at + 1 :]] for other in spoiled(item))


@pytest.mark.parametrize(
    ("kind", "read", "valid"),
    [
        (anthropic_input.MessagesBody, anthropic_input.read, MESSAGES),
        (responses_input.ResponsesBody, responses_input.read, RESPONSES),
        (chat_input.ChatBody, chat_input.read, CHAT),
    ],
)
def test_a_wrong_field_is_the_clients_error(kind, read, valid):
    processor = scripted_llm("a").processor

    def is_accepted(fields):
        try:
            body = kind.model_validate(fields)
            GenerationRequest(read(body).chat, body).task(processor)
        except (ValidationError, SfumatoError, ApiError):
            return False
        return True

    assert is_accepted(valid)
    verdicts = [is_accepted(fields) for fields in spoiled(valid)]
    assert verdicts.count(False) > len(verdicts) / 3  # in a history, much is shown as it stands
