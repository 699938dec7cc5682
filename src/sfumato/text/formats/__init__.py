"""One module for each chat format, and the choice between them."""

import re
import warnings
from collections.abc import Sequence

from sfumato.errors import FallbackWarning
from sfumato.text.formats.bailing import Bailing
from sfumato.text.formats.base import ChatFormat, Plain
from sfumato.text.formats.chatml import ChatML
from sfumato.text.formats.gemma4 import Dialect, Gemma4
from sfumato.text.formats.llama3 import Llama3
from sfumato.text.formats.nemotron import Nemotron
from sfumato.text.formats.source import Source, UnknownTemplate
from sfumato.text.tokenizer import Tokenizer

__all__ = ["ChatFormat", "chat_format_for"]

_ByTemplate = type[ChatML | Llama3 | Bailing | Nemotron]
_BY_TEMPLATE: tuple[_ByTemplate, ...] = (ChatML, Llama3, Bailing)
_EMPTY_THOUGHT = re.compile(r"<\|channel>thought(\\n|\r?\n)<channel\|>")


def chat_format_for(
    tokenizer: Tokenizer, template: str | None, dialect: Dialect = Dialect.DIFFUSION, first: Sequence[_ByTemplate] = ()
) -> ChatFormat:
    """The format that `template` describes. A model with an unknown one, or none, still works on token ids.

    A template that has a format's markers is refused if it can write any other text, or uses any other input or filter.
    What is left to differ is its logic, so one whose logic is not that of a known template gets a FallbackWarning.
    `dialect` is that of the model's kind and size, for one with Gemma 4's markers. `first` are its own formats.
    """
    if all(marker in tokenizer for marker in Gemma4.markers):  # no other format has these, and `mini` has no template
        if template and dialect is not Dialect.DIFFUSION:
            dialect = Dialect.LARGE if _EMPTY_THOUGHT.search(template) else Dialect.SMALL
        return Gemma4(tokenizer, dialect)
    if not template:
        return Plain(tokenizer, "this model has no chat template")
    for kind in (*first, *_BY_TEMPLATE):
        if all(marker in template for marker in kind.markers):
            try:
                return _read(kind, tokenizer, template)
            except UnknownTemplate as error:
                return Plain(tokenizer, f"this model's chat template has {kind.name}'s markers but {error}")
    return Plain(tokenizer, "this model's chat template is not Gemma 4's, ChatML, Llama 3's or Ling's")


def _read(kind: _ByTemplate, tokenizer: Tokenizer, template: str) -> ChatFormat:
    if missing := [marker for marker in kind.markers if marker not in tokenizer]:
        raise UnknownTemplate(f"the tokenizer has no {missing[0]} token")
    chat_format = kind(tokenizer, source := Source(template))
    if source.fingerprint not in kind.fingerprints:
        message = f"this model's chat template is an unknown variant of {kind.name}; prompts follow the usual one"
        warnings.warn(message, FallbackWarning, stacklevel=3)
    return chat_format
