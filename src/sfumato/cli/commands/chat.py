"""`sfumato chat`: a conversation. Each prompt extends the last, so the engine reuses its cache unasked."""

import os
import re
import secrets
import shlex
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sfumato.cli.conversation import Conversation, Message
from sfumato.cli.options import ModelOptions, ReplyOptions, System, with_option_groups
from sfumato.cli.output_files import Output
from sfumato.cli.prompts import read_images, stdin_is_terminal
from sfumato.cli.render.show import show_reply
from sfumato.cli.render.terminal import complain, note
from sfumato.data.files import STANDARD_INPUT, read_lines
from sfumato.errors import ContextError, DataError, OptionError, PromptError
from sfumato.outputs import form_is_unmet

if TYPE_CHECKING:
    from sfumato.llm import LLM

_UNKNOWN = re.compile(r"/[a-z]+")
_COMMANDS = {
    "/system": ("TEXT", "Set the system message. Alone, show it; with none, drop it."),
    "/image": ("PATH", "Show an image with the next message."),
    "/retry": ("", "Answer the last message again, with a new seed."),
    "/save": ("PATH", "Write the conversation as JSON."),
    "/load": ("PATH", "Go on with a saved one."),
    "/clear": ("", "Start over, with the same system message."),
    "/help": ("", "Show this."),
    "/exit": ("", "Leave, as Ctrl-D does."),
}
_KEYS = 'Alt-Enter adds a line, as Enter does after """. Up and Ctrl-R recall earlier ones. Ctrl-C cancels a reply.'


@with_option_groups
def chat(
    options: ReplyOptions,
    model: ModelOptions,
    system: System = None,
    history: Annotated[Path | None, typer.Option(metavar="PATH", help="Keep what you type, for later runs.")] = None,
) -> None:
    """Hold a conversation. /help lists the commands, and Ctrl-C cancels a reply."""
    keywords, interactive = options.keywords(), stdin_is_terminal()
    if history:
        Output("the history", history := history.expanduser(), chain([options.schema], model.files()))
    session = _Session(llm := model.load(), keywords, Conversation(system), interactive)
    options.note_unused(llm)
    lines = read_lines(STANDARD_INPUT)
    if interactive:
        from sfumato.cli.line_editor import typed_turns

        note("/help lists the commands; Ctrl-D leaves; Ctrl-C cancels a reply.")
        lines = typed_turns(_COMMANDS, history)
    for line in filter(None, map(str.strip, lines)):
        if line == "/exit":
            break
        try:
            session.take(line)
        except (PromptError, DataError, OptionError) as error:
            if isinstance(error, OptionError) and not line.startswith("/"):  # every turn would fail so
                raise
            advice = "; this turn was left out (shorten it, or /clear)" if isinstance(error, ContextError) else ""
            complain(f"{error}{advice}")
            session.failed = True
        except KeyboardInterrupt:
            if not interactive:
                raise
            note("Cancelled. The conversation stands as it was before this turn.")
    if session.failed and not interactive:
        raise typer.Exit(1)


class _Session:
    def __init__(self, llm: "LLM", keywords: dict[str, Any], conversation: Conversation, interactive: bool) -> None:
        self.llm, self.keywords, self.conversation, self.interactive = llm, keywords, conversation, interactive
        self.images, self.failed = list[dict[str, Any]](), False

    def take(self, line: str) -> None:
        """Whatever raises leaves the conversation as it was."""
        now = self.conversation
        match line.split(maxsplit=1):
            case ["/help"]:
                for name, (argument, meaning) in _COMMANDS.items():
                    note(f"{f'{name} {argument}':14}{meaning}", style=None)
                note(_KEYS, style=None)
            case ["/clear"]:
                self.conversation, self.images = Conversation(now.system), []
                self._say("The conversation is cleared.")
            case ["/system"]:
                note(now.system or "There is no system message.", style=None)
            case ["/system", text]:
                now.system = None if text == "none" else text
                self._say("The system message is set." if now.system else "There is now no system message.")
            case ["/image", *rest]:
                self.images = self.images + _images_named(self.llm, "".join(rest))
            case ["/save", name]:
                now.save(path := _path(name))
                self._say(f"Saved to {path}.")
            case ["/load", name]:
                self.conversation, self.images = Conversation.load(_path(name)), []
                self._say(f"Loaded {len(self.conversation.turns):,} messages.")
            case ["/save" | "/load" as name]:
                raise PromptError(f"{name} needs the path of a file")
            case ["/retry"]:
                if not (asked := [at for at, turn in enumerate(now.turns, 1) if turn["role"] == "user"]):
                    raise PromptError("there is nothing to retry yet")
                self._answer(now.turns[: asked[-1]], seed=secrets.randbits(32))
            case [name] if _UNKNOWN.fullmatch(name):
                raise PromptError(f"there is no command {name}; /help lists them")
            case _:
                shown = {"images": self.images} if self.images else {}
                self._answer([*now.turns, {"role": "user", "content": line} | shown])
                self.images = []

    def _answer(self, turns: list[Message], **more: int) -> None:
        reply = show_reply(self.llm, self.conversation.messages(turns), self.keywords | more)
        self.conversation.turns = [*turns, {"role": "assistant", "content": reply.text}]
        self.failed |= form_is_unmet(reply, self.keywords)

    def _say(self, text: str) -> None:
        if self.interactive:
            note(text)


def _path(text: str) -> Path:
    """Absolute, so that - is a name like any other."""
    return Path(os.path.abspath(os.path.expanduser(text.strip("'\""))))


def _images_named(llm: "LLM", text: str) -> list[dict[str, Any]]:
    """A terminal quotes or escapes the paths of files that are dropped on it."""
    if not text:
        raise PromptError("/image needs the path of an image")
    names = [text]
    if not os.path.exists(os.path.expanduser(text)):
        with suppress(ValueError):
            names = shlex.split(text)
    images = read_images(map(Path, names))
    llm.prompt_ids([{"role": "user", "content": images}])  # a model that cannot see says so now
    return images
