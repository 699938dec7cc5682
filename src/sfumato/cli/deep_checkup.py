"""Gathers what `sfumato doctor --deep` adds: the checks that need the weights."""

import gc
import hashlib
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from sfumato.cli.model_files import files_at
from sfumato.cli.options import ModelOptions
from sfumato.cli.render.terminal import file_size
from sfumato.errors import SfumatoError
from sfumato.evals.known_answers import OPENINGS, Question, questions_for
from sfumato.llm import LLM
from sfumato.loading.find import find
from sfumato.outputs import Draft

MAX_DISTANCE = 0.1  # the share of probability on which two back ends may differ, for a mean row
_LONGEST = 112  # tokens of a reply
_CONTEXT = 2048

Json = dict[str, Any]


def examine_weights(model: ModelOptions, say: Callable[[str], None]) -> Json:
    """The two back ends are loaded in turn, so it needs no more memory than running does."""
    report: Json = {"failures": [], "answers": [], "surprise": None, "agreement": None, "summed_files": 0}
    try:
        began, llm = time.perf_counter(), model.load()
        report |= {"load_seconds": time.perf_counter() - began, "backend": llm.backend, "fallbacks": llm.fallbacks}
        _check_sums(model, say, report)
        questions = questions_for(llm)
        for mode in llm.processor.modes:
            say(f"asking {len(questions)} questions in {mode} mode")
            _ask(llm, mode, questions, report)
        if "causal" in llm.processor.modes and (verbatim := [one for one in questions if one.most_surprise]):
            report["surprise"] = surprise = _surprise(llm, verbatim)
            if not surprise <= verbatim[0].most_surprise:
                report["failures"].append(f"the known answers surprise it by {surprise:.3f} nats a token")
        if llm.backend != "reference":
            fast, context = _passes(llm, questions[-1]), min(llm.context, _CONTEXT)
            del llm
            gc.collect()
            torch.cuda.empty_cache()
            say("comparing with the reference back end, which takes minutes for a large model")
            plain = replace(model, backend="reference", context=context, drafter=None).load()
            _compare(fast, _passes(plain, questions[-1]), report)
    except (SfumatoError, RuntimeError) as error:  # such as a card that runs out of memory: that is a finding too
        report["failures"].append(f"{type(error).__name__}: {error}")
    return report


def _check_sums(model: ModelOptions, say: Callable[[str], None], report: Json) -> None:
    """The Hub's cache names each large file by its SHA-256."""
    for blob in sorted({file.resolve() for file in files_at(find(model.model, lambda *_: None))}):
        if re.fullmatch(r"[0-9a-f]{64}", blob.name) and blob.parent.name == "blobs":
            say(f"checking the sum of a file of {file_size(blob.stat().st_size)}")
            with blob.open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != blob.name:
                    report["failures"].append(f"{blob} is not what was downloaded; delete it, and pull again")
            report["summed_files"] += 1


def _ask(llm: LLM, mode: str, questions: tuple[Question, ...], report: Json) -> None:
    replies, steps = [], list[float]()
    for question in questions:
        limit = min(_LONGEST, 2 * len(llm.tokenize(question.answer)) + 24)
        options: Json = {"mode": mode, "max_tokens": limit, "temperature": 0, "lookup": False}
        timed = [(time.perf_counter(), event) for event in llm.stream(question.prompt, **options)]
        kind = Draft if mode == "diffusion" else object
        moments = [moment for moment, event in timed[:-1] if isinstance(event, kind)]
        steps += [later - earlier for earlier, later in pairwise(moments)] if mode != "verified" else []
        text = timed[-1][1].reply.text  # type: ignore[union-attr]
        replies.append({"prompt": question.prompt, "expected": question.words, "got": text})
    wrong = [reply for reply, question in zip(replies, questions, strict=True) if not question.is_right(reply["got"])]
    step_ms = 1000 * statistics.median(steps) if steps else None
    report["answers"].append({"mode": mode, "asked": len(questions), "wrong": wrong, "step_ms": step_ms})
    if len(wrong) > (len(questions) - 1) * (questions is OPENINGS):  # a model that only goes on may go anywhere
        report["failures"].append(f"{len(wrong)} of {len(questions)} answers are wrong in {mode} mode")


def _ids(llm: LLM, question: Question) -> tuple[list[int], list[int]]:
    return llm.processor.prompt_ids(question.prompt), llm.processor.tokenizer.encode(question.answer)


def _surprise(llm: LLM, questions: list[Question]) -> float:
    """Damage shows here before an answer turns wrong. How a reply begins is the model's choice, so is not scored."""
    each = []
    for prompt, answer in (_ids(llm, question) for question in questions):
        rows = llm.logits(prompt + answer)[len(prompt) - 1 : -1].cpu().log_softmax(-1)
        each.append(-rows[range(len(answer)), answer][2:])
    return float(torch.cat(each).mean())


def _passes(llm: LLM, question: Question) -> dict[str, Tensor]:
    config, (prompt, answer), passes = llm.processor.config, _ids(llm, question), {}
    if "causal" in llm.processor.modes:
        passes["causal"] = llm.logits(prompt + answer)[-len(answer) :]
    if config.diffuses:
        hidden = config.masking.mask_id if config.masking else answer[0]
        passes["denoising"] = llm.logits(prompt, [token if at % 4 else hidden for at, token in enumerate(answer)])
    return {name: logits.cpu().softmax(-1) for name, logits in passes.items()}


def _compare(fast: dict[str, Tensor], plain: dict[str, Tensor], report: Json) -> None:
    report["agreement"] = {name: float((fast[name] - plain[name]).abs().sum(-1).mean() / 2) for name in fast}
    for name, distance in report["agreement"].items():
        if not distance <= MAX_DISTANCE:
            report["failures"].append(f"{report['backend']} and reference differ by {distance:.1%} on a {name} pass")
