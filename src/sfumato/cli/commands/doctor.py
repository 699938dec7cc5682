"""`sfumato doctor`: what would run here, whether it fits, and whether its arithmetic is right."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from sfumato.cli.options import ModelOptions, with_option_groups
from sfumato.cli.render.terminal import complain, note, sanitize


@with_option_groups
def doctor(
    model: ModelOptions,
    deep: Annotated[
        bool, typer.Option("--deep", metavar="", help="Also load the weights, and check that they give right text.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", metavar="", help="Print one JSON object.")] = False,
) -> None:
    """Show the device, the back end and the memory plan, and check the kernels. Only --deep loads the model."""
    from sfumato.cli.checkup import examine

    report = examine(dataclasses.asdict(model))
    if deep and report["model"]["plan"]:
        from sfumato.cli.deep_checkup import examine_weights

        report["deep"] = examine_weights(model, note)
        report["ok"] &= not report["deep"]["failures"]
    if as_json:
        print(json.dumps(report))
    else:
        for label, lines in _sections(report):
            for n, line in enumerate(lines):
                print(f"{'' if n else label:12}{sanitize(' '.join(line.splitlines()))}")
    if report.get("deep", {}).get("failures"):
        complain("the deep check failed; if a fresh download fails too, paste this report into a bug")
        raise typer.Exit(1)
    if not report["ok"]:
        complain("the self-check failed" if report["self_check"]["failures"] else "the model does not fit")
        raise typer.Exit(1)


def _sections(report: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    versions = (f"{name} {version}" for name, version in report["versions"].items() if version)
    yield "versions", [", ".join(versions), report["platform"]]
    yield "device", [f"{report['device']} ({report['device_name']}), {report['dtype']}"]
    instructions = f" ({report['instructions']})" if report["instructions"] else ""
    yield "back end", [report["backend"] + instructions, *report["notes"]]
    for label, models in (("model", [report["model"]]), ("real model", report["real_model"])):
        yield label, [line for model in models for line in _described(model)]
    check = report["self_check"]
    passed = f"{check['cases']} cases agree with plain PyTorch in float32; the largest error is {check['error']:.1e}"
    yield "self-check", [f"FAILED: {failure}" for failure in check["failures"]] or [passed]
    if "deep" in report:
        yield from _deep_sections(report["deep"])


def _deep_sections(deep: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    if "backend" in deep:
        replaced = f"; in plain PyTorch: {', '.join(deep['fallbacks'])}" * bool(deep["fallbacks"])
        summed = f"; files checked by their sums: {deep['summed_files']}"
        yield "weights", [f"loaded on {deep['backend']} in {deep['load_seconds']:.1f} s{summed}{replaced}"]
    for one in deep["answers"]:
        unit = "step" if one["mode"] == "diffusion" else "token"
        speed = f"; {one['step_ms']:,.1f} ms a {unit}" if one["step_ms"] else ""
        wrong = (
            f"  {case['prompt']!r:.60}: wanted {case['expected']!r:.40}, got {case['got']!r:.100}"
            for case in one["wrong"]
        )
        yield one["mode"], [f"{one['asked'] - len(one['wrong'])} of {one['asked']} answers are right{speed}", *wrong]
    if deep["surprise"] is not None:
        yield "surprise", [f"{deep['surprise']:.3f} nats a token of the known answers"]
    if deep["agreement"]:
        differences = ", ".join(f"{distance:.2%} on a {name} pass" for name, distance in deep["agreement"].items())
        yield "reference", [f"the probabilities differ by {differences}"]
    elif deep.get("backend") == "reference":
        yield "reference", ["it is the back end in use, so there is nothing to compare"]
    yield "deep check", [f"FAILED: {failure}" for failure in deep["failures"]] or ["passed"]


def _described(model: dict[str, Any]) -> Iterator[str]:
    formats = f" ({', '.join(model['formats'])})" if model["formats"] else ""
    yield model["name"] + formats
    lines = model["plan"]["lines"] if model["plan"] else [f"does not fit: {model['refusal']}"]
    yield from (f"  {line}" for line in lines)
