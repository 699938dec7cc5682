"""Conversations that arrive as a row of blocks or items, as Anthropic's and the Responses API's do, as messages."""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from sfumato.server.bodies import Part
from sfumato.text.fields import expect, objects, optional
from sfumato.text.history import NO_RESULT, NOT_TEXT, STRAY, UNANSWERED, as_text, left_out, result_text
from sfumato.text.images import Located, is_image
from sfumato.text.messages import TEXT_KEYS, text_only

_TEXT_KEYS = TEXT_KEYS | dict.fromkeys(("reasoning_text", "summary_text"), "text")
_MEDIA = {
    "image": "images",
    "input_image": "images",
    "input_audio": "audio",
    "input_file": "files",
    "document": "files",
    "container_upload": "files",
    "input_video_reference": "video",
}
_OPAQUE = ("encrypted_", "image_url", "audio_url")  # how the names of fields begin that a model can make nothing of


@dataclass
class _Call:
    name: str
    arguments: object
    result: str | None = None
    images: list[Located] = field(default_factory=list)


@dataclass
class _Turn:
    role: str
    parts: list[str | Located] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[_Call] = field(default_factory=list)
    answered: bool = False


class History:
    """As in `text.history`, what cannot be shown is left out and not refused, but for a user's own media."""

    def __init__(self) -> None:
        self.notes: set[str] = set()
        self.unused: set[str] = set()
        self._turns: list[_Turn] = []
        self._waiting: dict[str, deque[_Call]] = defaultdict(deque)  # other servers give many calls one id

    def say(self, role: str, text: str) -> None:
        """System messages stay where they are: moved to the top, each new one would spoil the whole cached prefix."""
        if text.strip():
            self._turn("system" if role == "developer" else role).parts.append(text)

    def think(self, text: str) -> None:
        if text.strip():
            self._turn("assistant").thoughts.append(text)

    def add(self, role: str, part: dict[str, Any], where: str) -> None:
        if role == "user" and is_image(part):
            self._turn(role).parts.append(Located(part, where))
        else:
            self.say(role, self._readable(part, where) if role == "assistant" else text_of_part(part, where))

    def call(self, call_id: str, name: str, arguments: object) -> None:
        self._turn("assistant").calls.append(call := _Call(name, arguments))
        self._waiting[call_id].append(call)

    def result(self, call_id: str, content: object, where: str, opening: str = "") -> None:
        images = list[Located]()
        if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
            images = [Located(*part) for part in parts(content, where) if is_image(part[0])]
            text = opening + "\n".join(self._readable(*part) for part in parts(content, where) if not is_image(part[0]))
        else:
            text = opening + ("" if content is None else as_text(content))
        if waiting := self._waiting[call_id]:
            call = waiting.popleft()
            call.result, call.images = text, images
            self._turns[-1].answered = True
        else:
            self.say("user", "\n".join([result_text("", text), *[left_out("image")] * len(images)]))
            self.notes.add(STRAY)

    def record(self, call_id: str, data: object) -> None:
        """The result of a tool that an API's owner defines. Each has fields of its own, so they are shown as JSON."""
        self.result(call_id, as_text(self._legible(data)), "")

    def summarise(self, summary: str) -> None:
        """It stands for all that was said before, but the system messages."""
        self._turns = [turn for turn in self._turns if turn.role == "system"]
        self._waiting.clear()
        self.say("user", f"A summary of the conversation so far:\n{summary}")

    def messages(self) -> list[dict[str, Any]]:
        """In the order in which the model wrote them, so that each prompt of a tool loop extends the one before."""
        messages: list[dict[str, Any]] = []
        for turn in self._turns:
            if any(call.result is None for call in turn.calls):
                self.notes.add(UNANSWERED)
            # The chat format puts a message's text after its results, so text that came first needs its own message.
            own: list[dict[str, Any]] = [{"content": _content(turn.parts)}] if turn.parts or not turn.calls else []
            if turn.calls:
                calls = [{"function": {"name": call.name, "arguments": call.arguments}} for call in turn.calls]
                results = [
                    {"name": call.name, "response": NO_RESULT if call.result is None else call.result}
                    | ({"images": call.images} if call.images else {})
                    for call in turn.calls
                ]
                own.append({"tool_calls": calls, "tool_responses": results})
            if turn.thoughts:
                own[0]["reasoning"] = "\n".join(turn.thoughts)
            messages += [{"role": turn.role, **message} for message in own]
        return messages

    def _readable(self, part: dict[str, Any], where: str) -> str:
        if (text := _text(part, where)) is None:
            self.notes.add(NOT_TEXT)
        return left_out(part["type"]) if text is None else text

    def _legible(self, data: object) -> object:
        if isinstance(data, list):
            return [self._legible(item) for item in data]
        if not isinstance(data, dict):
            return data
        if isinstance(kind := data.get("type"), str) and kind in ("base64", "image", "computer_screenshot"):
            self.notes.add(NOT_TEXT)
            return left_out(kind)
        if len(kept := [name for name in data if not name.startswith(_OPAQUE)]) < len(data):
            self.notes.add(NOT_TEXT)
        return {name: self._legible(data[name]) for name in kept if data[name] is not None}

    def _turn(self, role: str) -> _Turn:
        if role == "assistant" and self._turns and self._turns[-1].role != role:
            self._waiting.clear()  # the model went on without those results, so a late one is shown where it came
        if not self._turns or self._turns[-1].role != role or self._turns[-1].answered:
            self._turns.append(_Turn(role))
        return self._turns[-1]


def _content(said: list[str | Located]) -> str | list[Any]:
    content = list[Any]()
    for is_text, run in groupby(said, lambda part: isinstance(part, str)):
        same = list(run)
        content += [{"type": "text", "text": "\n\n".join(map(str, same))}] if is_text else same
    return content if any(map(is_image, content)) else "".join(part["text"] for part in content)


def parts(content: object, where: str) -> list[tuple[dict[str, Any], str]]:
    """A string stands for one text part."""
    return [({"type": "text", "text": content}, where)] if isinstance(content, str) else objects(content, where)


def text_of(content: object, where: str) -> str:
    return "\n\n".join(text_of_part(*part) for part in parts(content, where))


def text_of_part(part: dict[str, Any], where: str) -> str:
    if (text := _text(part, where)) is None:
        raise text_only(where, _MEDIA.get(part["type"], f"parts of type {part['type']!r:.40}"))
    return text


def string(fields: dict[str, Any], key: str, where: str) -> str:
    return expect(fields.get(key), str, f"{where}.{key}")


def unknown(part: Part, where: str) -> list[str]:
    """For the report of what was ignored."""
    return [f"{where}.{name:.40}" for name, value in (part.model_extra or {}).items() if value is not None][:16]


def _text(part: dict[str, Any], where: str) -> str | None:
    match string(part, "type", where), part.get("source"):
        case "document", {"type": "text", "data": str(text)}:
            return _titled(part, text, where)
        case "document", {"type": "content", "content": content}:
            texts = [_text(*inner) for inner in parts(content, f"{where}.source.content")]
            return None if None in texts else _titled(part, "\n".join(filter(None, texts)), where)
        case "search_result", source:
            return f"{string(part, 'title', where)} ({source})\n{text_of(part.get('content'), f'{where}.content')}"
        case "tool_reference", _:  # what Claude Code's tool search finds
            return f"You can now call {string(part, 'tool_name', where)}."
        case kind, _ if kind in _TEXT_KEYS:
            return string(part, _TEXT_KEYS[kind], where)
    return None


def _titled(document: dict[str, Any], text: str, where: str) -> str:
    heads = [optional(document.get(key), str, f"{where}.{key}") for key in ("title", "context")]
    return "\n".join([*filter(None, heads), text])
