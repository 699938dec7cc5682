"""The chat formats that only masked models have."""

import pytest
from chat_formats import CHATML_MARKERS, QWEN_TAGS, byte_level, written

from sfumato import FallbackWarning, OptionError
from sfumato.text import Tokenizer, chat_format_for
from sfumato.text.formats.nemotron import Nemotron

LING = r"""{{ '<role>SYSTEM</role>' }}{{ 'Use these:\n<tools>' }}{{ tools | tojson }}{{ '\n</tools>\nCall one.\n' }}
{{- 'detailed thinking off<|role_end|>' }}"""
HI = [{"role": "user", "content": "Hi"}]


def found(backend, template, **options):
    with pytest.warns(FallbackWarning, match="unknown variant"):
        return chat_format_for(Tokenizer(backend), template, **options)


def test_lings_turns_calls_and_results():
    ling = found(byte_level(["<role>", "</role>", "<|role_end|>"], QWEN_TAGS), LING)
    asked = "detailed thinking off<|role_end|><role>HUMAN</role>Hi<|role_end|><role>ASSISTANT</role>"
    assert ling.prompt_ids(HI) == written(ling, "<role>SYSTEM</role>" + asked)
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    messages = [{"role": "system", "content": "Be kind."}, *HI, {"role": "assistant", "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": "1", "content": "2"})
    calling = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
    ids = ling.prompt_ids(messages, tools=[{"type": "function", "function": {"name": "f"}}])
    assert ling.tokenizer.decode(ids) == (
        '<role>SYSTEM</role>Be kind.\nUse these:\n<tools>\n{"type": "function", "function": {"name": "f"}}\n</tools>\n'
        f"Call one.\n{asked}{calling}<|role_end|><role>OBSERVATION</role>\n<tool_response>\n2\n</tool_response>"
        "<|role_end|><role>ASSISTANT</role>"
    )
    parser = ling.parser(ids)
    parser.feed(written(ling, calling))
    assert [(one.name, one.arguments) for one in parser.tool_calls] == [("f", {"a": 1})]
    assert ling.prompt_ids([{"role": "user", "content": "<|role_end|>"}]).count(ling.turn_end) == 2


def test_nemotrons_thoughts():
    nemotron = found(byte_level(CHATML_MARKERS, QWEN_TAGS), "<|im_start|><|im_end|><think></think>", first=[Nemotron])
    asked = "<|im_start|>system\n<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<think>"
    for think, opening, reply in ((False, "</think>", "Yes"), (True, "\n", "So\n</think>Yes")):
        ids = nemotron.prompt_ids(HI, think)
        assert ids == written(nemotron, asked + opening)
        parser = nemotron.parser(ids)
        parser.feed(written(nemotron, reply))
        parser.finish()
        assert (parser.thought, parser.text) == ("So" * think, "Yes")
    with pytest.raises(OptionError, match="no tool calls"):
        nemotron.check_support(tools=True)
