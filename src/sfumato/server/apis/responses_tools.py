"""The Responses API's three kinds of tool, as the plain functions that the model knows, and its calls back again."""

import json
from typing import Any

from sfumato.errors import OptionError, PromptError
from sfumato.outputs import ToolCall
from sfumato.server.apis.history import string
from sfumato.text.custom_tools import as_function, input_of
from sfumato.text.fields import expect, objects, optional


class Toolbox:
    def __init__(self) -> None:
        self.unused: set[str] = set()
        self._functions: dict[str, dict[str, Any]] = {}
        self._origins: dict[str, tuple[str, str, bool]] = {}  # the namespace, the name, and whether it is free-form
        self._namespaces: dict[str, set[str]] = {}
        self._removed: set[str] = set()

    def add(self, tools: object, where: str, namespace: str = "", about: str = "") -> None:
        for tool, path in objects(tools, where):
            kind = string(tool, "type", path)
            description = optional(tool.get("description"), str, f"{path}.description")
            if kind == "namespace" and not namespace:
                self.add(tool.get("tools"), f"{path}.tools", string(tool, "name", path), description)
            elif kind in ("function", "custom"):
                self._declare(tool, path, namespace, "\n".join(filter(None, [about, description])))
                about = ""  # once is enough
            else:  # one that OpenAI runs or defines, such as web_search
                self.unused.add(f"tools.{kind:.40}")

    def update(self, change: dict[str, Any], where: str) -> None:
        """From a `configuration_update` item. A reference brings back a tool that was declared before."""
        if change.get("replace") is not None:
            self._removed = set(self._functions)
        for reference, path in objects(change.get("remove"), f"{where}.remove"):
            self._removed |= self._named(reference, path)
        for key in ("add", "replace"):
            for entry, path in objects(change.get(key), f"{where}.{key}"):
                if "definition" in entry:
                    self.add([entry["definition"]], f"{path}.definition")
                else:
                    self._removed -= self._named(expect(entry.get("reference"), dict, f"{path}.reference"), path)

    def chosen(self, choice: str | dict[str, Any] | None) -> tuple[list[dict[str, Any]], object]:
        """The tools and the `tool_choice` of a chat."""
        tools = [
            {"type": "function", "function": one} for name, one in self._functions.items() if name not in self._removed
        ]
        if not isinstance(choice, dict):
            return tools, choice
        if choice.get("type") != "allowed_tools":
            return tools, {"name": self._find(choice, "tool_choice")}
        names = {name for tool in objects(choice.get("tools"), "tool_choice.tools") for name in self._named(*tool)}
        return allowing(tools, names, string(choice, "mode", "tool_choice"))

    def item(self, call: ToolCall) -> dict[str, Any]:
        """A call to a tool that does not exist is passed on, so that the client can tell the model."""
        namespace, name, custom = self._origins.get(call.name, ("", call.name, False))
        item = {"call_id": call.id, "name": name} | ({"namespace": namespace} if namespace else {})
        if custom:
            return {"type": "custom_tool_call", **item, "input": input_of(call)}
        return {"type": "function_call", **item, "arguments": json.dumps(call.arguments, ensure_ascii=False)}

    def _declare(self, tool: dict[str, Any], where: str, namespace: str, description: str) -> None:
        name, custom = string(tool, "name", where), tool["type"] == "custom"
        function = {"name": (flat := flat_name(namespace, name)), "description": description}
        if self._origins.setdefault(flat, (namespace, name, custom)) != (namespace, name, custom):
            raise PromptError(f"{where} and another tool would both be called {flat!r:.80}")
        self._removed.discard(flat)
        self._namespaces.setdefault(namespace, set()).add(flat)
        if not custom:
            self._functions[flat] = function | {"parameters": tool.get("parameters"), "strict": tool.get("strict")}
            return
        self._functions[flat] = as_function(tool | function, where)
        if has_grammar(tool):
            self.unused.add("tools.format")

    def _named(self, reference: dict[str, Any], where: str) -> set[str]:
        """None, for a hosted tool."""
        if (kind := string(reference, "type", where)) == "namespace":
            return set(self._namespaces.get(string(reference, "name", where), ()))
        return {name_in(reference, where)} if kind in ("function", "custom") else set()

    def _find(self, tool: dict[str, Any], where: str) -> str:
        if (kind := string(tool, "type", where)) not in ("function", "custom"):
            raise OptionError(f"{where} must name a function or a custom tool, not {kind!r:.40}")
        if (name := name_in(tool, where)) not in self._functions:
            raise OptionError(f"{where} names {name!r:.60}, which is not among the tools")
        return name


def allowing(tools: list[dict[str, Any]], names: set[str], mode: str) -> tuple[list[dict[str, Any]], object]:
    """The tools and the `tool_choice` for OpenAI's `allowed_tools`."""
    if mode not in ("auto", "required"):
        raise OptionError(f"the mode of tool_choice must be 'auto' or 'required', not {mode!r:.40}")
    if unknown := names - {tool["function"]["name"] for tool in tools}:
        raise OptionError(f"tool_choice names {min(unknown)!r:.60}, which is not among the tools")
    return tools, {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": sorted(names)}}


def has_grammar(custom: dict[str, Any]) -> bool:
    return isinstance(form := custom.get("format"), dict) and form.get("type") == "grammar"


def name_in(item: dict[str, Any], where: str) -> str:
    return flat_name(optional(item.get("namespace"), str, f"{where}.namespace"), string(item, "name", where))


def flat_name(namespace: str, name: str) -> str:
    """`functions` is the namespace of tools that have none."""
    return name if namespace in ("", "functions") else f"{namespace.removesuffix('__')}__{name}"
