"""How each client is pointed at the server, and the calls that a model would make to do its task.

The set-ups are those of docs/clients.md, plus the switches that turn off prompts, telemetry and update checks.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

MODEL = "google/diffusiongemma-26B-A4B-it"  # the name that Hermes's own table takes for a model of 8,192 tokens
CONTEXT = 262_144  # a token of the scripted model is a byte, so prompts are four times their usual length
KEY = "not-a-real-key"  # Hermes would not send "dummy"
TASK = "Correct the spelling in note.txt."

Call = tuple[str, dict[str, object]]


@dataclass(frozen=True)
class Agent:
    command: list[str]
    read: Call | None  # None if the client puts the file into the prompt itself
    edit: Callable[[str, str], Call | str]  # from the old line and the new one
    environment: dict[str, str] = field(default_factory=dict)
    files: dict[str, object] = field(default_factory=dict)  # under the home folder; what is not text is saved as JSON


def hermes(url: str, note: Path) -> Agent:
    config = {
        "model": {"provider": "custom", "base_url": f"{url}/v1", "default": MODEL, "api_key": KEY},
        "model_catalog": {"enabled": False},
        "security": {"tirith_enabled": False},  # it would be downloaded
    }
    return Agent(
        ["hermes", "--oneshot", TASK],
        ("read_file", {"path": str(note)}),
        lambda old, new: ("patch", {"mode": "replace", "path": str(note), "old_string": old, "new_string": new}),
        {"HERMES_DISABLE_LAZY_INSTALLS": "1"},
        {".hermes/config.yaml": config},
    )


def aider(url: str, note: Path) -> Agent:
    quiet = ["--no-analytics", "--no-check-update", "--no-show-release-notes", "--no-show-model-warnings", "--no-git"]
    limits = {"max_input_tokens": CONTEXT, "litellm_provider": "openai", "mode": "chat"}
    return Agent(
        ["aider", "--model", f"openai/{MODEL}", "--edit-format", "diff", *quiet, "--message", TASK, note.name],
        None,
        lambda old, new: f"{note.name}\n```\n<<<<<<< SEARCH\n{old}\n=======\n{new}\n>>>>>>> REPLACE\n```\n",
        {"OPENAI_API_BASE": f"{url}/v1", "OPENAI_API_KEY": KEY, "LITELLM_LOCAL_MODEL_COST_MAP": "True"},
        {".aider.model.metadata.json": {f"openai/{MODEL}": limits}},
    )


def opencode(url: str, note: Path) -> Agent:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": KEY},
        "models": {"diffusiongemma": {"limit": {"context": CONTEXT, "output": 8192}}},
    }
    config = {"model": "sfumato/diffusiongemma", "provider": {"sfumato": provider}, "share": "disabled"}
    off = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
    return Agent(
        ["opencode", "run", TASK],
        ("read", {"filePath": str(note)}),
        lambda old, new: ("edit", {"filePath": str(note), "oldString": old, "newString": new}),
        {f"OPENCODE_DISABLE_{name}": "1" for name in off} | {"OPENCODE_PURE": "1", "npm_config_offline": "true"},
        {".config/opencode/opencode.json": config},
    )


def codex(url: str, note: Path) -> Agent:
    config = f"""
        model = "diffusiongemma"
        model_provider = "sfumato"
        model_context_window = {CONTEXT}
        model_reasoning_effort = "high"
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
        features.plugins = false

        [model_providers.sfumato]
        name = "sfumato"
        base_url = "{url}/v1"
        env_key = "SFUMATO_API_KEY"
    """
    return Agent(
        ["codex", "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", TASK],
        ("exec_command", {"cmd": f"cat {note.name}"}),
        lambda old, new: ("exec_command", {"cmd": f"echo '{new}' > {note.name}"}),
        {"SFUMATO_API_KEY": KEY},
        {".codex/config.toml": config},
    )


def claude(url: str, note: Path) -> Agent:
    environment = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": KEY, "ANTHROPIC_MODEL": "diffusiongemma"}
    return Agent(
        ["claude", "--print", TASK, "--permission-mode", "acceptEdits"],
        ("Read", {"file_path": str(note)}),
        lambda old, new: ("Edit", {"file_path": str(note), "old_string": old, "new_string": new}),
        environment | {"CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT), "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"},
    )


def cn(url: str, note: Path) -> Agent:
    """Continue's command line."""
    model = {"name": "sfumato", "provider": "openai", "model": "diffusiongemma", "apiBase": f"{url}/v1", "apiKey": KEY}
    model |= {"capabilities": ["tool_use"], "defaultCompletionOptions": {"contextLength": CONTEXT, "maxTokens": 8192}}
    return Agent(
        ["cn", "--print", TASK, "--allow", "Edit"],
        ("Read", {"filepath": str(note)}),
        lambda old, new: ("Edit", {"file_path": str(note), "old_string": old, "new_string": new}),
        {"CONTINUE_CLI_ENABLE_TELEMETRY": "0", "CONTINUE_METRICS_ENABLED": "0"},
        {".continue/config.yaml": {"name": "local", "version": "1.0.0", "schema": "v1", "models": [model]}},
    )


AGENTS = {agent.__name__: agent for agent in (hermes, aider, opencode, codex, claude, cn)}


def as_text(content: object) -> str:
    return content if isinstance(content, str) else json.dumps(content)  # JSON is YAML too
