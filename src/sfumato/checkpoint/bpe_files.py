"""A tokenizer from `vocab.json` and `merges.txt`, for folders without `tokenizer.json`, such as Dream's and SDAR's.

Their `tokenizer_config.json` names a class. Its code is not run: the table here says what each one does.
"""

from os.path import lexists
from pathlib import Path

from tokenizers import AddedToken, Tokenizer

from sfumato.checkpoint.files import MAX_JSON_BYTES, blamed, read_json, read_text, tokenizers_blamed
from sfumato.checkpoint.gguf.byte_level import PRE_TOKENIZERS
from sfumato.checkpoint.gguf.vocabulary import MAX_SPECIAL, bpe
from sfumato.errors import OptionError

BPE_FILES = VOCABULARY, MERGES, SETTINGS = "vocab.json", "merges.txt", "tokenizer_config.json"
_CLASSES = {"DreamTokenizer": "qwen2", "Qwen2Tokenizer": "qwen2", "GPT2Tokenizer": "gpt-2"}


def read_bpe_files(folder: Path) -> Tokenizer | None:
    if not lexists(folder / VOCABULARY):
        return None
    settings, ids = read_json(folder / SETTINGS, dict), read_json(folder / VOCABULARY, dict)
    lines = [line for line in read_text(folder / MERGES, MAX_JSON_BYTES).split("\n") if line]
    with blamed(folder / SETTINGS):
        if (kind := str(settings.get("tokenizer_class")).removesuffix("Fast")) not in _CLASSES:
            raise OptionError(f"without a tokenizer.json, tokenizer_class must be one of {', '.join(_CLASSES)}")
        if settings.get("add_prefix_space") or settings.get("add_bos_token"):
            raise OptionError("without a tokenizer.json, add_prefix_space and add_bos_token are not supported")
        with tokenizers_blamed("cannot read added_tokens_decoder"):
            added = {int(id): AddedToken(**about) for id, about in settings.get("added_tokens_decoder", {}).items()}
        if len(added) > MAX_SPECIAL:
            raise OptionError(f"it has {len(added):,} added tokens; the limit is {MAX_SPECIAL:,}")
    with blamed(folder / MERGES):
        merges = lines[bool(lines) and lines[0].startswith("#version") :]
        tokenizer = Tokenizer(bpe(ids | {token.content: id for id, token in added.items()}, merges, MERGES))
    PRE_TOKENIZERS[_CLASSES[kind]].configure(tokenizer)
    tokenizer.add_tokens(list(added.values()))
    return tokenizer
