"""Drafting with a smaller model of the same vocabulary.

An ordinary one makes one draft a pass. A PARD model was trained to take mask tokens in the place of its drafts, and so
makes them all in one.
"""

from dataclasses import dataclass, replace

from fp8spec.drafters.protocol import NEWEST, OnToken, block_pass, one_token_passes
from fp8spec.kernels.protocol import Kernels
from fp8spec.kernels.tensors import State
from fp8spec.layout import DrafterTraits, DraftPass, Limits, Shape
from fp8spec.models.loading import load
from fp8spec.models.setup import ModelSetup
from fp8spec.models.transformer import Model

_STEADY_FEED = 2  # when it is not behind, it has yet to read its last draft and the target's token


@dataclass(frozen=True)
class ModelDrafter:
    model: Model
    layout: DraftPass
    limits: Limits
    tap = None

    def passes(self, first: Shape, drafts: int) -> list[Shape]:
        """The first pass also catches up on the tokens that the model has not read."""
        block = self.layout.block
        return one_token_passes(first, drafts) if block == 1 else block_pass(first, block - 1, block, self.limits)

    def propose(self, state: State, shape: Shape, on_token: OnToken) -> None:
        if shape.longest <= _STEADY_FEED * self.layout.block:  # a longer pass catches up, and may not draft at all
            on_token(NEWEST)
        self.model.run(state, self.model.kernels.arrange(state, shape, self.layout))
        for index in range(1, self.layout.block):
            on_token(index)

    def write_context(self, state: State, shape: Shape) -> None:
        pass


@dataclass(frozen=True)
class ModelDrafterSpec:
    model: ModelSetup
    drafts: int
    fp8_attention: bool

    @property
    def traits(self) -> DrafterTraits:
        drafts, context = self.drafts, self.model.max_len
        if self.model.mask_token < 0:
            return DrafterTraits("draft_model", "text", "per_draft", drafts, _STEADY_FEED, max_context=context)
        # It has read none of the drafts that were accepted.
        return DrafterTraits("pard", "text", "once", drafts, drafts + 1, masks=drafts - 1, max_context=context)

    def with_model(self, model: ModelSetup) -> "ModelDrafterSpec":
        return replace(self, model=model)

    def build(self, kernels: Kernels, limits: Limits, target: ModelSetup) -> ModelDrafter:
        setup = self.model
        model = load(setup, kernels, limits.pages, limits.page_size, self.fp8_attention, slots=limits.sequences)
        layout = DraftPass(limit=setup.max_len, block=self.traits.masks + 1, mask_token=setup.mask_token)
        return ModelDrafter(model, layout, limits)
