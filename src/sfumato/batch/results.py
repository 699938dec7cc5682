"""The file of results. Its rows are in the input's order, so it is its own record of how far a run has come."""

import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from sfumato.batch.jobs import Job
from sfumato.data.tool_use import Json
from sfumato.errors import DataError, OptionError

_SYNC_SECONDS = 5  # what a power cut can cost


class Results:
    def __init__(self, path: Path | None, resume: bool) -> None:
        """Without a path, standard output. Nothing is made or changed before the first row."""
        self.path, self.rows, self.failed, self.first_error = path, 0, 0, ""
        self._file: BinaryIO | None = None
        self._kept, self._synced = 0, time.monotonic()  # bytes
        if path and path.is_file() and path.stat().st_size:
            if not resume:
                raise OptionError(f"{path} exists already; give --resume to go on with it, or another --out")
            self._file = _locked(path)

    def skip_done(self, jobs: Iterator[Job]) -> None:
        """Takes from `jobs` those that have their row. A last line that a kill has cut short does not count."""
        if self._file is None:
            return
        self._file.seek(0)
        for line in self._file:
            if not line.endswith(b"\n") and b'{"id": '.startswith(line.rstrip(b"\0")[:7]):
                break
            job, row = next(jobs, None), None
            with suppress(ValueError, RecursionError):
                row = json.loads(line.decode("utf-8-sig"))
            if not (job and isinstance(row, dict) and row.get("custom_id", row.get("id")) == job.id):
                own = f"the result of {job.where}" if job else "a result of this input, which has fewer rows"
                raise DataError(f"cannot resume: {self.path}, line {self.rows + 1}, is not {own}")
            self._kept += len(line)
            self._count(row)

    def add(self, row: Json) -> None:
        if self.path is None:
            print(json.dumps(row, ensure_ascii=sys.stdout.isatty()).translate(_LINE_BREAKS), flush=True)
            return self._count(row)
        if self._file is None:
            self._file = _locked(self.path)
            if self.path.is_file() and self.path.stat().st_size:
                raise OptionError(f"another run has begun to write {self.path}")
        if self._kept >= 0 and self.path.is_file():
            self._file.truncate(self._kept)
        self._kept = -1
        self._file.write(json.dumps(row, ensure_ascii=False).translate(_LINE_BREAKS).encode() + b"\n")
        self._file.flush()
        self._count(row)
        if time.monotonic() - self._synced > _SYNC_SECONDS and self.path.is_file():
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _count(self, row: Json) -> None:
        self.rows += 1
        if error := row.get("error"):
            self.failed += 1
            self.first_error = self.first_error or str(error.get("message") if isinstance(error, dict) else error)


_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # some readers split lines at these


def _locked(path: Path) -> BinaryIO:
    """Two runs would write each row twice."""
    file: BinaryIO = path.open("a+b") if path.is_file() else path.open("ab")
    if sys.platform != "win32" and path.is_file():
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise OptionError(f"another run is writing {path}") from None
        except OSError:  # some network shares have no locks
            pass
    return file
