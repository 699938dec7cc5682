"""The prompt that a reply is written from, in every chat format."""

import pytest
from chat_formats import TEMPLATES, chat_format
from denoiser import THOUGHT, scripted_llm
from hypothesis import given, settings
from hypothesis import strategies as st

from sfumato import OptionError, PromptError
from sfumato.text.formats.gemma4 import Gemma4
from sfumato.text.history import NO_RESULT

TOOLS = [{"type": "function", "function": {"name": "lend"}}]


def user(content="Hi"):
    return {"role": "user", "content": content}


def said(content, **more):
    return {"role": "assistant", "content": content, **more}


def calling(*ids, arguments="{}", content=None):
    return said(content, tool_calls=[{"id": one, "function": {"name": "lend", "arguments": arguments}} for one in ids])


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def shown(found, messages, **options):
    ids, notes = found.generation_prompt(messages, **options)
    return found.tokenizer.decode(ids), notes


def holds_in_order(text, *words):
    places = [text.index(word) for word in words]
    return places == sorted(places)


@pytest.fixture(params=["gemma", *TEMPLATES])
def found(request, small):
    return Gemma4(small) if request.param == "gemma" else chat_format(request.param)


def test_an_interrupted_call_has_a_result_and_its_turn_is_closed(small):
    text, notes = shown(Gemma4(small), [user(), calling("a"), user("Never mind")])
    assert text.endswith(
        f'call:lend{{}}<tool_call|><|tool_response>response:lend{{value:<|"|>{NO_RESULT}<|"|>}}<tool_response|><turn|>\n'
        "<|turn>user\nNever mind<turn|>\n<|turn>model\n"
    )
    assert "no result" in notes[0]


@pytest.mark.parametrize(
    ("messages", "words", "note"),
    [
        ([calling("a", "b"), result("b", "Second"), user("Stop")], [NO_RESULT, "Second", "Stop"], "no result"),
        ([calling("a", "b"), result("b", "Second"), result("a", "First")], ["First", "Second"], None),
        ([calling("a", "a"), result("a", "First"), result("a", "Second")], ["First", "Second"], None),
        ([calling("a"), calling("b"), result("a", "First"), result("b", "Second")], ["First", "Second"], None),
        ([calling("a"), user("Hurry"), result("a", "Done")], ["Done", "Hurry"], None),
        ([calling("a"), result("rewritten", "Done")], ["lend", "Done"], None),
        ([calling("a", content="I will look."), result("a", "Done")], ["I will look.", "lend", "Done"], None),
        ([result("gone", "Orphan"), user("Then")], ["Orphan", "Then"], "answers no call"),
        ([calling("a"), user("So?"), calling("b"), result("a", "Late")], ["So?", "of lend:\nLate"], "answers no call"),
        ([calling("a", arguments='{"title": Mo'), result("a", "Bad JSON")], [": Mo", "Bad JSON"], "not a JSON object"),
        ([calling("a", arguments="[7, 8]"), result("a", "Bad")], ["[7, 8]", "Bad"], "not a JSON object"),
        ([calling("a", arguments='{"a": "\\ud83d"}'), result("a", "Bad")], ["ud83d", "Bad"], "not a JSON object"),
        (
            [calling("a"), result("a", [{"type": "text", "text": "A page"}, {"type": "image_url", "image_url": b""}])],
            ["A page", "image_url was left out"],
            "not text",
        ),
        ([calling("a"), result("a", [{"type": "book", "title": "Moss"}])], ["book", "Moss"], None),
        ([said([{"type": "refusal", "refusal": "I cannot."}]), user("Why?")], ["I cannot.", "Why?"], None),
        ([said(None, refusal="I cannot."), user("Why?")], ["I cannot.", "Why?"], None),
        ([said("Thoughts start with <|channel> on shelf 3."), user()], ["start with <|channel> on shelf 3."], None),
        ([said("Thoughts end with </think> or <channel|> here."), user()], ["Thoughts end with </think> or <ch"], None),
        ([user([{"type": "text", "text": "one"}, {"type": "text", "text": "two"}])], ["one\ntwo"], None),
        (
            [said(None, function_call={"name": "lend"}), {"role": "function", "name": "lend", "content": "Done"}],
            ["lend", "Done"],
            None,
        ),
    ],
)
def test_nothing_in_a_history_is_lost_or_refused(found, messages, words, note):
    text, notes = shown(found, [user(), *messages])
    assert holds_in_order(text, *words)
    notes = [one for one in notes if "has no tool calls" not in one]
    assert any(note in one for one in notes) if note else not notes


def test_only_a_closed_thought_is_removed(small):
    for found, thought in [
        (Gemma4(small), "<|channel>thought\nHm<channel|>"),
        (chat_format("qwen3"), "<think>Hm</think>"),
    ]:
        assert shown(found, [user(), said(f"{thought}Yes."), user()]) == shown(found, [user(), said("Yes."), user()])
    about = "Use <|channel> and then <channel|>."
    assert about in shown(Gemma4(small), [user(), said(about), user()])[0]


def test_llama_takes_tools_when_the_assistant_spoke_first():
    text, _ = shown(chat_format("llama3.1"), [said("Welcome."), user("Lend it")], tools=TOOLS)
    assert holds_in_order(text, '"lend"', "Welcome.", "Lend it")


IDS = st.sampled_from(["a", "b", ""])
MESSAGES = st.one_of(
    st.just(user()), st.just(said("Yes")), st.lists(IDS, min_size=1, max_size=3).map(lambda ids: calling(*ids)),
    IDS.map(lambda one: result(one, "§")),
)  # fmt: skip


@settings(deadline=None, derandomize=True)
@given(st.lists(MESSAGES, min_size=1, max_size=8))
def test_in_any_order_each_call_has_one_result_and_each_result_is_shown_once(small, messages):
    text, _ = shown(Gemma4(small), messages)
    calls = sum(len(message.get("tool_calls", ())) for message in messages)
    assert [text.count(one) for one in ("<|tool_call>", "<|tool_response>", "<tool_response|>")] == [calls] * 3
    assert text.count("§") == sum(message["role"] == "tool" for message in messages)
    assert text.endswith(("<|turn>model\n", "<tool_response|>"))


@pytest.mark.parametrize("think", [False, True])
@pytest.mark.parametrize("thought", [None, "Hm."])
def test_a_last_message_is_continued_in_its_answer(found, think, thought):
    messages = [user(), said("It is ", reasoning=thought)]
    ids, _ = found.generation_prompt(messages, think and found.can_think, continues=True)
    text = found.tokenizer.decode(ids)
    assert text.endswith("It is ") and not found.parser(ids).in_thought
    assert ("Hm." in text) == bool(thought and found.can_think)


def test_the_oldest_turns_go_first_but_not_the_instructions_or_the_task(found):
    rounds = [one for n in range(9) for one in (calling("a"), result("a", f"Step {n}"))]
    messages = [{"role": "system", "content": "Rules"}, user("Old"), said("Older"), user("Task"), *rounds]
    whole = len(found.generation_prompt(messages).ids)
    assert len(found.generation_prompt(messages, most=whole).ids) == whole
    ids, notes = found.generation_prompt(messages, most=whole // 2)
    text = found.tokenizer.decode(ids)
    assert whole // 4 < len(ids) <= whole // 2 and any("were dropped" in note for note in notes)
    assert holds_in_order(text, "Rules", "Task", "Step 8") and "Old" not in text and "Step 0" not in text


def test_a_templated_prompt_is_taken_as_it_is(found):
    ids = found.prompt_ids([user("Name a fern.")])
    text, bos = found.tokenizer.decode(ids), "" if found.bos is None else found.tokenizer.piece(found.bos)
    for spelled in (text, bos + text, text.removeprefix(bos), "\n" + text):
        assert found.is_templated(spelled) and found.templated_ids(spelled, 999) == ids
    assert not found.is_templated(f"What is {text}")


def test_markers_are_found_wherever_they_stand_in_a_long_text(small):
    for length in range(16_376, 16_386):
        assert small.split("x" * length + "<|turn>y") == ["x" * length, small.marker("<|turn>"), "y"]


def test_the_python_api():
    llm = scripted_llm(THOUGHT + "The answer is (B).", context=200)
    reply = llm.generate([user(), said("The answer is (")], continue_final_message=True)
    assert (reply.text, reply.notes) == ("B).", [])
    assert llm.generate([user(), said("The answer is (B).")], continue_final_message=True).text == ""
    assert "no result" in llm.generate([user(), calling("a"), user()]).notes[0]
    assert "oldest 2 " in llm.generate([user("x" * 300), said("y"), user()], truncate_prompt_tokens=-1).notes[0]
    assert "could not be cut" in llm.generate("Hi", truncate_prompt_tokens=2).notes[0]
    for mode in ("diffusion", "causal", "verified"):
        assert llm.generate("Hi", stop_token_ids=llm.tokenize("("), mode=mode).text == "The answer is "
        assert llm.generate("Hi", ignore_eos=True, max_tokens=70, mode=mode).usage.completion_tokens == 70
    with pytest.raises(PromptError, match="last message of the assistant's"):
        llm.generate("Hi", continue_final_message=True)
    with pytest.raises(OptionError, match="token ids is used as it is"):
        llm.generate([2, 3], truncate_prompt_tokens=1)
