"""Training examples as release 0.1.0 rendered them. A training state of its making holds their digest."""

from collections.abc import Mapping
from typing import Any

from sfumato.params import Messages
from sfumato.text.formats.gemma4 import Gemma4, template
from sfumato.text.formats.gemma4.notation import declaration
from sfumato.text.messages import read_tools, read_turns


class LiteralGemma4(Gemma4):
    def exchange_ids(
        self, messages: Messages, response: Mapping[str, Any], tools: Messages | None, context: int
    ) -> tuple[list[int], list[int]]:
        *earlier, turn = read_turns([*messages, response])
        declared = "".join(declaration(tool, f"tools[{at}]", False) for at, tool in enumerate(read_tools(tools)))
        prompt = "".join(template.prompt(template.words_first(earlier), bool(turn.thought), declared, self.dialect))
        self._check_length(runs := list(self._runs(prompt)), context)
        reply = list(self._runs(template.reply(turn, bool(earlier[-1].results))))
        return self.tokenizer.encode_runs(runs), self.tokenizer.encode_runs(reply)
