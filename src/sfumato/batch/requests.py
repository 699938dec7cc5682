"""Runs a file in OpenAI's batch format through the server's own routes, with no socket between."""

import asyncio
import json
from collections import deque
from collections.abc import Generator, Iterable
from itertools import islice

from starlette.types import Message

from sfumato.batch.jobs import Job
from sfumato.config import MAX_BATCH
from sfumato.data.tool_use import Json
from sfumato.llm import LLM
from sfumato.server.app import create_app
from sfumato.server.settings import Settings

URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
_AHEAD = 8 * MAX_BATCH  # requests that may run or wait while the oldest is not done


class RequestWorker:
    def __init__(self, llm: LLM, settings: Settings, seed: int) -> None:
        self._app, self._seed = create_app(llm, settings), seed
        self._runner = asyncio.Runner()  # one loop for good, since the app's locks belong to the first that uses them

    def rows(self, jobs: Iterable[Job]) -> Generator[Json, None, None]:
        loop, waiting, running = self._runner.get_loop(), iter(jobs), deque[asyncio.Task[Json]]()
        try:
            while True:
                running.extend(loop.create_task(self._row(job)) for job in islice(waiting, _AHEAD - len(running)))
                if not running:
                    return
                yield loop.run_until_complete(running[0])
                running.popleft()
        finally:
            if unfinished := [task for task in running if task.cancel()]:
                loop.run_until_complete(asyncio.wait(unfinished))

    async def _row(self, job: Job) -> Json:
        seed = job.seed(self._seed)
        head = {"id": f"batch_req_{seed:012x}", "custom_id": job.id}
        if job.error or job.url not in URLS:
            message = job.error or f"{job.where}: url must be one of {', '.join(URLS)}"
            return head | {"response": None, "error": {"code": "invalid_request", "message": message}}
        given = {name: value for name, value in job.options.items() if value is not None}
        status, body = await self._post(job.url, {"seed": seed} | given | {"stream": False})
        response = {"status_code": status, "request_id": f"req_{seed:012x}", "body": body}
        error = body.get("error") and {"code": body["error"]["code"], "message": body["error"]["message"]}
        return head | {"response": response, "error": error}

    async def _post(self, path: str, body: Json) -> tuple[int, Json]:
        sent, given = list[Message](), asyncio.Queue[Message]()
        given.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})

        async def send(message: Message) -> None:
            sent.append(message)

        headers = [(b"host", b"localhost")]
        scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": headers}
        await self._app(scope, given.get, send)
        return sent[0]["status"], json.loads(b"".join(one["body"] for one in sent[1:]))
