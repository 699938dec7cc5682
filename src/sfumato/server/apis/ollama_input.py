"""Reads the bodies of Ollama's /api/chat and /api/generate."""

from typing import Any, Literal

from pydantic import Field, StrictInt

from sfumato.engine import InputProcessor
from sfumato.errors import OptionError
from sfumato.params import MAX_ALTERNATIVES
from sfumato.server.apis.completions import marked_hole
from sfumato.server.apis.history import unknown
from sfumato.server.bodies import Body, Effort, Part, SamplingBody, thinking
from sfumato.server.request import Chat, Continue, GenerationRequest, Infill
from sfumato.text.messages import RESULT_ROLES


class Options(Part):
    """Any other, such as num_ctx, is reported as ignored."""

    num_predict: int | None = Field(default=None, description="A negative one is no limit.")
    stop: str | list[str] | None = None
    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None


class OllamaBody(Body):
    options: Options | None = None
    stream: bool | None = Field(None, description="On, unless it is false.")
    format: Literal["", "json"] | dict[str, Any] | None = None
    think: bool | Effort | None = None
    system: str | None = None
    keep_alive: float | str | None = Field(None, description="The model stays loaded, whatever this says.")
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MAX_ALTERNATIVES)

    def _chat(self, messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None = None) -> Chat:
        if self.system and messages[0].get("role") != "system":
            messages = [{"role": "system", "content": self.system}, *messages]
        think, budget = thinking(self.think) if isinstance(self.think, str) else (bool(self.think), None)
        last = messages[-1]  # Ollama goes on with one of the assistant's
        continues = last.get("role") == "assistant" and bool(last.get("content")) and not last.get("tool_calls")
        return Chat(messages, tools, None, self._schema(), think, budget, continues)

    def _schema(self) -> dict[str, Any] | None:
        return {"type": "object"} if self.format == "json" else self.format or None

    def _request(self, kind: Chat | Continue | Infill, unused: list[str]) -> GenerationRequest:
        options = self.options or Options()
        sampling = {name: getattr(options, name) for name in Options.model_fields.keys() - {"num_predict", "stop"}}
        own = {"model": self.model, "cache_salt": self.cache_salt, "sfumato": self.sfumato}
        schema = self._schema() if isinstance(kind, Continue) else None
        return GenerationRequest(
            kind,
            SamplingBody.model_validate(sampling | own),
            options.num_predict if (options.num_predict or 0) > 0 else None,
            options.stop,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            unused=[*unused, *self.ignored, *unknown(options, "options")],
            options={} if schema is None else {"schema": schema},
        )


class OllamaChatBody(OllamaBody):
    messages: list[dict[str, Any]] | None = Field(None, examples=[[{"role": "user", "content": "Hello!"}]])
    tools: list[dict[str, Any]] | None = None

    def request(self) -> GenerationRequest:
        return self._request(self._chat([_message(one) for one in self.messages or ()], self.tools), [])


class GenerateBody(OllamaBody):
    prompt: str | None = Field(None, examples=["Hello!"])
    suffix: str | None = None
    raw: bool | None = Field(None, description="The prompt is used as it is, with no chat format.")
    images: list[str] | None = None
    context: list[StrictInt] | None = None

    def request(self, processor: InputProcessor) -> GenerationRequest:
        prompt = self.prompt or ""
        if self.context:
            raise OptionError("context is not supported; send the conversation to /api/chat")
        if not (self.suffix or self.raw):
            return self._request(self._chat([{"role": "user", "content": prompt, "images": self.images}]), [])
        hole = Infill(prompt, self.suffix) if self.suffix else None
        hole = hole or (None if processor.chat_format.is_templated(prompt) else marked_hole(prompt))
        if self.images or (hole and self.format):
            raise OptionError(f"{'images' if self.images else 'format'} cannot go with a raw prompt or a suffix")
        return self._request(hole or Continue(prompt), [name for name in ("system", "think") if getattr(self, name)])


def _message(message: dict[str, Any]) -> dict[str, Any]:
    """As OpenAI's. Clients leave out an empty `content`."""
    message = message | {"content": "" if message.get("content") is None else message["content"]}
    if thought := message.pop("thinking", None):
        message["reasoning_content"] = thought
    if (name := message.pop("tool_name", None)) and message.get("role") in RESULT_ROLES:
        message["name"] = name
    return message
