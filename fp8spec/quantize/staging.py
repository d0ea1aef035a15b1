"""The hidden folder in which a checkpoint grows, until one rename makes it the output."""

import fcntl
import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from fp8spec.errors import Fp8SpecError

log = logging.getLogger(__name__)


def check_output(output: Path) -> None:
    if output.exists() and not output.is_dir():
        raise Fp8SpecError(f"the output {output} is a file; name a new or empty folder")
    if output.is_dir() and any(output.iterdir()):
        raise Fp8SpecError(f"the output folder {output} is not empty; name a new or empty folder")
    if output.is_mount() or output == Path.cwd():
        kind = "a mount point" if output.is_mount() else "the working folder"
        raise Fp8SpecError(f"the output {output} is {kind}, which a rename cannot replace; name a new folder inside it")


class Stage:
    """Where one model's files go, and how far it has come. Each file is whole or absent, even after a power cut."""

    def __init__(self, work: Path, part: str) -> None:
        self.folder = work / "checkpoint" / part
        self._scratch = work / "scratch"
        self._progress = work / f"{part or 'target'}.progress"
        self.folder.mkdir(parents=True, exist_ok=True)

    def write(self, name: str, content: bytes) -> None:
        (self._scratch / "file").write_bytes(content)
        self._move(self.folder / name)

    def write_tensors(self, name: str, tensors: dict[str, Tensor]) -> None:
        self._save(self.folder / name, tensors, {"format": "pt"})

    def index(self) -> dict[str, Any]:
        """The content of model.safetensors.index.json for the shards written."""
        shards: dict[str, str] = {}
        size = 0
        for path in sorted(self.folder.glob("*.safetensors")):
            tensors = load_file(path)  # mapped, not read
            shards |= dict.fromkeys(tensors, path.name)
            size += sum(tensor.nbytes for tensor in tensors.values())
        return {"metadata": {"total_size": size}, "weight_map": shards}

    def save_progress(self, layers: int, states: list[Tensor], unreached: list[str]) -> None:
        """Record that `layers` layers are written, with what the next one is to read."""
        notes = {"layers": str(layers), "unreached": json.dumps(unreached)}
        self._save(self._progress, {str(i): state for i, state in enumerate(states)}, notes)

    def load_progress(self) -> tuple[int, list[Tensor], list[str]] | None:
        if not self._progress.exists():
            return None
        with safe_open(self._progress, "pt") as saved:
            states = [saved.get_tensor(str(i)).clone() for i in range(len(saved.keys()))]
            return int(saved.metadata()["layers"]), states, json.loads(saved.metadata()["unreached"])

    def _save(self, path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
        try:
            save_file(tensors, self._scratch / "file", metadata)
        except SafetensorError as error:
            raise Fp8SpecError(f"cannot write {path}: {error}") from error
        self._move(path)

    def _move(self, path: Path) -> None:
        file = self._scratch / "file"
        file.chmod(self._scratch.stat().st_mode & 0o666)  # safetensors makes its files private, whatever the umask
        _sync(file)
        path.parent.mkdir(exist_ok=True)
        file.replace(path)
        _sync(path.parent)


@contextmanager
def staging(output: Path, job: str, size: int) -> Iterator[Path]:
    """Yield the work folder for `output`, and publish its checkpoint if the block ends well.

    `job` identifies the inputs: work left by the same job is kept, any other is dropped. `size` is the disk it needs.
    """
    work = output.with_name(f".{output.name}.fp8spec-partial")
    try:
        work.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Fp8SpecError(f"cannot write beside the output {output}: {error.strerror}") from error
    with _lock(work, output):
        try:
            _prepare(work, job, size)
            yield work
            check_output(output)
            (work / "checkpoint").rename(output)
        except BaseException:
            if any(work.glob("*.progress")):
                log.warning("finished layers are kept in %s; the same command goes on from there", work)
            else:
                shutil.rmtree(work)
            raise
        shutil.rmtree(work)


def _prepare(work: Path, job: str, size: int) -> None:
    label = work / "job"
    resumes = label.exists() and label.read_text() == job and (work / "checkpoint").exists()
    if not resumes:
        label.unlink(missing_ok=True)  # first, so that a kill halfway through clearing cannot pass for progress
    for entry in work.iterdir():
        if not resumes or entry.name == "scratch":
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    needed = size - sum(path.stat().st_size for path in work.rglob("*") if path.is_file())
    if needed > (free := shutil.disk_usage(work).free):
        raise Fp8SpecError(
            f"too little disk space in {work.parent}: {needed / 1e6:,.0f} MB needed, {free / 1e6:,.0f} MB free"
        )
    (work / "scratch").mkdir()
    if not resumes:
        label.write_text(job)


@contextmanager
def _lock(work: Path, output: Path) -> Iterator[None]:
    """The kernel drops this lock when its process dies, so it is never stale."""
    handle = os.open(work, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Fp8SpecError(f"another fp8spec quantize is writing {output}") from None
        except OSError as error:  # some network file systems have no locks
            log.warning("cannot lock %s (%s); start no second run with this output", work, error.strerror)
        yield
    finally:
        os.close(handle)


def _sync(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
