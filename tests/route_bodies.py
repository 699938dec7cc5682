"""A small valid body for each route that takes one."""

TEXT = "Some words that are long enough to fill two pages of the cache, where each byte is a token. " * 2
USER = [{"role": "user", "content": TEXT}]
EDIT = [{"role": "user", "content": f"{TEXT}\n<|code_to_edit|>\nab\n<|/code_to_edit|>"}]
WRITING = {
    "/v1/chat/completions": {"messages": USER},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": TEXT},
    "/v1/messages": {"messages": USER},
    "/infill": {"input_prefix": f"{TEXT}\n\n\na", "input_suffix": ""},
    "/v1/fim/completions": {"prompt": f"{TEXT}\n\n\na"},
    "/v1/edit/completions": {"messages": EDIT},
}
DECISION = {"state": TEXT, "questions": {"q": {"type": "choice", "criteria": ["a", "b"]}}}
RUNNING = WRITING | {
    "/api/chat": {"messages": USER},
    "/api/generate": {"prompt": TEXT},
    "/v1/systemone": DECISION,
    "/v1/decisions": DECISION,
    "/playground/run": {"task": "write", "text": TEXT},
}
BODIES = RUNNING | {"/v1/messages/count_tokens": {"messages": USER}, "/tokenize": {"content": TEXT}, "/api/show": {}}
