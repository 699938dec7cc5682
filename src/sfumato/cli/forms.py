"""Whether a reply has the form that its options promise, which a script can tell only from the exit status."""

from typing import Any

from sfumato.outputs import Reply


def form_is_unmet(reply: Reply, keywords: dict[str, Any]) -> bool:
    """Free text that is cut off is still text. With tools, what was cut off may have been a call."""
    promised = any(name in keywords for name in ("schema", "regex", "choices"))
    return reply.finish_reason == "length" and (
        promised or ("tools" in keywords and keywords.get("tool_choice") != "none")
    )
