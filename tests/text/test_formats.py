"""ChatML and Llama 3: which templates are taken for them, the prompts that they give, and their replies."""

import json
import time
import warnings
from random import Random

import pytest
import tokenizers
from chat_formats import CHATML_MARKERS, TEMPLATES, backend_for, byte_level, chat_format, written

from sfumato.errors import ContextError, FallbackWarning, OptionError, PromptError
from sfumato.text import Tokenizer, chat_format_for


def message(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, **arguments):
    return {"id": name, "type": "function", "function": {"name": name, "arguments": arguments}}


HI, TOOL = message("user", "Hi"), {"type": "function", "function": {"name": "f"}}
CALLS = [
    message("assistant", "Wait.", tool_calls=[call("f", a="é"), call("g")], reasoning_content="Hm."),
    message("tool", "1", tool_call_id="f"),
    message("tool", "2", tool_call_id="g"),
]


def rendered(name, messages, **options):
    found = chat_format(name)
    ids = found.prompt_ids(messages, **options)
    text = found.tokenizer.decode(ids)
    assert ids == written(found, text)
    return text


def turns(*pairs):
    return "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in pairs) + "<|im_start|>assistant\n"


def headed(*pairs):
    texts = [f"<|start_header_id|>{role}<|end_header_id|>\n\n{text}" for role, text in (*pairs, ("assistant", ""))]
    return "<|begin_of_text|>" + "<|eot_id|>".join(texts)


def conversation(rng, found):
    def words():
        return "".join(
            rng.choices(["Hi", " a ", "\n", "\n\n", "é日🙂", '"', "1234", "\t", "<b>&'"], k=rng.randint(0, 5))
        )

    messages = [message("system", words())] * rng.randint(0, 1)
    for _ in range(rng.randint(1, 3)):
        messages.append(message("user", words()))
        while found.has_tools and rng.random() < 0.4:
            calls = [call(name, z=words(), a=[1.5, None]) for name in "fg"[: rng.randint(1, 2)]]
            messages.append(message("assistant", words(), tool_calls=calls, reasoning_content=words() + "x"))
            messages += [message("tool", words(), tool_call_id=one["id"]) for one in calls]
        if rng.random() < 0.6:
            thought = f"<think>{words()}</think>" * (found.can_think and rng.random() < 0.4)
            messages.append(message("assistant", thought + words()))
    return messages, found.can_think and rng.random() < 0.5, [TOOL] * rng.randint(0, 2 * found.has_tools) or None


def check_against(oracle, backend, template):
    with warnings.catch_warnings(action="error"):
        found = chat_format_for(Tokenizer(backend), template)
    for seed in range(60):
        messages, think, tools = conversation(Random(seed), found)
        options = {"add_generation_prompt": True, "enable_thinking": think, "return_dict": False}
        expected = oracle.apply_chat_template(messages, tools, chat_template=template, **options)
        assert found.prompt_ids(messages, think, tools) == expected


def test_smollm2_gives_the_ids_of_transformers(smollm2):
    """With tokenizer.json as it is, which llama.cpp follows too.

    AutoTokenizer puts GPT-2's pre-tokenizer in its place, and so cuts a run of whitespace before a digit another way.
    """
    from transformers import PreTrainedTokenizerFast

    oracle = PreTrainedTokenizerFast.from_pretrained(smollm2)
    check_against(oracle, tokenizers.Tokenizer.from_file(str(smollm2 / "tokenizer.json")), oracle.chat_template)


@pytest.mark.parametrize(
    ("name", "folder"),
    [("qwen2.5", "dream-v0-instruct-7b"), ("qwen3", "sdar-4b-chat"), ("llama3", "llada-8b-instruct")],
)
def test_published_templates_give_the_ids_of_transformers(release, name, folder):
    from transformers import PreTrainedTokenizerFast

    template = json.loads((release / "families" / folder / "tokenizer_config.json").read_text())["chat_template"]
    oracle = PreTrainedTokenizerFast(tokenizer_object=backend_for(name), bos_token="<|begin_of_text|>")
    check_against(oracle, backend_for(name), template)


def test_the_default_system_message_is_the_templates_and_a_note_keeps_it():
    assert rendered("chatml", [HI]) == turns(("user", "Hi"))
    assert rendered("smollm2", [HI]) == turns(("system", "Be a smoke."), ("user", "Hi"))
    assert rendered("smollm2", [HI], note="JSON!") == turns(("system", "Be a smoke.\n\nJSON!"), ("user", "Hi"))
    own = [message("developer", [{"type": "text", "text": part} for part in "ab"]), HI]
    assert rendered("smollm2", own) == turns(("system", "a\nb"), ("user", "Hi"))


def test_hermes_tools_calls_and_results():
    declared = f'Use these:\n<tools>\n{json.dumps(TOOL)}\n</tools>\nSay <tool_call>\n{{"name"}}'
    calls = "Wait.\n<tool_call>\n" + '{"name": "f", "arguments": {"a": "é"}}\n</tool_call>\n<tool_call>\n'
    calls += '{"name": "g", "arguments": {}}\n</tool_call>'
    results = ("user", "<tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response>")
    assert rendered("qwen2.5", [HI, *CALLS], tools=[TOOL]) == turns(
        ("system", f"Be a haze.\n\n{declared}"), ("user", "Hi"), ("assistant", calls), results
    )
    assert rendered("qwen3", [HI, *CALLS], tools=[TOOL], think=True) == turns(
        ("system", declared), ("user", "Hi"), ("assistant", f"<think>\nHm.\n</think>\n\n{calls}"), results
    )


def test_qwen3_drops_the_thoughts_before_the_last_query_and_has_a_switch():
    messages = [HI, message("assistant", "<think>\nHm.\n</think>\n\nYes."), HI]
    expected = turns(("user", "Hi"), ("assistant", "Yes."), ("user", "Hi"))
    assert rendered("qwen3", messages, think=True) == expected
    assert rendered("qwen3", messages) == expected + "<think>\n\n</think>\n\n"
    assert rendered("qwen3-thinking", messages) == expected + "<think>\n"


def test_llama_trims_and_from_3_1_has_a_dated_system_message():
    messages, dated = (
        [message("system", " Be. "), message("user", "Hi\n")],
        "Cutting Knowledge Date: May 2020\nToday Date:",
    )
    assert rendered("llama3", messages) == headed(("system", "Be."), ("user", "Hi"))
    assert rendered("llama3.1", messages) == headed(("system", f"{dated} 01 Feb 2021\n\nBe."), ("user", "Hi"))
    before, text, after = time.strftime("%d %b %Y"), rendered("llama3.2", [HI]), time.strftime("%d %b %Y")
    assert text in [headed(("system", f"{dated} {day}\n\n"), ("user", "Hi")) for day in (before, after)]
    assert rendered("llama3.1", [HI, *CALLS], tools=[TOOL]) == headed(
        ("system", f"Environment: ipython\n{dated} 01 Feb 2021\n\n"),
        ("user", f"Use these. Write JSON.\n\n{json.dumps(TOOL, indent=4)}\n\nHi"),
        *[("assistant", '{"name": "f", "parameters": {"a": "é"}}'), ("ipython", '"1"')],
        *[("assistant", '{"name": "g", "parameters": {}}'), ("ipython", '"2"')],
    )
    with pytest.raises(PromptError, match="first user message"):
        rendered("llama3.1", messages[:1], tools=[TOOL])


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_users_text_never_becomes_a_control_token(name):
    found = chat_format(name)
    special = found.tokenizer.special_ids

    def markers(text):
        messages = [message("system", text), message("user", text)]
        if found.has_tools:
            messages += [
                message("assistant", "a", tool_calls=[call(text, a=text)], reasoning=text),
                message("tool", text),
            ]
        ids = found.prompt_ids(messages, tools=[{"function": {"name": text}}] * found.has_tools, note=text)
        return [token for token in ids if token in special]

    assert markers(found.tokenizer.decode(special)) == markers("a")


@pytest.mark.parametrize(
    ("name", "messages", "options", "error", "words"),
    [
        ("smollm2", [HI], {"think": True}, OptionError, "think cannot be used: .*ChatML"),
        ("llama3.1", [HI], {"think": True}, OptionError, "think cannot be used: .*Llama 3"),
        ("smollm2", [HI], {"tools": [TOOL]}, OptionError, "tools cannot be used"),
        ("llama3", [HI, *CALLS], {}, OptionError, "tools cannot be used"),
        ("qwen3", [HI], {"tools": [{"function": {}}]}, PromptError, r"tools\[0\].function.name"),
        ("chatml", [message("user", "a" * 200_000)], {"context": 100}, ContextError, "holds 100"),
    ],
)
def test_what_a_format_cannot_do_is_refused(name, messages, options, error, words):
    with pytest.raises(error, match=words):
        chat_format(name).prompt_ids(messages, **options)


@pytest.mark.parametrize(
    ("name", "template", "words"),
    [
        ("chatml", None, "has no chat template"),
        ("chatml", "[INST] {{ messages[0].content }}", "is not Gemma 4's, ChatML, Llama 3's or Ling's"),
        ("chatml", TEMPLATES["chatml"].replace(r"'\n'", "'<|im_sep|>'"), "also writes '<.im_sep.>'"),
        ("chatml", TEMPLATES["chatml"] + "Answer:", "also writes 'Answer:'"),
        ("chatml", "{{ bos_token }}" + TEMPLATES["chatml"], "also uses bos_token"),
        ("chatml", TEMPLATES["chatml"].replace("m.content", "m.content | trim"), "also uses trim"),
        ("chatml", TEMPLATES["chatml"].replace("m.content", "m.content.upper()"), "also uses upper"),
        ("chatml", TEMPLATES["chatml"] + "{{ 'a }}", "is not valid Jinja"),
        ("chatml", TEMPLATES["chatml"] + " " * 100_000, "over 100,000 characters"),
        ("chatml", TEMPLATES["llama3"], r"the tokenizer has no <\|start_header_id\|> token"),
        ("qwen3", TEMPLATES["qwen3"].replace(r"{{ '\n</think>\n\n' }}", ""), "earlier thoughts"),
        ("llama3", TEMPLATES["llama3"].replace("| trim", ""), "does not use trim"),
    ],
    ids=range(12),
)
def test_an_unknown_template_is_refused_by_name_and_ids_still_work(name, template, words):
    found = chat_format_for(Tokenizer(backend_for(name)), template)
    with pytest.raises(PromptError, match=f"{words}.* token ids only"):
        found.prompt_ids([HI])
    parser = found.parser([1])
    assert parser.feed(found.tokenizer.encode("<think>é")) + parser.finish() == "<think>é"


def test_other_logic_is_reported_but_other_layout_is_not(smollm2):
    template = json.loads((smollm2 / "tokenizer_config.json").read_text())["chat_template"]
    tokenizer = Tokenizer(byte_level(CHATML_MARKERS))
    relaid = "{# a comment #}\n" + template.replace("{% ", "\n  {%- ").replace("'role'", '"role"').replace(
        "SmolLM", "Al"
    )
    with warnings.catch_warnings(action="error"):
        assert "named Al," in chat_format_for(tokenizer, relaid).default_system
    with pytest.warns(FallbackWarning, match="unknown variant of ChatML"):
        chat_format_for(tokenizer, template.replace("in messages", "in messages[-4:]"))


F = '{"name": "f", "arguments": {"a": "é"}}'
HERMES, LLAMA = f"<tool_call>\n{F}\n</tool_call>", F.replace("arguments", "parameters")


@pytest.mark.parametrize(
    ("name", "reply", "text", "thought", "calls"),
    [
        ("smollm2", "aéa\n", "aéa\n", "", 0),
        ("smollm2", "<think>Hm.</think>\nYes.", "Yes.", "Hm.", 0),
        ("qwen3", "<think>\nHm.\n</think>\n\nYes.\n", "Yes.\n", "Hm.", 0),
        ("qwen3-thinking", "Hm.\n</think>\n\nYes.", "Yes.", "Hm.", 0),
        ("qwen3", f"<think>Use <tool_call>.</think>\n\nSo:\n{HERMES}\n{HERMES}", "So:", "Use <tool_call>.", 2),
        ("qwen3", "It writes <think> and </think>.", "It writes <think> and </think>.", "", 0),
        ("qwen2.5", HERMES.removesuffix("</tool_call>"), "", "", 1),
        (
            "qwen2.5",
            '<tool_call>{"name": "f", "arguments": {"a": NaN}}',
            '{"name": "f", "arguments": {"a": NaN}}',
            "",
            0,
        ),
        ("qwen2.5", "<tool_call>" + "[" * 5000, "[" * 5000, "", 0),
        ("qwen2.5", F, F, "", 0),
        ("llama3.1", LLAMA, "", "", 1),
        ("llama3.1", f"<|python_tag|>{LLAMA}; {LLAMA}", "", "", 2),
        ("llama3.1", '{"name": "Al"}', '{"name": "Al"}', "", 0),
        ("llama3.1", f"Write {LLAMA}", f"Write {LLAMA}", "", 0),
    ],
    ids=range(14),
)
def test_a_reply_reads_the_same_whole_and_token_by_token(name, reply, text, thought, calls):
    found = chat_format(name)
    prompt, ids = found.prompt_ids([HI], found.can_think, [TOOL] * found.has_tools), written(found, reply)
    for parts in ([ids], [[token] for token in ids]):
        parser = found.parser(prompt)
        assert "".join(map(parser.feed, parts)) + parser.finish() == parser.text == text
        assert parser.thought == thought
        assert [(one.name, one.arguments) for one in parser.tool_calls] == [("f", {"a": "é"})] * calls


def test_llamas_json_is_a_call_only_if_the_prompt_declares_tools():
    found = chat_format("llama3.1")
    parser = found.parser(found.prompt_ids([message("system", "Environment: ipython\n"), HI]))
    assert parser.feed(written(found, LLAMA)) == LLAMA


def test_a_stop_string_that_is_a_line_break_is_not_held_back():
    found = chat_format("qwen2.5")
    parser = found.parser([], ["\n"])
    assert parser.feed(written(found, "a\nb")) == "a" and parser.consumed == 2
