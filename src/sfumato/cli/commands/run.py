"""`sfumato run`: one prompt, one reply."""

import json
import re
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer

from sfumato.cli.json_files import read_tools
from sfumato.cli.options import Images, ModelOptions, ReplyOptions, System, form_option, with_option_groups
from sfumato.cli.prompts import note_unread_input, read_images, read_prompt, stdin_is_terminal
from sfumato.cli.render.show import show_reply
from sfumato.cli.tasks import request_of
from sfumato.cli.trace import Trace
from sfumato.errors import OptionError
from sfumato.outputs import as_data, form_is_unmet


@dataclass(frozen=True)
class RunOptions(ReplyOptions):
    """With those that make no sense for every turn of a conversation."""

    tools: Annotated[Path | None, form_option(metavar="PATH", help="A JSON file of tools the model may call.")] = None
    tool_choice: Annotated[str | None, form_option(metavar="NAME", help="auto, none, required, or a tool.")] = None
    pins: Annotated[
        list[str] | None, form_option("--pin", metavar="POSITION=TEXT", help="Fix tokens of the reply. Repeatable.")
    ] = None
    logprobs: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=20, help="Report log-probabilities, with N alternatives.")
    ] = None

    def keywords(self) -> dict[str, Any]:
        keywords = super().keywords()
        if self.pins:
            keywords["pins"] = _pins(self.pins)
        if self.tools:
            keywords["tools"] = read_tools(self.tools)
        elif self.tool_choice not in (None, "auto", "none"):
            raise OptionError("--tool-choice asks for a call, so it needs --tools")
        return keywords


def _pins(given: list[str]) -> dict[int, str]:
    pins: dict[int, str] = {}
    for pin in given:
        if not (found := re.fullmatch(r"(\d{1,12})=(.+)", pin, re.DOTALL)):
            raise typer.BadParameter(f"{pin!r:.40} is not POSITION=TEXT, such as 0=Dear", param_hint="--pin")
        if pins.setdefault(int(found[1]), found[2]) != found[2]:
            raise typer.BadParameter(f"position {found[1]} has two different texts", param_hint="--pin")
    return pins


@with_option_groups
def run(
    options: RunOptions,
    model: ModelOptions,
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="What to ask. Without it: --file, or what is piped in.")
    ] = None,
    file: Annotated[
        Path | None, typer.Option(metavar="PATH", help="A text file to put after the prompt; - is standard input.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", metavar="", help="Print the whole reply as a JSON object.")
    ] = False,
    trace: Annotated[Path | None, typer.Option(metavar="PATH", help="Write every step to a JSON Lines file.")] = None,
    slow: Annotated[bool, typer.Option("--slow", metavar="", help="Replay the steps slowly enough to watch.")] = False,
    system: System = None,
    images: Images = None,
) -> None:
    """Answer one prompt. On a terminal, a diffusion model's canvas is drawn as it is denoised."""
    if options.logprobs is not None and not (as_json or trace):
        raise OptionError("--logprobs needs --json or --trace, which is where they are reported")
    keywords = options.keywords()
    messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    text = "" if images and prompt is None and file is None and stdin_is_terminal() else read_prompt(prompt, file)
    messages.append({"role": "user", "content": text} | ({"images": read_images(images)} if images else {}))
    with ExitStack() as stack:
        inputs = chain((file, options.schema, options.tools), images or (), model.files())
        log = stack.enter_context(Trace(trace, inputs)) if trace else None
        llm = model.load()
        options.note_unused(llm)
        if prompt is not None and file is None:
            note_unread_input("prompt")
        if log:
            log.begin(llm, request_of(llm, messages, **keywords))
        reply = show_reply(llm, messages, keywords, log, answer=not as_json, slow=slow)
    if as_json:
        print(
            json.dumps(as_data(reply, llm.detokenize) | {"backend": llm.backend, "fallbacks": llm.fallbacks}),
            flush=True,
        )
    if form_is_unmet(reply, keywords):
        raise typer.Exit(1)
