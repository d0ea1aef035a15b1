"""The step. Prompt chunks, plain decoding and speculation are all rows of it, and no value returns to the host."""

from dataclasses import dataclass, replace
from typing import Protocol

from torch import Tensor

from fp8spec.kernels.protocol import Kernels
from fp8spec.kernels.tensors import Batch, State
from fp8spec.models.transformer import Model
from fp8spec.plan import StepShape


class Drafter(Protocol):
    def propose(self, state: State, shape: StepShape) -> None:
        """Write up to `Row.ROOM` drafts after each row's known tokens."""

    def observe(self, hidden: Tensor, batch: Batch) -> None:
        """See the target's residual stream after verification, for drafters that build on it."""
        return None


@dataclass(frozen=True)
class Step:
    """`draft`, then `verify`. They are two calls so that each can be timed, and a grammar can see the drafts."""

    target: Model
    drafter: Drafter | None
    state: State

    def draft(self, shape: StepShape) -> None:
        if self.drafter:
            self.drafter.propose(self.state, shape)

    def verify(self, shape: StepShape) -> None:
        batch = self.target.kernels.arrange(self.state, shape.target)
        hidden = self.target.run(self.state, batch)
        if self.drafter:
            self.drafter.observe(hidden, batch)


@dataclass(frozen=True)
class ModelDrafter(Drafter):
    model: Model
    max_len: int

    def propose(self, state: State, shape: StepShape) -> None:
        if (bounds := shape.draft) is None:
            return
        for _ in range(max(shape.drafts, 1)):
            self.model.run(state, self.model.kernels.arrange(state, bounds, self.max_len))
            bounds = replace(bounds, tokens=bounds.rows, longest=1)


@dataclass(frozen=True)
class NgramDrafter(Drafter):
    kernels: Kernels
    shortest: int
    longest: int

    def propose(self, state: State, shape: StepShape) -> None:
        if shape.drafts:
            self.kernels.lookup(state, shape.target.rows, self.shortest, self.longest)
