"""`sfumato serve`."""

import gc
import logging
import re
import signal
from typing import Annotated

import typer

from sfumato.cli.model_files import is_fallback, served_name
from sfumato.cli.options import ModelOptions, with_option_groups
from sfumato.cli.render.terminal import complain, sanitize
from sfumato.cli.signals import INTERRUPTED
from sfumato.errors import OptionError
from sfumato.server.settings import QUEUE, Settings

_KEY_HELP = "Requests must bring this key. The variable keeps it out of the process list."


@with_option_groups
def serve(
    model: ModelOptions,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Beyond loopback it needs a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 takes any free one.")] = 8000,
    api_key: Annotated[str | None, typer.Option(metavar="KEY", envvar="SFUMATO_API_KEY", help=_KEY_HELP)] = None,
    no_api_key: Annotated[bool, typer.Option("--no-api-key", help="Listen beyond loopback without a key.")] = False,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Answer to this name without a key. Repeatable.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="Let this site's pages call the server. Repeatable.")
    ] = None,
    lora: Annotated[
        list[str] | None, typer.Option(metavar="NAME=DIR", help="Also serve an adapter, as the model NAME. Repeatable.")
    ] = None,
    parallel: Annotated[int, typer.Option(metavar="N", min=1, max=16, help="Long requests to have room for.")] = 4,
    queue: Annotated[int, typer.Option(metavar="N", min=1, help="Requests to hold, running or waiting.")] = QUEUE,
) -> None:
    """Serve the HTTP APIs and the playground."""
    from sfumato.server.running import Server, listen, room_for, url_of

    if api_key is not None and not re.fullmatch(r"[!-~]+", api_key := api_key.strip()):
        raise OptionError("the API key must be one or more ASCII characters, without spaces")
    if api_key and no_api_key:
        raise OptionError("--no-api-key contradicts the key given by --api-key or SFUMATO_API_KEY")
    hosts, origins = tuple(map(_host, allow_host or ())), tuple(map(_origin, allow_origin or ()))
    loras = _loras(lora or [], model)
    with listen(host, port, loopback_only=api_key is None and not no_api_key) as listener:
        from sfumato.server.app import create_app

        by_fallback = is_fallback(model.model)
        llm = model.load(parallel, loras)
        llm.tokenize("")  # a model without a tokenizer could answer no route
        if (room := room_for(queue)) < queue:
            complain(f"the limit on open files leaves room for {room:,} requests, not {queue:,}; see `ulimit -Hn`")
        settings = Settings(served_name(model.model), api_key, room, (host.lower(), *hosts), origins, by_fallback)
        server = Server(app := create_app(llm, settings))
        app.state.service.warm()
        _log_to_stderr()
        gc.freeze()  # or each full collection would walk all of torch, in the middle of some request
        names = ", ".join(app.state.service.models)
        complain(f"serving {names} at {url_of(listener)}, with a context of {llm.context:,} tokens")
        try:
            server.run([listener])
        finally:
            gc.unfreeze()  # the CPU kernels complain of anything that is left at exit
    if server.stopped_by == signal.SIGINT:
        raise typer.Exit(INTERRUPTED)


def _host(given: str) -> str:
    if not (found := re.fullmatch(r"([\w.-]+?)\.?(:\d+)?", given.lower())):
        raise OptionError(f"--allow-host takes a name such as gpu.example.org, not {given!r:.60}")
    return found[1]


def _origin(given: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*\s]+", origin := given.lower().removesuffix("/")):
        raise OptionError(f"--allow-origin takes a site such as http://localhost:3000, not {given!r:.60}")
    return origin


def _loras(given: list[str], model: ModelOptions) -> dict[str, str]:
    loras = dict[str, str]()
    for one in given:
        if not (found := re.fullmatch(r"(\w[\w./-]{0,99})=(.+)", one, re.ASCII)):
            raise OptionError(f"--lora takes a name and a folder, as in support=runs/support; not {one!r:.60}")
        if found[1] in (*loras, served_name(model.model)):
            raise OptionError(f"two models would be named {found[1]}; give each --lora a name of its own")
        loras[found[1]] = found[2]
    return loras


class _Harmless(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return sanitize(super().format(record))


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Harmless("%(asctime)s %(message)s", "%H:%M:%S"))
    for name, level in (("sfumato.server", logging.INFO), ("uvicorn", logging.WARNING)):
        logger = logging.getLogger(name)
        logger.addHandler(handler)
        logger.setLevel(level)
        logger.propagate = False
