"""Results by content: the baseline's cache, and the journal from which an interrupted run resumes."""

import hashlib
import json
import os
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from fp8spec.errors import Fp8SpecError

VERSION = 1  # raise it when a job's result changes its meaning
J = TypeVar("J")


def cache_path() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "fp8spec" / "eval.sqlite"


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr((VERSION, *parts)).encode()).hexdigest()


class Store:
    """Holds JSON values and dicts of tensors. Each is committed as it arrives."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self.db = sqlite3.connect(path, timeout=60, isolation_level=None)
            self.db.execute("PRAGMA synchronous = OFF")  # safe against a killed process, and no wait for each item
            self.db.execute("CREATE TABLE IF NOT EXISTS results (key TEXT PRIMARY KEY, value BLOB)")
        except sqlite3.Error as error:
            raise Fp8SpecError(f"cannot use {path} ({error}); if it is damaged, delete it") from error

    def through(
        self, label: str, scope: Any, jobs: Sequence[J], compute: Callable[[list[J]], Iterable[tuple[J, Any]]]
    ) -> dict[J, Any]:
        """The result of each job. `compute` gets the missing ones, and is not called if there are none."""
        keys = {job: digest(scope, job) for job in jobs}
        results = {job: value for job, key in keys.items() if (value := self._get(key)) is not None}
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        with Progress(*columns, console=Console(stderr=True)) as progress:
            task = progress.add_task(f"{label:<36}", total=len(keys), completed=len(results))
            if missing := [job for job in keys if job not in results]:
                for job, value in compute(missing):
                    results[job] = value
                    self._put(keys[job], value)
                    progress.advance(task)
        return results

    def fingerprint(self, files: Iterable[Path]) -> str:
        """A hash of the files' names and content. A file is read again only once it has changed."""
        hashes = []
        for path in sorted(files):
            stat = path.stat()
            key = digest(str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            if (known := self._get(key)) is None:
                with path.open("rb") as file:
                    self._put(key, known := hashlib.file_digest(file, "sha256").hexdigest())
            hashes.append((path.name, known))
        return digest(*hashes)

    def close(self) -> None:
        self.db.close()

    def _get(self, key: str) -> Any:
        row = self.db.execute("SELECT value FROM results WHERE key = ?", (key,)).fetchone()
        return row and (safetensors.torch.load(row[0]) if isinstance(row[0], bytes) else json.loads(row[0]))

    def _put(self, key: str, value: Any) -> None:
        packed = safetensors.torch.save(value) if isinstance(value, dict) else json.dumps(value)
        self.db.execute("REPLACE INTO results VALUES (?, ?)", (key, packed))
