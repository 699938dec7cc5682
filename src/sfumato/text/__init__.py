"""Everything between strings and token ids: the tokenizer, the chat format and the reply parser. Needs no torch."""

from sfumato.text.chat import empty_thought, prompt_ids
from sfumato.text.reply import ReplyParser
from sfumato.text.tokenizer import Tokenizer
from sfumato.text.tool_calls import ToolCall

__all__ = ["ReplyParser", "Tokenizer", "ToolCall", "empty_thought", "prompt_ids"]
