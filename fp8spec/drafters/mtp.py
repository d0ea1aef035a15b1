"""Multi-token prediction: one more decoder layer, which comes in the target's own checkpoint.

Its line at position p pairs a normed last state of p with the token at p + 1. For known tokens that state is the
target's. For a draft, it is the layer's own from the pass before.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fp8spec.drafters.protocol import NEWEST, OnToken, one_token_passes
from fp8spec.kernels.protocol import Kernels
from fp8spec.kernels.tensors import Batch, Items, State, Weight
from fp8spec.layout import DrafterTraits, DraftPass, Item, Limits, Reads, Shape
from fp8spec.models.blocks.base import Pass
from fp8spec.models.blocks.delta import DeltaNet
from fp8spec.models.heads.mtp import MtpSetup
from fp8spec.models.loading import Loader
from fp8spec.models.setup import ModelSetup
from fp8spec.models.transformer import Model

_DRAFT = DraftPass(Reads.NEWEST, shift=1)
_CONTEXT = DraftPass(Reads.VERIFIED, shift=1)


@dataclass(frozen=True)
class MtpDrafter:
    model: Model
    target_depth: int
    target_norm_weight: Tensor
    embedding_norm_weight: Tensor
    hidden_norm_weight: Tensor
    projection: Weight
    states: Tensor  # float32 [tokens, hidden], as of the target's last pass
    carried: Tensor  # float32 [slots, hidden]: the state that each sequence's next draft starts from

    def tap(self, layer: int, residual: Tensor, update: Tensor | None, batch: Batch) -> None:
        if layer == self.target_depth:
            self.model.kernels.place(
                self.states, 0, residual, update, batch.tokens, norm_weight=self.target_norm_weight, eps=self.model.eps
            )

    def passes(self, first: Shape, drafts: int) -> list[Shape]:
        return one_token_passes(first, drafts)

    def propose(self, state: State, shape: Shape, on_token: OnToken) -> None:
        model, kernels = self.model, self.model.kernels
        on_token(NEWEST)
        batch = kernels.arrange(state, shape, _DRAFT)
        residual = self._enter(self.carried, batch.tokens, read=Item.SLOT)
        update, norm = model.run_layers(residual, state, batch), model.final_norm_weight
        kernels.place(self.carried, 0, residual, update, batch.tokens, norm_weight=norm, eps=model.eps, write=Item.SLOT)
        model.sample(residual, update, state, batch)

    def write_context(self, state: State, shape: Shape) -> None:
        """This replaces the K and V that drafting made from the layer's own states. It needs nothing past them."""
        kernels, mixer = self.model.kernels, self.model.layers[0].mixer
        assert not isinstance(mixer, DeltaNet)
        batch = kernels.arrange(state, replace(shape, samples=shape.rows), _CONTEXT)
        kernels.place(self.carried, 0, self.states, None, batch.samples, read=Item.SOURCE, write=Item.SLOT)
        mixer.write_cache(Pass(kernels, state, batch), self._enter(self.states, batch.tokens), None)

    def _enter(self, states: Tensor, tokens: Items, read: Item | None = None) -> Tensor:
        """The layer's residual stream."""
        kernels, eps, hidden = self.model.kernels, self.model.eps, states.shape[1]
        pairs = kernels.scratch("pairs", len(tokens.table), 2 * hidden)
        residual = kernels.embed(self.model.embedding, tokens)
        kernels.place(pairs, 0, residual, None, tokens, norm_weight=self.embedding_norm_weight, eps=eps)
        kernels.place(pairs, hidden, states, None, tokens, norm_weight=self.hidden_norm_weight, eps=eps, read=read)
        x = kernels.add_rms_norm(pairs, None, None, eps, into=self.projection, items=tokens)
        kernels.place(residual, 0, None, kernels.linear(x, self.projection, tokens), tokens)
        return residual


@dataclass(frozen=True)
class MtpSpec:
    model: MtpSetup
    drafts: int
    max_context: int | None

    @property
    def traits(self) -> DrafterTraits:
        return DrafterTraits("mtp", "taps", "per_draft", self.drafts, 1, lookahead=1, max_context=self.max_context)

    def with_model(self, model: ModelSetup) -> "MtpSpec":
        assert isinstance(model, MtpSetup)
        return replace(self, model=model)

    def build(self, kernels: Kernels, limits: Limits, target: ModelSetup) -> MtpDrafter:
        setup, names, hidden = self.model, self.model.mtp, self.model.spec.hidden
        loader, lender = Loader(setup, kernels, limits.page_size), Loader(target, kernels, limits.page_size)
        (cache,) = loader.allocate_caches([0], limits.pages)
        embedding = lender.token_table()
        own_head = not target.spec.tied or "lm_head.weight" in lender.reader.names
        model = Model(
            kernels=kernels,
            embedding=loader.pack(embedding),
            layers=[loader.layer(0, cache)],
            final_norm_weight=loader.norm_weight(names.final_norm, hidden),
            lm_head=loader.weights.from_values(
                lender.token_table("lm_head") if own_head else embedding, setup.fp8_head
            ),
            eps=setup.spec.eps,
        )
        drafter = MtpDrafter(
            model,
            target_depth=len(target.spec.layers),
            target_norm_weight=lender.final_norm_weight(),
            embedding_norm_weight=loader.norm_weight(names.embedding_norm, hidden),
            hidden_norm_weight=loader.norm_weight(names.hidden_norm, hidden),
            projection=loader.pack(loader.values(names.projection, (hidden, 2 * hidden))),
            states=torch.empty(limits.tokens, hidden, device=kernels.device),
            carried=torch.empty(limits.sequences, hidden, device=kernels.device),
        )
        loader.reader.check_tensors_used()
        return drafter
