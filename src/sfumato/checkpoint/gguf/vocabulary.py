"""Translate between GGUF's tokenizer keys and a tokenizer.

The keys hold only the tokens, their types and the merges. A name stands for all the rest: `gemma4`, or `gpt2` with that
of a pre-tokenizer. A tokenizer of another design travels whole, as JSON, in a key that the format has for the purpose.
"""

import gc
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from sfumato.checkpoint.files import tokenizers_blamed
from sfumato.checkpoint.gguf.byte_level import PRE_TOKENIZERS, ByteLevel
from sfumato.checkpoint.gguf.header import Keys
from sfumato.config import check_integer
from sfumato.errors import OptionError

# Gemma's longest token has 93 bytes, and 24 of its tokens are special. 256 of Llama 3's are.
MAX_TOKEN, MAX_SPECIAL = 1024, 1 << 14

_MODEL, _TOKENS, _TYPES, _MERGES = (f"tokenizer.ggml.{key}" for key in ("model", "tokens", "token_type", "merges"))
_PRE, _BOS, _ADD_BOS = (f"tokenizer.ggml.{key}" for key in ("pre", "bos_token_id", "add_bos_token"))
_WHOLE = "tokenizer.huggingface.json"
_STOP_IDS = "sfumato.stop_ids"  # the format has no key for a list of them
_STOPS = ("<eos>", "<turn|>", "<|tool_response>")
_NAMED = {"bos": "<bos>", "eos": "<eos>", "unknown": "<unk>", "padding": "<pad>", "mask": "<mask>"}
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
# llama.cpp hides control tokens from its own parser of replies, so its converter gives these markers the other type.
_PARSED = {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>'}
_SPACE = "\u0120"  # for a space inside a piece of a merge, since a space parts the two pieces
_PADDING = re.compile(r"\[PAD\d+\]")  # for a row of the embedding that has no token
_MAX_WITHOUT_MERGES = 1 << 16


def stop_ids_from_keys(keys: Keys, vocab: int, usual: Iterable[int] = ()) -> frozenset[int]:
    """A file names only its EOS. A reply also ends with its turn, and where it awaits a tool's result."""
    ids = [key for key in keys if key.startswith("tokenizer.ggml.") and key.endswith("_token_id")]
    named = {key.split(".")[2]: check_integer(key, keys[key], 0, vocab - 1) for key in ids}
    if _STOP_IDS in keys:
        return frozenset(_list(keys, _STOP_IDS, int))
    tokens = _list(keys, _TOKENS, str)
    spellings = PRE_TOKENIZERS.get(str(keys.get(_PRE)), ByteLevel()).stops if keys.get(_MODEL) == "gpt2" else _STOPS
    stops = [tokens.index(stop) for stop in spellings if stop in tokens] if tokens else usual
    return frozenset(
        [*stops, *(named[key] for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in named)]
    )


def tokenizer_from_keys(keys: Keys, vocab: int) -> Tokenizer | None:
    model = keys.get(_MODEL, "gemma4" if _TOKENS in keys else "none")
    if _WHOLE in keys:
        return _from_json(keys[_WHOLE], vocab)
    if model in ("none", "no_vocab"):
        return None
    if model not in ("gemma4", "gpt2"):
        raise OptionError(f"{_MODEL} is {model!r:.40}; only 'gemma4' and 'gpt2' can be read")
    if model == "gpt2" and str(keys.get(_PRE)) not in PRE_TOKENIZERS:
        found = f"{keys[_PRE]!r:.40}" if _PRE in keys else "missing"
        raise OptionError(f"{_PRE} is {found}; only {', '.join(map(repr, PRE_TOKENIZERS))} can be read")
    tokens, types = _list(keys, _TOKENS, str), _list(keys, _TYPES, int)
    if not 0 < len(tokens) <= vocab or len(types) != len(tokens):
        raise OptionError(f"it has {len(tokens):,} tokens and {len(types):,} token types for {vocab:,} embedding rows")
    ids = dict(zip(tokens, range(len(tokens)), strict=True))
    if len(ids) < len(tokens):
        raise OptionError(f"the token {next(t for n, t in enumerate(tokens) if ids[t] != n)!r:.40} appears twice")
    special = [token for token, kind in zip(tokens, types, strict=True) if _UNKNOWN <= kind <= _USER_DEFINED]
    if len(special) > MAX_SPECIAL:
        raise OptionError(f"it has {len(special):,} special tokens; the limit is {MAX_SPECIAL:,}")
    if _MERGES not in keys and len(tokens) > _MAX_WITHOUT_MERGES:  # gguf-py leaves out a toy's empty list
        raise OptionError(f"the key {_MERGES} is missing, so text would be cut into single letters")
    return _gemma(keys, ids, special) if model == "gemma4" else _byte_level(keys, ids, types)


def tokenizer_to_keys(tokenizer: Tokenizer | None, vocab: int, stop_ids: frozenset[int]) -> Keys:
    keys: Keys = {_STOP_IDS: sorted(stop_ids), _MODEL: "none"}
    if tokenizer is None:
        return keys
    _check_ids(tokenizer, vocab)
    design, is_byte_level = _design(tokenizer), isinstance(tokenizer.decoder, decoders.ByteLevel)
    tokens = [tokenizer.id_to_token(index) for index in range(vocab)]
    pairs = design["model"].get("merges", [])
    keys |= {
        _TOKENS: [f"[PAD{index}]" if token is None else token for index, token in enumerate(tokens)],
        _MERGES: [f"{left.replace(' ', _SPACE)} {right.replace(' ', _SPACE)}" for left, right in pairs],
        **(_byte_level_keys(tokenizer, tokens, stop_ids) if is_byte_level else _gemma_keys(tokenizer, tokens)),
    }
    try:
        rebuilt = tokenizer_from_keys(keys, vocab)
    except OptionError:
        rebuilt = None
    return keys if rebuilt is not None and _design(rebuilt) == design else keys | {_WHOLE: tokenizer.to_str()}


def _gemma(keys: Keys, ids: dict[str, int], special: list[str]) -> Tokenizer:
    """It never adds a BOS, whatever `add_bos_token` says: the chat format writes that itself."""
    lines = _list(keys, _MERGES, str)
    if " " in "".join(ids):  # a merge with a space in it never applies: the normaliser leaves none
        lines = [line for line in lines if _SPACE not in line or line.replace(" ", "") in ids]
    unknown = {"unk_token": "<unk>"} if "<unk>" in ids else {}
    tokenizer = Tokenizer(bpe(ids, lines, fuse_unk=True, byte_fallback=True, **unknown))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in special])
    return tokenizer


def _gemma_keys(tokenizer: Tokenizer, tokens: list[str | None]) -> Keys:
    special = {token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special}
    named = {f"tokenizer.ggml.{name}_token_id": tokenizer.token_to_id(token) for name, token in _NAMED.items()}
    return {
        _MODEL: "gemma4",
        "tokenizer.ggml.scores": [-1000.0] * len(tokens),  # the converter's placeholder
        _TYPES: [_type_of(token, special) for token in tokens],
        **{key: index for key, index in named.items() if index is not None},
        "tokenizer.ggml.add_space_prefix": False,
        _ADD_BOS: True,
    }


def _byte_level(keys: Keys, ids: dict[str, int], types: list[int]) -> Tokenizer:
    pre = PRE_TOKENIZERS[keys[_PRE]]
    ids = {token: index for token, index in ids.items() if types[index] == _NORMAL or not _PADDING.fullmatch(token)}
    tokenizer = Tokenizer(bpe(ids, _list(keys, _MERGES, str), ignore_merges=pre.ignore_merges))
    pre.configure(tokenizer)
    added = {token: types[index] for token, index in ids.items() if _UNKNOWN <= types[index] <= _USER_DEFINED}
    tokenizer.add_tokens(
        [AddedToken(token, normalized=False, special=kind != _USER_DEFINED) for token, kind in added.items()]
    )
    if keys.get(_ADD_BOS, pre.adds_bos) is True and _BOS in keys:
        bos = check_integer(_BOS, keys[_BOS], 0, len(types) - 1)
        tokenizer.post_processor = processors.TemplateProcessing("BOS $A", special_tokens=[("BOS", bos)])
    return tokenizer


def _byte_level_keys(tokenizer: Tokenizer, tokens: list[str | None], stop_ids: frozenset[int]) -> Keys:
    added = tokenizer.get_added_tokens_decoder()
    types = {index: _CONTROL if token.special else _USER_DEFINED for index, token in added.items()}
    probe = tokenizer.encode("a")
    adds_bos = probe.special_tokens_mask[:1] == [1]
    keys: Keys = {
        _MODEL: "gpt2",
        _PRE: _pre_tokenizer_name(tokenizer),
        _TYPES: [_UNUSED if token is None else types.get(index, _NORMAL) for index, token in enumerate(tokens)],
        _ADD_BOS: adds_bos,
    }
    if stop_ids:  # the one that ends a turn was added last; llama.cpp takes token 11 for a BOS that is not named
        keys |= {"tokenizer.ggml.eos_token_id": max(stop_ids), _BOS: min(stop_ids)}
    return keys | ({_BOS: probe.ids[0]} if adds_bos else {})


def _pre_tokenizer_name(tokenizer: Tokenizer) -> str:
    """Other programs refuse a name that they do not know, whereas without one they would guess."""
    probes = {name: Tokenizer(models.BPE()) for name in PRE_TOKENIZERS}
    for name, probe in probes.items():
        PRE_TOKENIZERS[name].configure(probe)
    return next((name for name, probe in probes.items() if _steps(probe) == _steps(tokenizer)), "unknown")


def bpe(ids: dict[str, int], lines: list[str], name: str = _MERGES, **options: Any) -> models.BPE:
    """There are half a million merges, so each step here is one call rather than a loop."""
    _check_lengths(ids, lines)
    pieces = " ".join(lines).split(" ") if lines else []
    if len(pieces) != 2 * len(lines):
        raise OptionError(f"each of {name} must be two pieces with a space between them")
    with tokenizers_blamed(f"{name} does not fit the tokens"), _no_collections():
        return models.BPE(ids, list(zip(pieces[0::2], pieces[1::2], strict=True)), **options)


def _from_json(text: Any, vocab: int) -> Tokenizer:
    with tokenizers_blamed(f"{_WHOLE} is not a tokenizer"):
        if (model := json.loads(text)["model"]).get("merges"):
            _check_lengths(model["vocab"], [m if isinstance(m, str) else " ".join(m) for m in model["merges"]])
        tokenizer = Tokenizer.from_str(text)
    _check_ids(tokenizer, vocab)
    return tokenizer


def _check_lengths(tokens: Iterable[str], lines: list[str]) -> None:
    """The library answers a merge that is longer than every token with a panic, which it prints."""
    token, line = (max(map(len, map(str.encode, texts)), default=0) for texts in (tokens, lines))
    if token > MAX_TOKEN:
        raise OptionError(f"a token has {token:,} bytes; the limit is {MAX_TOKEN:,}")
    if line - 1 > token:
        raise OptionError("a merge is longer than any token")


@contextmanager
def _no_collections() -> Iterator[None]:
    """Making a pair for each merge would set off the garbage collector again and again, to no purpose."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _check_ids(tokenizer: Tokenizer, vocab: int) -> None:
    if (last := max(tokenizer.get_vocab().values(), default=0)) >= vocab:
        raise OptionError(f"the tokenizer has ids up to {last:,}, but the embedding has {vocab:,} rows")


def _design(tokenizer: Tokenizer) -> dict[str, Any]:
    """All that bears on ids and text as sfumato uses a tokenizer."""
    with _no_collections():
        whole = json.loads(tokenizer.to_str())
    added, model = whole["added_tokens"], whole["model"]
    if not isinstance(tokenizer.decoder, decoders.ByteLevel) or model["type"] != "BPE":
        return {"added": added, "steps": _steps(tokenizer), "model": model, "decoder": whole["decoder"]}
    # A folder lists added tokens beside the vocabulary, and has "" or null for a setting that is off.
    model["vocab"] |= {token["content"]: token["id"] for token in added}
    added = [{key: value for key, value in token.items() if key != "normalized"} for token in added]
    return {"added": added, "steps": _steps(tokenizer), "model": {key: value for key, value in model.items() if value}}


def _steps(tokenizer: Tokenizer) -> list[str]:
    """What is done to text before the merges. Offsets are never used."""
    states = [
        step.__getstate__().decode() if step is not None else ""
        for step in (tokenizer.normalizer, tokenizer.pre_tokenizer)
    ]
    return [re.sub(r'"trim_offsets":\w+', "", state) for state in states]


def _type_of(token: str | None, special: set[str]) -> int:
    if token is None:
        return _UNUSED
    if token in special:
        return _USER_DEFINED if token in _PARSED else _CONTROL
    return _BYTE if re.fullmatch("<0x[0-9A-F]{2}>", token) else _NORMAL


def _list(keys: Keys, key: str, kind: type) -> list[Any]:
    values = keys.get(key, [])
    if not isinstance(values, list) or (values and type(values[0]) is not kind):  # an array has one type throughout
        raise OptionError(f"{key} must be a list of {'strings' if kind is str else 'whole numbers'}")
    return values
