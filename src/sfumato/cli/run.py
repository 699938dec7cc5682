"""`sfumato run`: one prompt, one reply."""

import json
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from sfumato.cli.options import ModelOptions, ReplyOptions, System, with_option_groups
from sfumato.cli.prompts import input_is_waiting, read_prompt
from sfumato.cli.show import show_reply
from sfumato.cli.terminal import complain
from sfumato.cli.trace import Trace


@with_option_groups
def run(
    options: ReplyOptions,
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
) -> None:
    """Answer one prompt. On a terminal, the canvas is drawn as it is denoised."""
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": read_prompt(prompt, file)})
    with ExitStack() as stack:
        # Opened first, because loading the real model takes a while.
        log = stack.enter_context(Trace(trace)) if trace else None
        llm = model.load()
        if prompt is not None and file is None and input_is_waiting():
            complain("standard input was not read; add `--file -` to put it after the prompt")
        if log:
            log.begin(llm.backend, llm.prompt_ids(messages, think=options.think))
        reply = show_reply(llm, messages, options, log, answer=not as_json, slow=slow)
    if as_json:
        print(json.dumps({**asdict(reply), "backend": llm.backend, "fallbacks": llm.fallbacks}), flush=True)
