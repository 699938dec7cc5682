"""The chat format of Gemma 4 and DiffusionGemma."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sfumato.errors import PromptError
from sfumato.params import Messages
from sfumato.text.calls import read_notation
from sfumato.text.formats.base import ChatFormat, Run, Tools
from sfumato.text.formats.gemma4 import template
from sfumato.text.formats.gemma4.markers import MARKER_OF_SIGN, MODEL_LABEL, SIGN, THOUGHT_LABEL, Marker
from sfumato.text.formats.gemma4.notation import declaration
from sfumato.text.formats.gemma4.template import Dialect
from sfumato.text.messages import Turn, read_turns
from sfumato.text.syntax import ReplySyntax
from sfumato.text.tokenizer import Tokenizer

__all__ = ["Dialect", "Gemma4"]

_IMAGE_MARKERS = ("<|image>", "<|image|>", "<image|>")
_PLACEHOLDERS = {"<|image|>": "images", "<|audio|>": "audio", "<|video|>": "video"}


class Gemma4(ChatFormat):
    name = "Gemma 4"
    markers = tuple(marker.value for marker in Marker)
    can_think = has_tools = True

    def __init__(self, tokenizer: Tokenizer, dialect: Dialect = Dialect.DIFFUSION) -> None:
        super().__init__(tokenizer)
        tokenizer.reserve(self.markers)
        ids = self._ids = {marker: tokenizer.marker(marker.value) for marker in Marker}
        self.dialect, self.bos, self.pad = dialect, ids[Marker.BOS], tokenizer.find("<pad>")
        if dialect is Dialect.DIFFUSION:
            self.reply_opening = [ids[Marker.CHANNEL], *tokenizer.encode(THOUGHT_LABEL), ids[Marker.CHANNEL_END]]
        else:  # a fine-tune's settings often name only <eos>
            self.stop_ids = frozenset({ids[Marker.TURN_END], ids[Marker.RESULT]})
        if all(marker in tokenizer for marker in _IMAGE_MARKERS):
            tokenizer.reserve(_IMAGE_MARKERS)
            self.image_markers = tuple(map(tokenizer.marker, _IMAGE_MARKERS))
        self.syntax = ReplySyntax(
            turn_start=ids[Marker.TURN],
            role_label=MODEL_LABEL,
            thought_start=ids[Marker.CHANNEL],
            thought_label=THOUGHT_LABEL,
            thought_end=ids[Marker.CHANNEL_END],
            think_switch=ids[Marker.THINK],
            call_start=ids[Marker.CALL],
            call_end=ids[Marker.CALL_END],
            read_calls=read_notation,
            quote=ids[Marker.QUOTE],
        )

    @property
    def turn_end(self) -> int:
        return self._ids[Marker.TURN_END]

    def render(self, turns: list[Turn], think: bool, tools: Tools, to_generate: bool) -> Iterator[Run]:
        declarations = "".join(declaration(tool, f"tools[{index}]", to_generate) for index, tool in enumerate(tools))
        turns = template.as_written(turns) if to_generate else turns
        return self._runs("".join(template.prompt(turns, think, declarations, self.dialect)))

    def exchange_ids(
        self, messages: Messages, response: Mapping[str, Any], tools: Messages | None, context: int
    ) -> tuple[list[int], list[int]]:
        """For training: a prompt, and what the model should write after it. A thought turns thinking on."""
        *earlier, turn = read_turns([*messages, response])
        written = template.reply(template.whole(turn), bool(earlier[-1].results))
        reply = self.tokenizer.encode_runs(list(self._runs(written)))
        return self.prompt_ids(messages, bool(turn.thought), tools, context=context), reply

    def check_ids(self, ids: Sequence[int]) -> None:
        """Another program's processor leaves these where it means to put features. As tokens they are noise."""
        for spelling, kind in _PLACEHOLDERS.items():
            if (token := self.tokenizer.find(spelling)) in ids:
                raise PromptError(f"the prompt holds token {token}, {spelling}, which stands for {kind} that it lacks")

    def _runs(self, text: str) -> Iterator[Run]:
        return (self._ids[MARKER_OF_SIGN[run]] if run in MARKER_OF_SIGN else run for run in SIGN.split(text) if run)
