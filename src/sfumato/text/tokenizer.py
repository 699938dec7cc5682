"""Text to ids and back, with the promise that text never turns into a control token."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers

from sfumato.errors import CheckpointError, PromptError

SURROGATE = re.compile("[\ud800-\udfff]")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Qwen leaves these unflagged so that `decode` shows them. Other added tokens are words, such as runs of spaces.
_UNFLAGGED_CONTROL = re.compile(r"<\|.+\|>|</?(think|tool_call|tool_response)>")
_LONG = 1 << 14  # characters or ids: a few milliseconds of work, for which the GIL may be held

# Byte-level BPE spells a printable Latin-1 byte as itself, and the others, in order, from U+0100 up.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN_1 = dict(enumerate(_UNPRINTABLE, 0x100))
_FROM_LATIN_1 = {byte: code for code, byte in _TO_LATIN_1.items()}


class _PrefixSpace(NamedTuple):
    """SentencePiece's dummy prefix: a space before the text, so that its first word looks like any other."""

    after_markers: bool  # and not only at the very start
    doubles: bool  # even before a space


class Tokenizer:
    """BPE over bytes, as GPT-2's, or over characters with byte fallback, as SentencePiece's."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        """Takes `backend` over and changes its settings: copying the real one would take seconds."""
        backend.encode_special_tokens = True
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self._bytes: dict[int, bytes] = {}
        self._added: dict[Any, AddedToken] = backend.get_added_tokens_decoder()
        self._prefix_space = _take_prefix_space(backend)
        decoder = backend.decoder.__getstate__().decode() if backend.decoder else ""
        self._byte_level = isinstance(backend.decoder, decoders.ByteLevel) or '"ByteLevel"' in decoder
        self._metaspace = "▁" in decoder
        self.vocab_size: int = backend.get_vocab_size()
        self.special_ids: frozenset[int] = frozenset()
        added = self._added.values()
        self.reserve(token.content for token in added if token.special or _UNFLAGGED_CONTROL.fullmatch(token.content))

    def __contains__(self, spelling: str) -> bool:
        return self.find(spelling) is not None

    def find(self, spelling: str) -> int | None:
        token_id: int | None = self._backend.token_to_id(spelling)
        return token_id

    def marker(self, spelling: str) -> int:
        """The id of a control token such as `<turn|>`."""
        if (token_id := self.find(spelling)) is None:
            raise CheckpointError(f"the tokenizer has no {spelling} token")
        return token_id

    def reserve(self, spellings: Iterable[str]) -> None:
        """Makes these control tokens, although the vocabulary may not flag them."""
        ids = {self.marker(spelling) for spelling in spellings} - self.special_ids
        unflagged = [self._added[token] for token in ids if token in self._added and not self._added[token].special]
        if unflagged:  # the library looks for any added token in text, unless it is flagged
            self._backend.add_special_tokens([AddedToken(token.content, special=True) for token in unflagged])
        self.special_ids |= ids
        self._never_text = self.special_ids - {self.find("<unk>")}

    @cached_property
    def bos(self) -> int | None:
        """The token that the tokenizer's own post-processor puts before a text."""
        encoding = self._backend.encode("a")
        return encoding.ids[0] if encoding.special_tokens_mask[:1] == [1] else None

    def encode(self, text: str, at_start: bool = False) -> list[int]:
        """Plain text: no BOS is added, and the spelling of a marker stays text.

        `at_start` says that nothing comes before it, which some vocabularies mark with a space.
        """
        if not isinstance(text, str):
            raise PromptError(f"text must be a string, not {type(text).__name__}")
        check_unicode(text, "the text")
        if at_start and text and self._prefix_space and (self._prefix_space.doubles or text[0] != " "):
            text = " " + text
        ids = self._encode(text)
        if self._never_text.isdisjoint(ids):
            return ids
        # Only a vocabulary whose merges can build a marker gets here; the released ones have no such merge.
        return [part for token_id in ids for part in self._defuse(token_id)]

    def split(self, markup: str, most: int | None = None) -> list[str | int]:
        """Text in which the spelling of a control token means that token, as runs of text and ids; `most` of them."""
        return list(islice(filter(lambda run: run != "", self._runs(markup)), most))

    def encode_runs(self, runs: Sequence[str | int]) -> list[int]:
        """Text with control tokens between, as the library would encode one string that spelled them."""
        ids: list[int] = []
        for index, run in enumerate(runs):
            if isinstance(run, int):
                ids.append(run)
                continue
            before, after = (
                self._added.get(runs[at]) if 0 <= at < len(runs) else None for at in (index - 1, index + 1)
            )
            run = run.lstrip() if before and before.rstrip else run
            run = run.rstrip() if after and after.lstrip else run
            ids += self.encode(run, not index or bool(self._prefix_space and self._prefix_space.after_markers))
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """Markers are spelled out, and an id without a token gives nothing."""
        return self.decode_bytes(ids).decode(errors="replace")

    def decode_bytes(self, ids: Iterable[int]) -> bytes:
        """As `decode`, for callers whose ids may end inside a character."""
        known = self._bytes
        pieces = [known.get(token_id) or self._look_up(token_id) for token_id in ids]
        if len(pieces) > _LONG:
            pieces = [b"".join(pieces[start : start + _LONG]) for start in range(0, len(pieces), _LONG)]
        return b"".join(pieces)

    def piece(self, token_id: int) -> str:
        """One token's text. Part of a character gives U+FFFD."""
        return self.decode([token_id])

    def pieces(self, count: int) -> list[bytes]:
        """The bytes of the first `count` ids."""
        return [self._bytes.get(token_id) or self._spell(token_id) for token_id in range(count)]

    @cached_property
    def byte_ids(self) -> list[int]:
        """The tokens of one byte each. Where a character has a token of its own, the model is used to that one."""
        if self._byte_level:
            found = [self.find(chr(byte).translate(_FROM_LATIN_1)) for byte in range(256)]
        else:
            found = [ids[0] for byte in range(128) if len(ids := self._encode(chr(byte))) == 1]
            found += [self.find(f"<0x{byte:02X}>") for byte in range(128, 256)]
        return [token_id for token_id in found if token_id is not None]

    def _runs(self, markup: str) -> Iterator[str | int]:
        """A search holds the GIL, so each one is over a short stretch."""
        spellings = sorted((str(self._backend.id_to_token(token)) for token in self.special_ids), key=len, reverse=True)
        pattern, at = re.compile("|".join(map(re.escape, spellings))), 0
        for start in range(0, len(markup) if spellings else 0, _LONG):
            for found in pattern.finditer(markup, max(at, start), start + _LONG + len(spellings[0])):
                if found.start() < start + _LONG:
                    yield from (markup[at : found.start()], self.marker(found[0]))
                    at = found.end()
        yield markup[at:]

    def _encode(self, text: str) -> list[int]:
        if len(text) > _LONG:  # only the library's calls for batches release the GIL
            return self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return self._backend.encode(text, add_special_tokens=False).ids

    def _defuse(self, token_id: int) -> list[int]:
        if token_id not in self._never_text:
            return [token_id]
        return [part for character in self.piece(token_id) for part in self._encode(character)]

    def _look_up(self, token_id: int) -> bytes:
        if data := self._spell(token_id):
            self._bytes[token_id] = data
        return data

    def _spell(self, token_id: int) -> bytes:
        token: str | None = self._backend.id_to_token(token_id) if 0 <= token_id < 2**32 else None
        if token is None:
            return b""
        if self._byte_level:
            return (
                token.encode() if token_id in self._added else token.translate(_TO_LATIN_1).encode("latin-1", "replace")
            )
        if byte := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(byte[1])
        if self._metaspace:  # the library's decoder may take each token for the first, and drop its space
            return token.replace("▁", " ").encode()
        return self._backend.decode([token_id], skip_special_tokens=False).encode()


def _take_prefix_space(backend: tokenizers.Tokenizer) -> _PrefixSpace | None:
    """Turns the rule off in `backend`, which would apply it to text that continues other text too."""
    rule = None
    for step in (*_steps(backend.normalizer), *_steps(backend.pre_tokenizer)):
        if isinstance(step, normalizers.Prepend) and step.prepend in ("▁", " "):
            rule, step.prepend = _PrefixSpace(after_markers=True, doubles=True), ""
        elif isinstance(step, pre_tokenizers.Metaspace) and step.prepend_scheme != "never":
            rule, step.prepend_scheme = rule or _PrefixSpace(step.prepend_scheme == "always", doubles=False), "never"
    # Later in a sequence, this one would put a space before every piece, which is no rule about the start.
    if isinstance(step := backend.pre_tokenizer, pre_tokenizers.ByteLevel) and step.add_prefix_space:
        rule, step.add_prefix_space = _PrefixSpace(after_markers=True, doubles=False), False
    return rule


def _steps(part: Any) -> Iterator[Any]:
    if hasattr(part, "__getitem__"):
        for step in part:
            yield from _steps(step)
    else:
        yield part


def check_unicode(text: str, where: str) -> None:
    if not text.isascii() and (found := SURROGATE.search(text)):
        raise PromptError(
            f"{where} is not valid Unicode: character {found.start() + 1} is the lone surrogate U+{ord(found[0]):X}"
        )
