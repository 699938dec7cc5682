"""`sfumato pull`: get the release that fits this machine."""

import sys
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sfumato.cli.options import BIG_MODEL, Device
from sfumato.cli.render.progress import ProgressBar
from sfumato.cli.render.terminal import complain, file_size, sanitize
from sfumato.cli.signals import unwinding
from sfumato.config import ModelConfig
from sfumato.errors import CheckpointError, OptionError

if TYPE_CHECKING:
    import torch

    from sfumato.checkpoint.hub import Download, Release
    from sfumato.loading.memory import Plan

# Best first. Q4_K_M is last because of these it alone has 4-bit attention. Only Triton is fast with FP8 and NVFP4.
# But for MLX's, only releases whose tensor tables are known are chosen unasked.
_WITHOUT_TRITON = ("Q8_0", "Q4_K_M")
_WITH_TRITON = ("Q8_0", "nvfp4", "Q4_K_M")
_WITH_MLX = ("mlx-8bit", "mlx-4bit")  # a GGUF file grows as it is repacked


def pull(
    release: Annotated[
        str | None,
        typer.Argument(metavar="RELEASE", help="A name from --list, owner/name, or owner/name:Q4_K_M."),
    ] = None,
    show_list: Annotated[bool, typer.Option("--list", metavar="", help="List the releases, and which fit.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", metavar="", help="Only say what would be fetched.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", metavar="", help="Do not ask first.")] = False,
    default: Annotated[
        bool, typer.Option("--default", metavar="", help="Use it when no --model is given, as the first pull is.")
    ] = False,
    vision: Annotated[bool, typer.Option("--vision/--no-vision", help="With a GGUF file, its vision tower.")] = True,
    device: Device = None,
) -> None:
    """Download the model, by default in the release that fits this machine."""
    from sfumato.checkpoint import hub
    from sfumato.checkpoint.hub.catalogue import VISION_GB
    from sfumato.models import FAMILIES, DraftConfig, open_checkpoint
    from sfumato.ops import choose_device, mlx

    where = None if device is None and mlx.is_apple_silicon() and mlx.is_installed() else choose_device(device)
    if show_list:
        return _list(where)
    known = best_release(where) if release is None else hub.release_named(release)
    if (name := known.name if known else hub.Name.parse(release or "")) is None:
        shorts = ", ".join(one.short for one in hub.RELEASES)
        raise OptionError(f"there is no release {release!r:.80}; give one of {shorts}, or owner/name")
    _say(f"{known.short}, {known.gigabytes:.1f} GB: {name}\nTrade-off: {known.trade_off}." if known else str(name))
    try:
        download = hub.look_up(name, FAMILIES, vision=vision)
    except hub.Unreachable as error:
        path = hub.cached(name)
        if path is None and not (dry_run and known):
            raise
        complain(f"using the copy in the cache, since an update of {error}" if path else error)
    else:
        _describe(download, where)
        download.check_disk()
        if borrows := bool(vision and known and name.tag) and not any("mmproj" in one.name for one in download.files):
            _say(
                f"For images, the vision tower's {VISION_GB} GB come from {hub.REAL_MODEL}; --no-vision leaves it out."
            )
        if dry_run or not (yes or not download.missing or _confirmed()):
            return _say("Nothing was downloaded.")
        path = download.fetch()
        if borrows:
            _borrow_tower(path)
    if path and not dry_run and isinstance(open_checkpoint(path).config, DraftConfig):
        _say(f"Ready: {path}\nIt is a drafter: give --drafter {name} with its model.")
    elif path and not dry_run:
        usual = hub.remember(path, default)
        _say(f"Ready: {path}")
        if usual.path == path:
            _say("sfumato uses it when no --model is given.")
        else:
            gone = "" if usual.is_whole else ", whose files are gone"
            _say(f"The default is still {usual.name}{gone}.")
            _say(f"Give --model {name}, or run `sfumato pull {name} --default`.")


def _borrow_tower(model: Path) -> None:
    """DiffusionGemma's GGUF files come without one. Only its tensors are fetched, of the 51 GB around them."""
    from sfumato.checkpoint import hub
    from sfumato.models.vision import VISION_FILES, write_mmproj

    if (path := model.with_name("mmproj-BF16.gguf")).exists():
        return
    try:
        with unwinding(), closing(ProgressBar("the vision tower", BIG_MODEL)) as bar:
            write_mmproj(hub.remote_folder(hub.REAL_MODEL, [VISION_FILES]), path, bar)
    except CheckpointError as error:
        complain(f"it will read text only until `sfumato pull` is run again: {error}")


def best_release(device: "torch.device | None") -> "Release":
    """The best that fits with a long context; failing that, the one that comes nearest. None stands for MLX."""
    import torch

    from sfumato.checkpoint.hub import RELEASES
    from sfumato.loading.memory import AGENT_CONTEXT
    from sfumato.ops import choose_dtype, default_backend

    order: tuple[str, ...] = _WITHOUT_TRITON
    if device is None:
        order = _WITH_MLX
    elif default_backend(device, choose_dtype(None, device)) == "triton":
        order = ("fp8", *_WITH_TRITON) if torch.cuda.get_device_capability(device) >= (8, 9) else _WITH_TRITON
    releases = {one.short: one for one in RELEASES}
    plans = {short: _plan(device, releases[short].packed_bytes) for short in order}
    costs = {
        short: (-min(plan.context, AGENT_CONTEXT), plan.host_weights)
        for short, plan in plans.items()
        if not isinstance(plan, OptionError)
    }
    if not costs:
        raise OptionError(f"no release fits this machine. With {order[-1]}, {plans[order[-1]]}")
    return releases[min(costs, key=costs.__getitem__)]


def _plan(
    device: "torch.device | None",
    packed_bytes: int | None,
    formats: Iterable[str] = (),
    config: ModelConfig | None = None,
) -> "Plan | OptionError":
    """What `load` would make of it."""
    from sfumato.loading.loader import Loader
    from sfumato.models.diffusion_gemma import DiffusionGemmaConfig
    from sfumato.ops import check_formats

    loader, config = Loader(device=None if device is None else str(device)), config or DiffusionGemmaConfig()
    try:
        check_formats(loader.device, formats)
        return loader.plan(config, loader.estimate(config, packed_bytes))
    except OptionError as error:
        return error


def _list(device: "torch.device | None") -> None:
    from sfumato.checkpoint.hub import RELEASES, cached

    for release in RELEASES:
        plan = _plan(device, release.packed_bytes, release.short.split("-"))  # named by format
        if isinstance(plan, OptionError):
            fit = "does not fit"
        else:
            fit = f"fits with a context of {plan.context:,}"
            fit += f", with {plan.host_experts} experts a layer in host memory" * bool(plan.host_experts)
        fit += "; downloaded" * bool(cached(release.name))
        _say(f"{release.short:13}{release.gigabytes:.1f} GB, {fit}\n{'':13}{release.name}\n{'':13}{release.trade_off}")


def _describe(download: "Download", device: "torch.device | None") -> None:
    """What does not fit may still be wanted, for `sfumato quantize` or another machine."""
    from sfumato.models import DraftConfig

    if not isinstance(download.config, DraftConfig):  # which is planned with its model
        plan = _plan(device, download.packed_bytes, download.formats, download.config)
        if isinstance(plan, OptionError):
            complain(f"warning: as it is, it does not fit: {plan}")
        else:
            _say("\n".join(plan.lines()))
    if download.missing:
        sizes = f"{file_size(download.missing)} of {file_size(download.size)}"
        _say(f"To download: {sizes}. If it is cut short, run this again.")


def _confirmed() -> bool:
    if not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        return True
    try:
        return input("Download it? [Y/n] ").strip().lower() in ("", "y", "yes")
    except EOFError:
        return False


def _say(text: str) -> None:
    print(sanitize(text), flush=True)
