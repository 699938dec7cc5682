"""Answer many questions in one pass.

A template of the answers is pinned into the canvas, with one position of noise for each. A single step then gives the
probability of every label of every question at once.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from sfumato.decoding import Task
from sfumato.decoding.canvas import CanvasState, canvas_rows
from sfumato.decoding.masked import Predictor
from sfumato.decoding.prefill import prefill
from sfumato.editing import questions as asking
from sfumato.editing.questions import Question
from sfumato.editing.surroundings import reply_size, require_chat
from sfumato.engine import InputProcessor
from sfumato.errors import OptionError, PromptError
from sfumato.outputs import Usage
from sfumato.params import SamplingParams

_Slot = tuple[str, Question, int, list[int]]  # a question's name, itself, its position and its labels' ids


@dataclass(frozen=True)
class Decisions:
    answers: dict[str, dict[str, Any]]  # under the questions' names
    usage: Usage
    forward_passes: int

    def __getitem__(self, name: str) -> dict[str, Any]:
        return self.answers[name]


def decide(processor: InputProcessor, state: object, questions: object, given: SamplingParams) -> Task[Decisions, None]:
    processor.require_canvas("decide")
    require_chat(processor, "decide")
    if (masking := processor.config.masking) and not processor.config.is_two_way:
        raise OptionError(
            "decide needs a model that fills a whole reply in one pass, and this one writes block by block"
        )
    params, runner = processor.resolve(given.updated({"steps": 1})), processor.runner
    pages = []
    for template, slots in _templates(processor, asking.read_questions(questions)):
        text = asking.prompt(state, [slot[1] for slot in slots], processor.tokenizer, bool(given.images))
        pages.append((processor.prompt_ids(text, given), template, slots))

    def task() -> Task[Decisions, None]:
        answers, cached = {}, 0
        for number, (prompt, template, slots) in enumerate(pages):
            cached += yield from prefill(runner, prompt, len(prompt), params)
            free = [position for _, _, position, _ in slots]
            if masking:
                processor.check_length(prompt + template)
                masked = [masking.mask_id if at in free else token for at, token in enumerate(template)]
                hidden = yield from Predictor(runner, prompt).predict(masked, len(masked))
            else:
                canvas = CanvasState(
                    runner, prompt, len(prompt), given.seed or 0, number, params.sampler, len(template)
                )
                canvas.start({at: token for at, token in enumerate(template) if at not in free})
                hidden = (yield from canvas.step()).hidden
            for first, logits in hidden.select(free).blocks():
                for (name, question, _, labels), row in zip(slots[first:], logits, strict=False):
                    answers[name] = _answer(question, torch.softmax(row[labels].cpu().double(), 0).tolist())
        yield Decisions(answers, Usage(sum(len(page[0]) for page in pages), len(answers), cached), len(pages))

    return task()


def _templates(processor: InputProcessor, questions: dict[str, Question]) -> Iterator[tuple[list[int], list[_Slot]]]:
    """As few canvases as hold all the answers. The released model ends a turn and then pads."""
    tokenizer, size, waiting = processor.tokenizer, reply_size(processor), list(questions.items())
    chat_format = processor.chat_format
    pad = chat_format.turn_end if chat_format.pad is None else chat_format.pad
    while waiting:
        template, slots = list(chat_format.reply_opening), list[_Slot]()
        for number, (name, question) in enumerate(waiting, 1):
            stem, labels = asking.answer_line(number, question, tokenizer)
            longer = [*template, *tokenizer.encode("\n" * (number > 1)), *stem, labels[0]]
            if len(longer) >= size:
                break
            template = longer
            slots.append((name, question, len(template) - 1, labels))
        if not slots:
            raise PromptError(f"this model's canvas of {size} tokens is too short for an answer")
        rows = canvas_rows(processor.runner, len(template))
        template.append(chat_format.turn_end)
        yield template + [pad] * (rows - len(template)), slots
        waiting = waiting[len(slots) :]


def _answer(question: Question, odds: list[float]) -> dict[str, Any]:
    if question.kind == "noul":
        return {"type": "noul", "noul": odds[0]}
    probabilities = dict(zip(question.options, odds, strict=True))
    confidence = max(0.0, 1 + sum(p * math.log(p) for p in odds if p) / math.log(max(2, len(odds))))
    if question.kind == "choice":
        chosen: dict[str, Any] = {"choice": max(probabilities, key=probabilities.__getitem__)}
    else:
        chosen = {"score": sum(level * p for level, p in enumerate(odds)), "legend": question.options}
    return {"type": question.kind, **chosen, "probabilities": probabilities, "confidence": confidence}
