"""A conversation in `sfumato chat`, and its file: OpenAI's messages, which `train`, `eval` and `batch` also read."""

import base64
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sfumato.cli.output_files import Output
from sfumato.data.json_file import read_json
from sfumato.errors import PromptError
from sfumato.text.history import read_history
from sfumato.text.images import attachments, replaced

Message = dict[str, Any]


@dataclass
class Conversation:
    system: str | None = None
    turns: list[Message] = field(default_factory=list)
    path: Path | None = None  # the one file that `save` may replace

    def messages(self, turns: list[Message]) -> list[Message]:
        return [{"role": "system", "content": self.system}, *turns] if self.system else turns

    def save(self, path: Path) -> None:
        if not self.turns:
            raise PromptError("there is nothing to save yet")
        if path.exists() and not (self.path and self.path.exists() and path.samefile(self.path)):
            raise PromptError(f"{path} exists already; give another name")
        text = json.dumps({"messages": self.messages(self.turns)}, ensure_ascii=False, indent=1, default=_data_url)
        Output("the conversation", path, ()).write(f"{text}\n".encode())
        self.path = path

    @classmethod
    def load(cls, path: Path) -> "Conversation":
        data = read_json(path)
        messages = data.get("messages") if isinstance(data, dict) else data
        try:
            read_history(replaced(messages, lambda _: ""), set())
            for image in attachments(messages):
                image.source()
        except PromptError as error:
            raise PromptError(f"{path} is not a conversation: {error}") from None
        assert isinstance(messages, list)
        own = path if isinstance(data, dict) and len(data) == 1 else None  # or saving would lose its other fields
        match messages:
            case [{"role": "system", "content": str(system)}, *turns]:
                return cls(system, turns, own)
        return cls(None, messages, own)


def _data_url(image: bytes) -> str:
    return f"data:image/*;base64,{base64.b64encode(image).decode()}"
