"""The engine's events as the page reads them: every token with its text, and every repair at its place."""

import codecs
import math
from typing import Any

from sfumato.engine import InputProcessor
from sfumato.outputs import UNSOLVED, Commit, Draft, Finished, Reply
from sfumato.sampling.noise import FREE
from sfumato.server.playground.watch import Seen

Frame = dict[str, Any]
_MASK = "▒".encode()
_Decoder = codecs.getincrementaldecoder("utf-8")


class Frames:
    def __init__(self, processor: InputProcessor, max_tokens: int, commits_drafts: bool) -> None:
        """`commits_drafts`: a commit is the start of the draft before it, unless that was repaired."""
        self._processor, self._commits_drafts, self._crowded = processor, commits_drafts, False
        self._max_tokens = max_tokens
        self._decoder = _Decoder("replace")  # of committed tokens; a character may span two commits
        self._draft: Draft | None = None  # the latest, until a commit follows it
        self._first: Draft | None = None  # of a masked block, whose input shows its pins
        self._dropped: tuple[int, int] | None = None  # the position and token at which the last commit left its draft

    def of(self, seen: Seen | Finished) -> Frame:
        if isinstance(seen, Finished):
            return self._done(seen.reply)
        self._crowded |= seen.crowded
        frame = self._drafted(seen.event, seen) if isinstance(seen.event, Draft) else self._committed(seen.event)
        return frame | {"at": round(seen.at, 6), "text": seen.event.text}

    def _drafted(self, draft: Draft, seen: Seen) -> Frame:
        start, pins = seen.overlap, seen.pins or [FREE] * len(draft.token_ids)
        decoder, shown = _Decoder("replace"), draft.token_ids
        decoder.setstate(self._decoder.getstate())
        if masking := self._processor.config.masking:
            self._first = draft if draft.step == 0 else self._first
            assert self._first
            pins = [FREE if token == masking.mask_id else token for token in self._first.input_ids]
            shown = [token if known else masking.mask_id for token, known in zip(shown, draft.accepted, strict=True)]
        tokens = self._tokens(shown[start:], decoder)
        for at, token in enumerate(tokens, start):
            token["confidence"] = round(min(1.0, math.exp(-draft.entropy[at])), 4)
            token["accepted"], token["pinned"] = draft.accepted[at], pins[at] != FREE
        frame: Frame = {"type": "draft", "canvas": draft.canvas, "step": draft.step, "tokens": tokens}
        if draft.step == 0:
            noise = zip(self._tokens(draft.input_ids[start:], _Decoder("replace")), tokens, strict=True)
            frame["noise"] = [given | {"pinned": token["pinned"]} for given, token in noise]
        elif not masking:  # a repair pins its token, so it is the first pin that the last step did not predict
            frame["repair"] = self._repair(pins)
        self._draft = draft
        return frame

    def _committed(self, commit: Commit) -> Frame:
        ids, repair = commit.token_ids, self._repair(commit.token_ids)
        rest = self._draft.token_ids[len(ids) :] if self._draft and self._commits_drafts and not repair else []
        self._draft, self._dropped = None, (len(ids), rest[0]) if rest else None
        return {"type": "commit", "tokens": self._tokens(ids, self._decoder), "repair": repair}

    def _done(self, reply: Reply) -> Frame:
        frame: Frame = {"type": "done", "tokens": len(reply.token_ids), "crowded": self._crowded}
        for name in ("text", "finish_reason", "steps", "forward_passes", "seed", "repairs", "notes"):
            frame[name] = getattr(reply, name)
        if reply.finish_reason == "stop" and self._dropped and self._dropped[1] not in self._processor.stop_ids:
            frame["repair"] = self._change(*self._dropped, None)
        return frame | {
            "cut": self._is_cut(reply),
            "confidence": [round(one, 4) for one in reply.confidence],
            "seconds": reply.timings.total - reply.timings.prefill,
            "tokens_per_second": reply.timings.tokens_per_second,
        }

    def _is_cut(self, reply: Reply) -> bool:
        """By a limit. A reply that failed in another way also ends with "length", and has a note that says how."""
        if reply.finish_reason != "length" or any(UNSOLVED in note for note in reply.notes):
            return False
        room = min(self._max_tokens, self._processor.context - reply.usage.prompt_tokens)
        return len(reply.token_ids) >= room or not reply.notes

    def _repair(self, kept: list[int]) -> Frame | None:
        pairs = zip(self._draft.token_ids if self._draft and self._commits_drafts else [], kept, strict=False)
        return next((self._change(at, old, new) for at, (old, new) in enumerate(pairs) if new not in (old, FREE)), None)

    def _change(self, position: int, refused: int, chosen: int | None) -> Frame:
        """With nothing chosen, the reply was ended there."""
        piece = self._processor.tokenizer.piece
        return {"position": position, "refused": piece(refused), "chosen": None if chosen is None else piece(chosen)}

    def _tokens(self, ids: list[int], decoder: codecs.IncrementalDecoder) -> list[Frame]:
        """A character that is spread over several tokens shows at the last of them, even if it is broken off."""
        tokens: list[Frame] = []
        for token in ids:
            data = _MASK if self._kind(token) == "mask" else self._processor.tokenizer.decode_bytes([token])
            if tokens and not b"\x80" <= data[:1] < b"\xc0":  # it does not go on with a character
                tokens[-1]["text"] += decoder.decode(b"", final=True)
            tokens.append({"id": token, "text": decoder.decode(data), "kind": self._kind(token)})
        return tokens

    def _kind(self, token: int) -> str:
        tokenizer, masking = self._processor.tokenizer, self._processor.config.masking
        if masking and token == masking.mask_id:
            return "mask"
        if token not in tokenizer.special_ids:
            return "text"
        return "end" if token in self._processor.stop_ids or tokenizer.piece(token) == "<pad>" else "marker"
