"""One side of a comparison: its replies to some samples, and their totals."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from sfumato.errors import SfumatoError
from sfumato.evals.evaluator import Evaluator, Sample
from sfumato.evals.scores import Score, aggregate


@dataclass(frozen=True)
class Answer:
    text: str  # with any tool calls, a line each
    finish_reason: str
    mode: str
    correct: bool | None
    tokens: int
    first_token: float  # seconds, prefill included


@dataclass(frozen=True)
class Outcome:
    score: Score
    first_token: float  # the median
    drafted_tokens: int
    accepted_tokens: int
    answers: list[Answer]


def run_side(evaluator: Evaluator, samples: Sequence[Sample], progress: Callable[[int, int], None]) -> Outcome:
    for sample in samples:
        evaluator.check(sample)
    evaluator.warm_up()
    answers, results, drafted, accepted = list[Answer](), [], 0, 0
    for sample in samples:
        progress(len(answers), len(samples))
        try:
            reply = evaluator.answer(sample)
        except SfumatoError as error:
            raise type(error)(f"{sample.source}: {error}" if sample.source else str(error)) from None
        results.append(result := evaluator.judged(sample, reply))
        calls = (f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)})" for call in reply.tool_calls)
        text = "\n".join([reply.text, *calls] if reply.text else calls)
        answers.append(
            Answer(text, reply.finish_reason, reply.mode, result.correct, result.tokens, reply.timings.first_token)
        )
        drafted, accepted = drafted + reply.drafted_tokens, accepted + reply.accepted_tokens
    progress(len(answers), len(answers))
    score = aggregate("compare", "/".join(dict.fromkeys(answer.mode for answer in answers)), results)
    return Outcome(score, median(answer.first_token for answer in answers), drafted, accepted, answers)
