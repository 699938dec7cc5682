"""Tool choice, empty replies and the thinking budget, against a model that would rather do otherwise."""

import pytest
from denoiser import THOUGHT, scripted_llm

import sfumato

pytestmark = pytest.mark.parametrize("mode", ["diffusion", "causal", "verified"])
ARGUMENTS = {"type": "object", "properties": {"n": {"enum": [1, 2]}, "city": {"type": "string", "maxLength": 9}}}
PROSE = "I would rather just talk about it."


def tool(name, **more):
    return {"type": "function", "function": {"name": name, "parameters": ARGUMENTS | {"required": ["n"]}, **more}}


def call(text):
    return f"<|tool_call>call:{text}<tool_call|>".replace("'", '<|"|>')


def ask(script, mode, **options):
    *events, last = scripted_llm(script).stream("Hi", mode=mode, seed=0, **options)
    commits = [event for event in events if isinstance(event, sfumato.Commit)]
    assert "".join(commit.thought for commit in commits) == last.reply.thought
    assert [one for commit in commits for one in commit.tool_calls] == last.reply.tool_calls
    return last.reply


@pytest.mark.parametrize("opening", ["", THOUGHT, "<|channel>thought\nNo tool is needed.<channel|>"])
@pytest.mark.parametrize(
    ("choice", "names"), [("required", "fg"), ("g", "g"), ({"type": "function", "function": {"name": "g"}}, "g")]
)
def test_a_required_call_comes_although_the_model_prefers_prose(mode, opening, choice, names):
    reply = ask(opening + PROSE, mode, tools=[tool("f"), tool("g")], tool_choice=choice, think="needed" in opening)
    (made,) = reply.tool_calls
    assert (
        (reply.finish_reason, reply.text) == ("tool_calls", "") and made.name in names and made.arguments["n"] in (1, 2)
    )


@pytest.mark.parametrize("nested", [True, False])
def test_only_allowed_tools_are_called(mode, nested):
    def among(how, names):
        allowed = {"mode": how, "tools": [{"type": "function", "function": {"name": name}} for name in names]}
        choice = {"type": "allowed_tools"} | ({"allowed_tools": allowed} if nested else allowed)
        return {"tools": [tool(name) for name in "fgh"], "tool_choice": choice}

    assert ask(PROSE, mode, **among("auto", "gh")).text == PROSE
    assert ask(call("h{n:7}"), mode, **among("auto", "gh")).tool_calls[0].arguments == {"n": 7}
    assert ask(call("f{n:1}"), mode, **among("auto", "g")).tool_calls[0].name == "g"
    assert ask(PROSE, mode, **among("required", "h")).tool_calls[0].name == "h"
    assert ask(call("f{n:1}"), mode, **among("auto", "")).tool_calls == []
    for wrong in (among("auto", "x"), among("required", ""), among("often", "f")):
        with pytest.raises(sfumato.OptionError, match="tool_choice"):
            ask(PROSE, mode, **wrong)


@pytest.mark.parametrize("form", [{"schema": {"type": "string"}}, {"regex": ".+"}, {"choices": ['"a;b"']}])
def test_a_stop_string_does_not_cut_a_constrained_answer(mode, form):
    reply = ask('"a;b"', mode, stop=";", **form)
    assert (reply.text, reply.finish_reason, reply.stop_string) == ('"a;b"', "stop", None)
    assert "stop was ignored" in reply.notes[0]


def test_auto_leaves_the_model_alone_and_none_forbids_a_call(mode):
    assert ask(PROSE, mode, tools=[tool("f", strict=True)]).text == PROSE
    assert ask(call("f(n=7)"), mode, tools=[tool("f")]).tool_calls[0].arguments == {"n": 7}
    assert ask("So: " + call("f{n:"), mode, tools=[tool("f")]).text == "So: call:f{n:"
    reply = ask(call("f{n:1}"), mode, tools=[tool("f")], tool_choice="none")
    assert (reply.tool_calls, reply.finish_reason) == ([], "stop") and "call:f" in reply.text


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_valid_parallel_calls_pass_untouched(mode, choice):
    script = THOUGHT + call("f{city:'a \"b\"\n\\',n:2}") + call("g{n:1}") + "<|tool_response>"
    reply = ask(script, mode, tools=[tool("f", strict=True), tool("g")], tool_choice=choice)
    assert [(one.name, one.arguments) for one in reply.tool_calls] == [
        ("f", {"city": 'a "b"\n\\', "n": 2}),
        ("g", {"n": 1}),
    ]
    assert reply.repairs == 0 and len({one.id for one in reply.tool_calls}) == 2


@pytest.mark.parametrize("wrong", ["f{n:7}", "f(n=1)", "h{n:1}", "f{}", 'f{city:"x",n:1}', "f{n:1,n:7}", "f{n:1"])
def test_a_strict_call_is_mended(mode, wrong):
    (made,) = ask("Well. " + call(wrong), mode, tools=[tool("f", strict=True)]).tool_calls
    assert made.name == "f" and made.arguments["n"] in (1, 2) and made.arguments.keys() <= {"n", "city"}


@pytest.mark.parametrize("marker", ["<|channel>", "<tool_call|>", "<turn|>"])
def test_a_control_token_in_a_strict_string_is_data(mode, marker):
    tools = [tool("f", strict=True, parameters={"properties": {"s": {"type": "string"}}})]
    reply = ask(call(f"f{{s:'a{marker}b'}}"), mode, tools=tools)
    assert (reply.tool_calls[0].arguments, reply.repairs) == ({"s": f"a{marker}b"}, 0)


def test_a_repair_adds_no_digits_to_a_number(mode):
    assert ask("[7?]", mode, schema={"items": {"type": "number"}, "maxItems": 1}).parsed == [7]
    tools = [tool("f", strict=True, parameters={"properties": {"n": {"type": "number"}}})]
    assert ask(call("f{n:7?}"), mode, tools=tools).tool_calls[0].arguments == {"n": 7}


def test_a_schema_that_cannot_be_enforced_is_refused_if_strict_and_reported_if_not(mode):
    odd = {"parameters": {"type": "object", "unevaluatedProperties": False}}
    with pytest.raises(sfumato.OptionError, match="unevaluatedProperties"):
        ask(PROSE, mode, tools=[tool("f", strict=True, **odd)])
    reply = ask(call("f{x:[1]}"), mode, tools=[tool("f", **odd)], tool_choice="required")
    assert reply.tool_calls[0].arguments == {"x": [1]} and "not held to its schema" in reply.notes[0]
    for options in ({"tool_choice": "required"}, {"tools": [tool("f")], "tool_choice": "g"}):
        with pytest.raises(sfumato.OptionError, match="tool_choice"):
            ask(PROSE, mode, **options)


def test_with_tools_and_a_schema_the_reply_is_one_or_the_other(mode):
    options = {"tools": [tool("f")], "schema": {"const": [1]}}
    assert ask(call("f{n:1}"), mode, **options).finish_reason == "tool_calls"
    assert ask(PROSE, mode, **options).text.replace(" ", "") == "[1]"
    assert ask(call("f{n:"), mode, **options).text == ""
    assert ask(call("f{n:1}"), mode, schema={"const": [1]}).text == "[1]"


@pytest.mark.parametrize("script", ["", THOUGHT, THOUGHT + " \n", "<|channel>thought\nAll of it."])
def test_a_reply_is_not_empty_unless_that_is_allowed(mode, script):
    assert ask(script, mode).text.strip()
    assert ask(script, mode, allow_empty=True).text.strip() == ""


@pytest.mark.parametrize(("opening", "gap"), [("<|channel>thought\n", 1), ("<think>", len("</think>"))])
def test_a_turn_that_ends_inside_a_thought_is_closed_and_goes_on(mode, opening, gap):
    reply = ask(f"{opening}It is four.{'<turn|>' * gap}Four.", mode, think=True)
    assert (reply.thought, reply.text, reply.finish_reason) == ("It is four.", "Four.", "stop")


@pytest.mark.parametrize("budget", [0, 5, 24, 60])
def test_a_thought_is_closed_at_its_budget_and_stays_closed(mode, budget):
    reply = ask("<|channel>thought\n" + "x" * 70 + "<|channel>thought\nmore", mode, think=True, think_budget=budget)
    assert reply.thought == "x" * budget and reply.text.startswith("x")


def test_a_thought_within_its_budget_is_untouched(mode):
    reply = ask("<|channel>thought\nabc<channel|>Yes", mode, think=True, think_budget=3)
    assert (reply.thought, reply.text, reply.repairs) == ("abc", "Yes", 0)


def test_confident_repeats_are_never_cut(mode):
    zeros = "[" + "0, " * 60 + "0]"
    assert ask(zeros, mode).text == zeros
