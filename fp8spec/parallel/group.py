"""What the ranks exchange inside a step.

Collectives only move bytes. A library's all-reduce picks its order by the message's size, so a token's result would
depend on its batch.
"""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions, AllToAllOptions

from fp8spec.errors import Fp8SpecError
from fp8spec.kernels.protocol import Kernels
from fp8spec.kernels.tensors import MOST_SHARES, Batch, State
from fp8spec.layout import Slot
from fp8spec.models.setup import ModelSetup

SMALL = 2**18  # values of a product; up to here, one collective is taken to beat two that send less
_PATIENCE = timedelta(minutes=30)  # inside a step, where another rank may be compiling. Idle ranks wait elsewhere.
_WATCHDOG_SECONDS = 0.5  # five of the periods in which torch's watchdog drops the collectives that have ended
_INTERFACE = "NCCL_SOCKET_IFNAME"


@contextmanager
def _nccl_on_loopback() -> Iterator[None]:
    """NCCL's start-up sockets have no authentication, and it would open them on a routable interface.

    It reads the variable once in a process. So a caller's own process group, which may span machines, keeps its choice.
    """
    before = os.environ.get(_INTERFACE)
    if before or dist.is_initialized():
        yield
        return
    os.environ[_INTERFACE] = "lo"
    try:
        yield
    finally:  # the caller's later children must not inherit it
        if before is None:
            os.environ.pop(_INTERFACE, None)
        else:
            os.environ[_INTERFACE] = before


class Group:
    """One rank's `Ranks`. It never touches torch's default process group, which is the user's."""

    def __init__(self, kernels: Kernels, target: ModelSetup, rank: int) -> None:
        self.kernels, self.rank, self.size = kernels, rank, target.ranks
        self.lost: str | None = None  # why the ranks can no longer work together
        self._columns = [target.columns(other) for other in range(self.size)]
        self.first = self._columns[rank].start
        self._kv_copies = max(self.size // max(mixer.kv_heads for mixer in target.spec.attentions), 1)
        self._buffers: dict[tuple[str, torch.dtype, int], Tensor] = {}
        self._backend: Any = None

    @_nccl_on_loopback()
    def connect(self, folder: str) -> None:
        """Meet the other ranks through a file. Returns once all have come."""
        store = dist.FileStore(f"{folder}/store")
        options: Any
        if self.kernels.device.type == "cuda":  # on ROCm, torch's NCCL is RCCL
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = _PATIENCE
            self._backend = dist.ProcessGroupNCCL(store, self.rank, self.size, options)
        else:
            options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            options._timeout, options._devices = _PATIENCE, [dist.ProcessGroupGloo.create_device("127.0.0.1")]
            self._backend = dist.ProcessGroupGloo(store, self.rank, self.size, options)
        ping = torch.zeros(self.size + 1, device=self.kernels.device)
        self._run("_allgather_base", AllgatherOptions(), ping[1:], ping[:1])  # NCCL connects on first use

    def drain(self) -> None:
        """Before HIP 7.2.1, the watchdog aborts the process if it polls an event whose stream is being captured."""
        if self.kernels.device.type == "cuda":
            torch.cuda.synchronize(self.kernels.device)
            time.sleep(_WATCHDOG_SECONDS)

    def close(self) -> None:
        """All ranks do so together, once they have dropped their graphs: RCCL waits for any graph that uses it."""
        if self.kernels.device.type == "cuda":
            torch.cuda.synchronize(self.kernels.device)
        backend, self._backend = self._backend, None
        backend.shutdown()

    def abort(self) -> None:
        """From any thread. NCCL's kernels would wait for a dead rank for ever; Gloo sees its socket close."""
        if self._backend and self.kernels.device.type == "cuda":
            self._backend.abort()

    def check(self) -> None:
        if self.lost:
            raise Fp8SpecError(self.lost)

    def sum(self, product: Tensor) -> Tensor:
        """Each rank's share is rounded to BF16, which halves the bytes on the links."""
        own = self.kernels.add_parts(product)
        if own.numel() <= SMALL and self.size <= MOST_SHARES:
            return self.gather(own)  # a part for each rank, which `norm` adds in order
        # Each rank adds up one slice, in that same order. It sends under twice the data, not `size` times.
        slices = self._buffer("slices", own.dtype, self.size, len(own), own.shape[1] // self.size)
        self.kernels.enqueue(lambda: self._run("alltoall_base", AllToAllOptions(), slices, own.view_as(slices), [], []))
        return self.gather(self.kernels.add_parts(slices)).view(1, *own.shape)

    def agree(self, state: State, batch: Batch) -> None:
        counts = state.slots[:, Slot.CLIPPED : Slot.FAULTS + 1]
        own = self._buffer("counts", torch.int32, *counts.shape)
        self._copy(own, counts)
        clipped, faults = self.gather(own)[:: self._kv_copies].unbind(2)

        def merge() -> None:
            counts[:, 1] = faults.amax(0)
            counts[:, 0] = 0 if self.rank else clipped.sum(0)  # only rank 0 is read, so it alone keeps the total

        self.kernels.enqueue(merge)

    def winners(self, scores: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        own = self._buffer("best", torch.int32, 2, len(scores))
        each = self._buffer("winners", torch.int32, 2, len(scores), self.size)

        def choose() -> None:
            best, tile = scores.max(1, keepdim=True)
            own[0], own[1] = best[:, 0].view(torch.int32), tokens.gather(1, tile)[:, 0]

        self.kernels.enqueue(choose)
        self._copy(each, self.gather(own).permute(1, 2, 0))
        return each[0].view(torch.float32), each[1]

    def complete(self, logits: Tensor) -> None:
        parts = [logits[:, columns] for columns in self._columns]
        own = self._buffer("own", logits.dtype, len(logits), max(part.shape[1] for part in parts))
        self._copy(own[:, : parts[self.rank].shape[1]], parts[self.rank])
        for part, received in zip(parts, self.gather(own), strict=True):
            self._copy(part, received[:, : part.shape[1]])

    def _copy(self, to: Tensor, values: Tensor) -> None:
        def copy() -> None:
            to.copy_(values)

        self.kernels.enqueue(copy)

    def gather(self, own: Tensor) -> Tensor:
        every = self._buffer("gathered", own.dtype, self.size, *own.shape)
        self.kernels.enqueue(lambda: self._run("_allgather_base", AllgatherOptions(), every.view(-1), own.view(-1)))
        return every

    def _run(self, collective: str, options: AllgatherOptions | AllToAllOptions, *arguments: Any) -> None:
        options.asyncOp = False  # on the kernels' stream, not the group's own, so there may be nothing to wait for
        if work := getattr(self._backend, collective)(*arguments, options):
            work.wait()

    def _buffer(self, name: str, dtype: torch.dtype, *shape: int) -> Tensor:
        if self.kernels.device.type != "cpu":  # torch's allocator reuses memory, inside graphs too
            return torch.empty(shape, dtype=dtype, device=self.kernels.device)
        size = math.prod(shape)  # a recording would keep fresh tensors alive, one for each layer
        if (key := (name, dtype, size.bit_length())) not in self._buffers:
            self._buffers[key] = torch.empty(2 ** size.bit_length(), dtype=dtype)
        return self._buffers[key][:size].view(shape)
