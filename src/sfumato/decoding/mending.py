"""A value that breaks what no grammar holds is written again from where it went wrong, in any mode.

A commit cannot be taken back, so those that such a value is in are kept from the listener until it has passed.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from sfumato.decoding.passes import Task
from sfumato.outputs import UNMET, Commit, Draft, Reply
from sfumato.structured.rules import Rules

if TYPE_CHECKING:
    from sfumato.decoding.decoder import DecodeState
    from sfumato.structured.verdict import Verdict

MAX_REWRITES = 8  # for one reply
_TRIES = 2  # at one value, before a repeat is left out

Decode = Callable[["DecodeState"], Task[Draft | Commit, None]]


def checked(state: "DecodeState", decode: Decode) -> Task[Draft | Commit, Reply]:
    rules = state.rules
    if rules and rules.is_checked_late:
        return (yield from _Mender(state, decode, rules).run())
    yield from decode(state)
    if not (rules and rules.is_json):
        return state.reply()
    verdict = _judge(state)
    return _reported(state.reply(), verdict) if verdict.fault else replace(state.reply(), parsed=verdict.parsed)


class _Mender:
    def __init__(self, state: "DecodeState", decode: Decode, rules: Rules) -> None:
        self._state, self._decode, self._rules = state, decode, rules.copy()
        self._parser = state.request.parser and state.request.parser.copy()
        self._sent: list[Commit] = []
        self._held: list[Commit] = []
        self._shunned: dict[int, frozenset[int]] = {}
        self._tries = Counter[int]()

    def run(self) -> Task[Draft | Commit, Reply]:
        state = self._state
        yield from self._write()
        verdict = _judge(state)
        first, commits, mended = state.completion, self._held, list[str]()
        while (now := _judge(state) if mended else verdict).fault and self._may_rewrite():
            mended.append(now.fault)
            self._rewind(now)
            yield from self._write()
        if now.fault or (mended and state.completion.finish_reason == "length"):
            # What the model wrote by itself says more than a failed attempt does.
            state.completion = first
            reply = _reported(state.reply(), verdict)
            for commit in commits:
                yield replace(commit, tool_calls=[call for call in commit.tool_calls if call in reply.tool_calls])
            return reply
        for fault in mended:
            state.note(f"a value was written again, in {fault}")
        yield from self._held
        return replace(state.reply(), parsed=now.parsed, repairs=state.repairs + len(mended))

    def _may_rewrite(self) -> bool:
        cut_off = self._state.completion.finish_reason == "length"
        return not cut_off and self._tries.total() < MAX_REWRITES

    def _write(self) -> Task[Draft | Commit, None]:
        task, result = self._decode(self._state), None
        try:
            while True:
                item, result = task.send(result), None
                if isinstance(item, Commit):
                    assert self._state.rules
                    if self._held or self._state.rules.has_begun_json:
                        self._held.append(item)
                        continue
                    self._sent.append(item)
                elif isinstance(item, Draft):
                    item = replace(item, text="".join(commit.text for commit in self._held) + item.text)
                result = yield item
        except StopIteration:
            return
        finally:
            task.close()

    def _rewind(self, verdict: "Verdict") -> None:
        state, first = self._state, verdict.turns[0]
        self._tries[first.position] += 1
        position, tokens = verdict.turns[-1] if self._tries[first.position] > _TRIES else first
        earlier = {at: shunned for at, shunned in self._shunned.items() if at <= position}
        self._shunned = earlier | {position: earlier.get(position, frozenset()) | tokens}

        kept, room = [], position
        for commit in [*self._sent, *self._held]:
            if room > 0:
                kept.append(replace(commit, token_ids=commit.token_ids[:room]))
            room -= len(commit.token_ids)
        request = replace(state.request, parser=self._parser and self._parser.copy())
        self._held = state.rewind(request, kept)[len(self._sent) :]
        state.rules = _after(self._rules.copy(), state.completion.ids, state.runner.config.vocab)
        state.rules.shunned = self._shunned


def _after(rules: Rules, ids: list[int], vocab: int) -> Rules:
    """A token that the rules once chose, such as the end of a thought, may be one that they would not take."""
    while (at := rules.position + rules.take(ids[rules.position :])) < len(ids):
        logits = torch.zeros(vocab)
        logits[ids[at]] = 1
        rules.repair(ids[at], logits, lambda row: int(row.argmax()))
    return rules


def _judge(state: "DecodeState") -> "Verdict":
    from sfumato.structured.verdict import judge

    done = state.completion
    assert state.rules
    return judge(state.rules, done.ids, done.text if done.finish_reason == "stop" else None)


def _reported(reply: Reply, verdict: "Verdict") -> Reply:
    """A call at fault is not made, nor any after it."""
    note = f"the reply {UNMET}, in {verdict.fault}"
    return replace(
        reply, finish_reason="length", tool_calls=reply.tool_calls[: verdict.call], notes=[*reply.notes, note]
    )
