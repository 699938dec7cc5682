"""Gemma 4's two templates, beside DiffusionGemma's."""

import json

import pytest
from gemmas import gemma, load
from tiny import tiny_checkpoint

from sfumato.text import chat_format_for
from sfumato.text.formats.gemma4 import Dialect
from sfumato.text.images import replaced, sign

EMPTY_THOUGHT = "<|channel>thought\n<channel|>"


@pytest.mark.parametrize("dialect", [Dialect.SMALL, Dialect.LARGE])
def test_id_for_id_with_the_released_templates(release, real, dialect):
    cases = json.loads((release / "gemma4" / "rendered_prompts.json").read_text())
    chat_format, images = chat_format_for(real, None, dialect), [[real.marker("<|image|>")]]
    assert len(cases) == 11
    for case in cases:
        options, messages = case["kwargs"], replaced(case["messages"], lambda _: sign(0))
        given = messages, options.get("enable_thinking", False), options.get("tools")
        for context in (None, 4096):
            ids = chat_format.prompt_ids(*given, context=context, images=images)
            assert ids == case[dialect.name.lower()]["ids"], case["name"]


@pytest.mark.parametrize(
    ("name", "template", "ending"),
    [
        ("dense", None, EMPTY_THOUGHT),
        ("e2b", None, "model\n"),
        ("dense", "{{- '<|turn>model\\n' -}}{{- '<|channel>thought\\n' + text + '\\n<channel|>' -}}", "model\n"),
        ("e2b", "{{- '<|channel>thought\\n<channel|>' -}}", EMPTY_THOUGHT),
    ],
)
def test_the_template_decides_and_without_one_the_size(tmp_path, name, template, ending):
    if template:
        (tmp_path / "chat_template.jinja").write_text(template)
    llm = load(tiny_checkpoint(tmp_path, gemma(name)))
    assert llm.detokenize(llm.prompt_ids("Hi")).endswith(ending)
    assert llm.detokenize(llm.prompt_ids("Hi", think=True)).endswith("model\n")
    assert llm.processor.stop_ids >= {1, 106, 50}


@pytest.mark.parametrize(("dialect", "thoughts"), [(Dialect.DIFFUSION, 1), (Dialect.SMALL, 0), (Dialect.LARGE, 1)])
def test_a_reply_that_is_begun_has_at_most_one_empty_thought(small, dialect, thoughts):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]
    ids = chat_format_for(small, None, dialect).generation_prompt(messages, continues=True).ids
    assert small.decode(ids).endswith("model\n" + EMPTY_THOUGHT * thoughts + "Well")
