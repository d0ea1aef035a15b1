"""What the engine asks of a model that drafts. It knows no method by name."""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from fp8spec.kernels.protocol import Kernels
from fp8spec.kernels.tensors import State
from fp8spec.layout import MAX_DRAFTS, DrafterTraits, Limits, Shape
from fp8spec.models.setup import ModelSetup
from fp8spec.models.transformer import Model, Tap

# Takes the index of a token in each row's run, where 0 is the row's last known token and 1 is its first draft.
OnToken = Callable[[int], None]
NEWEST = MAX_DRAFTS  # an index beyond the end of a run means the run's newest token
USUAL_DRAFTS = 8  # the most in a step, for a drafter that was trained for no length


class Drafter(Protocol):
    @property
    def model(self) -> Model: ...

    @property
    def tap(self) -> Tap | None:
        """What a head takes from the target's pass."""

    def passes(self, first: Shape, drafts: int) -> list[Shape]:
        """The bounds of each call of `propose`, from those of the known tokens to read. Equal bounds share a graph."""

    def propose(self, state: State, shape: Shape, on_token: OnToken) -> None:
        """One pass: append drafts to each row that has `Row.DRAFTS_LEFT`.

        It is captured in a graph, so it must read no value back to the host. It calls `on_token` for each token of
        the run as early as it can, so that the token's experts can be prefetched. The run's last token needs no call.
        """

    def write_context(self, state: State, shape: Shape) -> None:
        """A head writes its KV for the target's finished pass, which had these bounds and left `state.rows`."""


class DrafterSpec(Protocol):
    """A drafter before anything is allocated. It is plain data, since it is sent to every rank."""

    @property
    def traits(self) -> DrafterTraits: ...

    @property
    def model(self) -> ModelSetup:
        """It gives the memory plan its bytes of weights, KV and scratch."""

    def with_model(self, model: ModelSetup) -> "DrafterSpec":
        """Start-up fetches the weights last, once nothing can be refused, and then hands over the finished `model`."""

    def build(self, kernels: Kernels, limits: Limits, target: ModelSetup) -> Drafter: ...


def one_token_passes(first: Shape, drafts: int) -> list[Shape]:
    """A pass for each draft. Each after the first reads one draft of each row."""
    return [first] + [replace(first, tokens=first.rows, longest=1)] * (drafts - 1)


def block_pass(first: Shape, masks: int, drafts: int, limits: Limits) -> list[Shape]:
    """One pass for all drafts, with mask tokens after each row's known ones."""
    tokens = min(first.tokens + first.rows * masks, limits.draft_tokens)
    samples = min(first.rows * drafts, limits.samples)
    return [replace(first, tokens=tokens, samples=samples, longest=first.longest + masks)]
