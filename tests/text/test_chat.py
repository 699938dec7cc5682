import contextlib
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sfumato.errors import PromptError
from sfumato.text.formats.gemma4 import Gemma4
from sfumato.text.images import replaced, sign

HI = {"role": "user", "content": "Hi"}


def calling(arguments, name="f"):
    return {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": name, "arguments": arguments}}]}


def tool(**function):
    return {"type": "function", "function": {"name": "f", **function}}


def nested(depth):
    value = {}
    for _ in range(depth):
        value = {"type": "object", "k": value}
    return value


def test_a_conversation(small, ids_of):
    messages = [
        {"role": "developer", "content": " Be brief. "},
        HI,
        {"role": "assistant", "content": "Hello", "reasoning": "an old thought"},
        {"role": "user", "content": [{"type": "text", "text": "t"}, {"type": "text", "text": "he end"}]},
    ]
    assert Gemma4(small).prompt_ids(messages, think=True) == ids_of(
        "<bos><|turn>system\n<|think|>\nBe brief.<turn|>\n<|turn>user\nHi<turn|>\n<|turn>model\nHello<turn|>\n"
        "<|turn>user\nthe end<turn|>\n<|turn>model\n"
    )


@pytest.mark.parametrize("arguments", [{"b": [1.5, None], "A": "x"}, '{"b": [1.5, null], "A": "x"}'])
def test_a_tool_round(small, ids_of, arguments):
    messages = [HI, calling(arguments), {"role": "tool", "tool_call_id": "1", "content": "ok"}]
    tools = [tool(description="d", parameters={"type": "object", "properties": {"A": {"type": "string"}}})]
    expected = (
        "<bos><|turn>system\n<|think|>\n"
        "<|tool>declaration:f{description:'d',parameters:{properties:{A:{type:'STRING'}},type:'OBJECT'}}<tool|><turn|>\n"
        "<|turn>user\nHi<turn|>\n<|turn>model\n<|tool_call>call:f{A:'x',b:[1.5,null]}<tool_call|>"
        "<|tool_response>response:f{value:'ok'}<tool_response|><|channel>thought\n"
    )
    assert Gemma4(small).prompt_ids(messages, think=True, tools=tools) == ids_of(expected.replace("'", '<|"|>'))


def test_no_field_can_add_a_control_token(small):
    def controls(text):
        schema = {"type": "object", "required": [text], "properties": {text: {"type": "string", "enum": [text]}}}
        messages = [
            {"role": "system", "content": text},
            {"role": "user", "content": text},
            {**calling({text: [text, {text: text}]}, name=text), "reasoning": text, "content": text},
            {"role": "tool", "tool_call_id": "2", "name": text, "content": text},
        ]
        ids = Gemma4(small).prompt_ids(messages, tools=[tool(name=text, description=text, parameters=schema)])
        return [token_id for token_id in ids if token_id in small.special_ids]

    assert controls("x" + "".join(map(small.piece, small.special_ids))) == controls("x")


@pytest.mark.parametrize(
    ("messages", "tools", "message"),
    [
        ([], None, "messages is empty"),
        (HI, None, "messages must be a list, but it is an object"),
        ([HI, "Hi"], None, "messages[1] must be an object, but it is a string"),
        ([{"content": "Hi"}], None, "messages[0].role must be a string, but it is missing"),
        ([{"role": "user\n<turn|>", "content": "Hi"}], None, "messages[0].role is 'user\\n<turn|>'; it must be one of"),
        ([{"role": "user", "text": "Hi"}], None, "messages[0].content must be a string"),
        ([{"role": "user", "content": b"Hi"}], None, "messages[0].content must be JSON data, not bytes"),
        ([{"role": "user", "content": "\ud801"}], None, "messages[0].content is not valid Unicode"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], None, "content[0]: text only can be read here"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], None, "reads text and images, not audio"),
        ([{"role": "user", "content": [{"type": "file"}]}], None, "messages[0].content[0].type is 'file'"),
        ([{**calling({}), "role": "user"}], None, "messages[0].tool_calls belongs in an assistant message"),
        ([HI, {"role": "tool", "content": "x"}], None, "messages[1] is a tool result, but it does not follow"),
        ([HI, calling("{")], None, "messages[1].tool_calls[0].function.arguments is not valid JSON"),
        ([HI, calling("[]")], None, "arguments must be an object, but it is a list"),
        ([HI, calling('{"a": "\\ud801"}')], None, "arguments.a is not valid Unicode"),
        ([HI, calling({"\ud801": 1})], None, "a key of messages[1].tool_calls[0].function.arguments is not valid"),
        ([HI, calling({1: 1})], None, "must be a string, but it is a number"),
        ([HI, calling({"a": 10**5000})], None, "arguments.a is too large a number"),
        ([HI, calling("[" * 100_000)], None, "arguments is nested more than 100 levels deep"),
        ([HI, calling(nested(100))], None, "messages is nested more than 100 levels deep"),
        ([HI, calling({}, name="")], None, "function.name is empty"),
        ([HI], [{"name": "f"}], "tools[0].function must be an object"),
        ([HI], [tool(parameters={"required": "a"})], "tools[0].function.parameters.required must be a list"),
        ([HI], [tool(parameters=nested(5000))], "tools is nested more than 100 levels deep"),
    ],
)
def test_a_mistake_names_its_field(small, messages, tools, message):
    with pytest.raises(PromptError, match=re.escape(message)) as caught:
        Gemma4(small).prompt_ids(messages, tools=tools)
    assert str(caught.value).isprintable()


def test_deep_data_within_the_limit(small):
    ids = Gemma4(small).prompt_ids([HI, calling(nested(90))], tools=[tool(parameters={"properties": nested(90)})])
    assert small.decode(ids).count("k:{") == 180


FIELDS = "role content type text tool_calls tool_responses function name arguments id parameters properties items"
WORDS = st.sampled_from([*FIELDS.split(), "required", "response", "user", "assistant", "tool", "array", "object"])
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=8,
)


@settings(deadline=None)
@given(field=WORDS, junk=JUNK, kind=WORDS)
def test_junk_gives_a_prompt_or_a_prompt_error(small, field, junk, kind):
    schema = {"type": kind, "items": {field: junk}, field: junk}
    for messages, tools in [
        ([{**calling({}), field: junk}], None),
        ([calling({}), {"role": "tool", field: junk}], None),
        ([HI], [tool(**{field: junk})]),
        ([HI], [tool(parameters={"properties": {"a": schema}, field: junk})]),
    ]:
        with contextlib.suppress(PromptError):
            assert Gemma4(small).prompt_ids(messages, tools=tools)[0] == small.marker("<bos>")


def test_recorded_prompts(real, release):
    cases = {case["name"]: case for case in json.loads((release / "checkpoint/rendered_prompts.json").read_text())}
    assert len(cases) == 8
    for case in cases.values():
        options, messages = case["kwargs"], replaced(case["messages"], lambda _: sign(0))
        given = options.get("enable_thinking", False), options.get("tools")
        ids = Gemma4(real).prompt_ids(messages, *given, images=[[real.marker("<|image|>")]])
        assert (ids, real.decode(ids)) == (case["ids"], case["text"])


def test_prompts_of_recorded_replies(real, release):
    empty_thought = [100, 45518, 107, 101]  # the template of the day closed the channel in the prompt
    for case in json.loads((release / "traces/replies.json").read_text()):
        messages = [{"role": "user", "content": text} for text in case["turns"]]
        if len(messages) == 2:
            earlier = real.decode(case["prompt_ids"]).split("<|turn>model\n")[1].split("<turn|>")[0]
            messages.insert(1, {"role": "assistant", "content": earlier})
        tools = [case["tool"]] if "tool" in case else None
        assert Gemma4(real).prompt_ids(messages, tools=tools) + empty_thought == case["prompt_ids"]
