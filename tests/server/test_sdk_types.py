"""All that the request types of OpenAI's and Anthropic's SDKs allow is served, or is in a short list of refusals."""

import os
from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Annotated, Literal, Required, Union, get_args, get_origin

import pytest
from anthropic.types import message_create_params
from anthropic.types.beta import message_create_params as beta_create_params
from denoiser import scripted_llm
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params
from typing_extensions import get_type_hints, is_typeddict

from sfumato.errors import SfumatoError
from sfumato.server.apis import anthropic_input, chat_input, responses_input
from sfumato.server.apis.completions import CompletionBody
from sfumato.server.errors import ApiError
from sfumato.server.request import GenerationRequest

DEPTH = 3  # of objects within the body: a message, its part, and what is in that
NAME = "f"  # every string, so that a choice or a result names a tool or a call that is there
HI = {"role": "user", "content": "Hi"}
SCALARS = {str: NAME, int: 1, float: 1.0, bool: True, object: {}}


def instances(hint, depth=DEPTH):
    """First the smallest value of a type. Then, for each field and each member of a union, the smallest that has it."""
    origin, members = get_origin(hint), get_args(hint)
    if origin in (Required, Annotated):
        yield from instances(members[0], depth)
    elif origin is Literal:
        yield from members
    elif origin in (Union, UnionType):
        yield from (value for member in members if member is not NoneType for value in instances(member, depth))
    elif is_typeddict(hint):
        fields = get_type_hints(hint, include_extras=True)
        least = {name: next(instances(one, 0)) for name, one in fields.items() if "Required[" in str(one)[:40]}
        yield least
        for name, field in fields.items() if depth >= 0 else ():
            yield from (least | {name: value} for value in instances(field, depth - 1) if value != least.get(name))
    elif origin and issubclass(origin, Mapping):
        yield {}
    elif origin and origin is not os.PathLike and members[0] is not bytes:
        yield from ([value] for value in instances(members[0], depth))
    elif hint in SCALARS:  # not a file, nor an answer's class, whose fields are those of its request type
        yield SCALARS[hint]


def bodies(kind, base, conversation):
    """Each message is tried after a call, and each tool alone."""
    for name, hint in get_type_hints(kind, include_extras=True).items():
        for value in instances(hint, DEPTH - 1 if name in (conversation, "tools", "tool_choice", "system") else 1):
            if name == conversation and isinstance(value, list):
                yield name, {name: [*base[name], *value, HI]}
            else:
                yield name, (base if name != "functions" else {"messages": [HI]}) | {name: value}


FUNCTION = {"name": NAME, "arguments": "{}"}
CHAT = {
    "messages": [HI, {"role": "assistant", "tool_calls": [{"id": NAME, "function": FUNCTION}]}],
    "tools": [{"type": "function", "function": {"name": NAME}}],
}
RESPONSES = {
    "input": [HI, {"type": "function_call", "call_id": NAME, **FUNCTION}],
    "tools": [{"type": "function", "name": NAME}],
}
MESSAGES = {
    "messages": [HI, {"role": "assistant", "content": [{"type": "tool_use", "id": NAME, "name": NAME, "input": {}}]}],
    "tools": [{"name": NAME, "input_schema": {}}],
}
# By field: words of each refusal, which give its reason.
MEDIA, STATE = " reads text ", "stores nothing"
REFUSED = {
    "chat": {
        "messages": [MEDIA, "type is 'file'"],
        "response_format": ["schema is missing"],  # there would be nothing to hold the reply to
        "tool_choice": ["must be an object"],  # the SDK types an allowed tool as any object, even an empty one
    },
    "completions": {},
    "responses": {
        "input": [MEDIA, STATE, "asks for compaction"],
        **{name: [STATE] for name in ("background", "conversation", "previous_response_id", "prompt")},
        "tool_choice": ["must name a function or a custom tool", "type must be a string"],  # a hosted tool cannot run
    },
    "messages": {"messages": [MEDIA, "does not belong in a message of the user's"]},
}
REFUSED["beta"] = REFUSED["messages"] | {"thread": [STATE], "compaction": ["compaction is not supported"]}
APIS = {
    "chat": (chat_create_params.CompletionCreateParamsBase, CHAT, "messages"),
    "completions": (completion_create_params.CompletionCreateParamsBase, {"prompt": "Hi"}, None),
    "responses": (response_create_params.ResponseCreateParamsBase, RESPONSES, "input"),
    "messages": (message_create_params.MessageCreateParamsBase, MESSAGES, "messages"),
    "beta": (beta_create_params.MessageCreateParamsBase, MESSAGES, "messages"),
}


def request_of(api, fields, processor):
    """As the route makes it. Thousands are tried, which over HTTP would take minutes."""
    if api == "chat":
        return chat_input.read(chat_input.ChatBody.model_validate(fields)).request
    if api == "completions":
        return CompletionBody.model_validate(fields).requests(processor)[0]
    if api == "responses":
        return GenerationRequest(responses_input.read(body := responses_input.ResponsesBody(**fields)).chat, body)
    return GenerationRequest(anthropic_input.read(body := anthropic_input.MessagesBody(**fields)).chat, body)


@pytest.mark.parametrize("api", APIS)
def test_each_field_item_part_and_tool(api):
    processor, met, unforeseen, served = scripted_llm("A").processor, set(), {}, 0
    for name, fields in bodies(*APIS[api]):
        try:
            request_of(api, fields, processor).task(processor)
            served += 1
        except (SfumatoError, ApiError) as error:
            met |= (reasons := {(name, words) for words in REFUSED[api].get(name, ()) if words in str(error)})
            unforeseen |= {} if reasons else {str(error): fields[name]}
    assert not unforeseen and served > len(get_type_hints(APIS[api][0]))
    assert met == {(name, words) for name, listed in REFUSED[api].items() for words in listed}
