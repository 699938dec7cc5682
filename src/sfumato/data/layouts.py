"""Rewrites the columns of public layouts as the standard ones. A column that is not understood stays as it is."""

from collections.abc import Collection, Iterable
from typing import Any

from sfumato.data import tool_use
from sfumato.data.dialogue import are_messages, from_transcript, read_messages
from sfumato.data.embedded import as_text, maybe_parsed
from sfumato.data.tool_use import Json

CHATS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "instruction", "question", "query", "input")
RESPONSES = ("response", "completion", "output", "answer", "target", "expected")
_PASSAGES = ("text", "passage", "article", "document", "sentence")
_PREFERRED = ("chosen", "preferred_output", "chosen_response", "chosen_messages")
_LABELS = ("label_text", "label")
_OTHER_PROMPTS, _OTHER_RESPONSES = ("problem", "inputs"), ("solution", "targets", "summary", "highlights")
ASKING = (*CHATS, *PROMPTS, *_PASSAGES, *_OTHER_PROMPTS, "chat", "context", "history")  # all that may join a prompt
ANSWERING = (*RESPONSES, *_PREFERRED, *_LABELS, *_OTHER_RESPONSES, "answers", "kto_tag")
HEADERS = {*ASKING, *ANSWERING, "system"} - {"context", "history", "answers", "kto_tag"}


def first(fields: Json, names: Iterable[str]) -> str | None:
    return next((name for name in names if name in fields), None)


def standard(fields: Json, blank: Collection[str]) -> Json | None:
    """None for a row that is marked as an example of what not to write. `blank` are its empty columns."""
    fields = dict(fields)
    if not _is_desirable(fields):
        return None
    _request(fields)
    _glaive(fields)
    # Another column does not stand in for an empty one. A prompt with a schema needs no response.
    may_lack_response = {*RESPONSES, *_PREFERRED} & {*blank} or ("schema" in fields and first(fields, PROMPTS))
    _prompt(fields, blank)
    _preference(fields)
    if first(fields, (*CHATS, *PROMPTS)):
        _rename(fields, ("system_prompt", "system_message"), "system")
        _rename(fields, ("functions",), "tools")
    if not first(fields, CHATS) and (prompt := first(fields, PROMPTS)):
        if first(fields, RESPONSES) or not may_lack_response:
            _response(fields, prompt)
        _passage(fields, prompt)
    return fields


def prompt_only(fields: Json, blank: Collection[str]) -> Json:
    """For rows that are to be answered. No label leaves one out, and a text by itself is a prompt."""
    fields = {name: value for name, value in fields.items() if name not in ANSWERING}
    if not first(fields, (*CHATS, *PROMPTS, "chat")) and {*PROMPTS}.isdisjoint(blank):
        _rename(fields, (*_OTHER_PROMPTS, *_PASSAGES), "prompt")
    return standard(fields, blank) or {}


def history(fields: Json) -> list[Json]:
    """Takes Alpaca's earlier turns out of `fields`. A column of that name may also be something else."""
    turns = maybe_parsed(fields.get("history"))
    if are_messages(turns):
        messages = read_messages(turns, "history")
    elif isinstance(turns, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in turns):
        roles = ("user", "assistant")
        messages = [{"role": roles[at], "content": as_text(pair[at])} for pair in turns for at in (0, 1)]
    else:
        return []
    del fields["history"]
    return messages


def _rename(fields: Json, names: Iterable[str], new: str) -> None:
    if new not in fields and (old := first(fields, names)):
        fields[new] = fields.pop(old)


def _is_desirable(fields: Json) -> bool:
    """KTO's rows. Beside other columns, a `label` of true or false may mean anything."""
    name = first(fields, ("kto_tag", "label") if first(fields, ("completion", *CHATS)) else ("kto_tag",))
    if name and as_text(fields[name]).strip().lower() in ("true", "false"):
        return as_text(fields.pop(name)).strip().lower() == "true"
    return True


def _request(fields: Json) -> None:
    """OpenAI's preference rows keep messages and tools inside `input`."""
    request = maybe_parsed(fields.get("input")) if first(fields, _PREFERRED) else None
    if isinstance(request, dict) and "messages" in request and not request.keys() & fields.keys():
        del fields["input"]
        fields.update({name: value for name, value in request.items() if value is not None})


def _glaive(fields: Json) -> None:
    if first(fields, (*CHATS, *PROMPTS)) or (chat := maybe_parsed(fields.get("chat"))) is None:
        return
    if isinstance(chat, list) or (isinstance(chat, str) and (chat := from_transcript(chat, "chat"))):
        del fields["chat"]
        fields["messages"] = chat
        if isinstance(system := fields.get("system"), str):
            words, brace, rest = system.removeprefix("SYSTEM:").strip().partition("\n{")
            tools = [] if "tools" in fields else tool_use.spelled_tools(brace + rest)
            fields.update({"system": words.rstrip(" -"), "tools": tools} if tools else {"system": words + brace + rest})


def _prompt(fields: Json, blank: Collection[str]) -> None:
    if not first(fields, (*CHATS, *PROMPTS)) and {*PROMPTS}.isdisjoint(blank):
        answers = (*RESPONSES, *_OTHER_RESPONSES, *_LABELS, *_PREFERRED)
        # A row whose label is empty has lost its response. It is not plain text.
        if first(fields, answers) or "label" in blank:
            _rename(fields, (*_OTHER_PROMPTS, *_PASSAGES), "prompt")
    if (name := first(fields, PROMPTS)) and are_messages(turns := maybe_parsed(fields[name])):
        fields[name] = read_messages(turns, name)


def _preference(fields: Json) -> None:
    """The preferred answer is the response. It may be the whole conversation, which a `prompt` then only repeats."""
    if first(fields, RESPONSES) or not (name := first(fields, _PREFERRED)):
        return
    chat, chosen = first(fields, CHATS), maybe_parsed(fields[name])
    given = maybe_parsed(fields[chat]) if chat else None
    if chat and are_messages(given) and read_messages(given, chat)[-1]["role"] == "assistant":
        return
    has_prompt = chat or first(fields, PROMPTS)
    if isinstance(chosen, str) and not has_prompt:
        chosen = from_transcript(chosen, name) or chosen
    if not are_messages(chosen := [chosen] if isinstance(chosen, dict) else chosen):
        fields["response" if has_prompt else "text"] = fields.pop(name)
        return
    messages = read_messages(chosen, name)
    if (column := "response" if messages[0]["role"] == "assistant" else chat or "messages") not in fields:
        del fields[name]
        fields[column] = messages


def _response(fields: Json, prompt: str) -> None:
    if name := first(fields, RESPONSES):
        turns = maybe_parsed(fields[name]) if are_messages(fields[prompt]) else None
        if are_messages(turns := [turns] if isinstance(turns, dict) else turns):
            fields[name] = read_messages(turns, name)
    elif "answers" in fields:
        _answers(fields)
    else:
        _rename(fields, (*_OTHER_RESPONSES, *_LABELS), "response")


def _answers(fields: Json) -> None:
    """xLAM's calls, or SQuAD's answers, of which any that differ from the first stay behind."""
    answers: Any = maybe_parsed(fields["answers"])
    if isinstance(answers := answers.get("text") if isinstance(answers, dict) else answers, list) and answers:
        if "tools" in fields and all(isinstance(one, dict) and "name" in one for one in answers):
            fields["response"] = [{"role": "assistant", "tool_calls": answers}]
            del fields["answers"]
        elif all(isinstance(one, str) for one in answers):
            fields["response"] = answers[0]
            del fields["answers"]
            if len(set(answers)) > 1:
                fields["answers[1:]"] = answers[1:]


def _passage(fields: Json, prompt: str) -> None:
    """What the prompt is about follows it. Alpaca's `text` is not that: it repeats the whole row, answer and all."""
    if not isinstance(fields[prompt], str) or (prompt != "input" and "input" in fields):
        return
    for name in (*_PASSAGES, *(("question", "query") if prompt == "instruction" else ())):
        if isinstance(fields.get(name), str):
            asked, passage = (" ".join(fields[one].split()) for one in (prompt, name))
            if asked not in passage and f" {passage} " not in f" {asked} ":
                fields[prompt] += f"\n\n{fields.pop(name)}"
