"""EAGLE-3 and 3.1: a small decoder whose line at position p pairs a hidden state of p with the token at p + 1.

For known tokens, that state comes from the target's taps. For a draft, it is the head's own output of the pass before.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from fp8spec.drafters.protocol import NEWEST, OnToken, one_token_passes
from fp8spec.kernels.protocol import Kernels
from fp8spec.kernels.tensors import Activations, Items, State, Weight
from fp8spec.layout import DrafterTraits, DraftPass, Item, Limits, Reads, Shape
from fp8spec.models.blocks.attention import SelfAttention
from fp8spec.models.blocks.base import Pass
from fp8spec.models.heads.loading import HeadLoader, HeadSetup
from fp8spec.models.heads.spec import Eagle
from fp8spec.models.heads.taps import Taps
from fp8spec.models.setup import ModelSetup
from fp8spec.models.transformer import Model, Tap

_DRAFT = DraftPass(Reads.NEWEST, shift=1)
_CONTEXT = DraftPass(Reads.VERIFIED, shift=1)


@dataclass(frozen=True)
class PairedAttention(SelfAttention):
    """The first layer's. It reads the token's embedding and the hidden state side by side, each under its own norm."""

    embedding: Weight
    hidden_norm_weight: Tensor
    norm_before_residual: bool
    pairs: Tensor  # float32 [tokens, 2 * hidden]

    def normed(self, kernels: Kernels, residual: Tensor, update: Tensor | None, tokens: Items) -> Activations:
        embedded, eps = kernels.embed(self.embedding, tokens), self.eps
        kernels.place(self.pairs, 0, embedded, None, tokens, norm_weight=self.norm_weight, eps=eps)
        kernels.place(
            self.pairs, residual.shape[1], residual, None, tokens, norm_weight=self.hidden_norm_weight, eps=eps
        )
        if self.norm_before_residual:
            kernels.place(residual, 0, residual, None, tokens, norm_weight=self.hidden_norm_weight, eps=eps)
        return kernels.add_rms_norm(self.pairs, None, None, eps, into=self.qkv, items=tokens)


@dataclass(frozen=True)
class EagleDrafter:
    model: Model
    taps: Taps
    norm_output: bool
    carried: Tensor  # float32 [slots, hidden]: the state that each sequence's next draft starts from
    residual: Tensor  # float32 [rows, hidden]

    @property
    def tap(self) -> Tap:
        return self.taps.take

    def passes(self, first: Shape, drafts: int) -> list[Shape]:
        return one_token_passes(first, drafts)

    def propose(self, state: State, shape: Shape, on_token: OnToken) -> None:
        model, kernels = self.model, self.model.kernels
        on_token(NEWEST)
        batch = kernels.arrange(state, shape, _DRAFT)
        kernels.place(self.residual, 0, self.carried, None, batch.tokens, read=Item.SLOT)
        update = model.run_layers(self.residual, state, batch)
        norm = model.final_norm_weight if self.norm_output else None
        kernels.place(
            self.carried, 0, self.residual, update, batch.tokens, norm_weight=norm, eps=model.eps, write=Item.SLOT
        )
        model.sample(self.residual, update, state, batch)

    def write_context(self, state: State, shape: Shape) -> None:
        """This replaces the K and V that drafting made from the head's own states. The last layer stops at those."""
        kernels = self.model.kernels
        batch = kernels.arrange(state, replace(shape, samples=shape.rows), _CONTEXT)
        residual = self.taps.project(batch.tokens)
        kernels.place(self.carried, 0, residual, None, batch.samples, read=Item.SOURCE, write=Item.SLOT)
        *earlier, last = self.model.layers
        update = replace(self.model, layers=earlier).run_layers(residual, state, batch)
        assert isinstance(last.mixer, SelfAttention)
        last.mixer.write_cache(Pass(kernels, state, batch), residual, update)


@dataclass(frozen=True)
class EagleSpec:
    model: HeadSetup
    kind: Eagle
    drafts: int
    max_context: int | None

    @property
    def traits(self) -> DrafterTraits:
        return DrafterTraits("eagle3", "taps", "per_draft", self.drafts, 1, lookahead=1, max_context=self.max_context)

    def with_model(self, model: ModelSetup) -> "EagleSpec":
        assert isinstance(model, HeadSetup)
        return replace(self, model=model)

    def build(self, kernels: Kernels, limits: Limits, target: ModelSetup) -> EagleDrafter:
        kind, hidden = self.kind, self.model.spec.hidden
        loader = HeadLoader(self.model, target, kernels, limits)
        taps = loader.taps("fc_norm.{}" if kind.fc_norm else None, "input_norm" if kind.norm_before_fc else None)
        model = loader.model()
        first, *others = model.layers
        paired = PairedAttention(
            **vars(first.mixer),
            embedding=model.embedding,
            hidden_norm_weight=loader.vector("model.layers.0.hidden_norm.weight", hidden),
            norm_before_residual=kind.norm_before_residual,
            pairs=loader.buffer(limits.tokens, 2 * hidden),
        )
        loader.reader.check_all_used()
        model = replace(model, layers=[replace(first, mixer=paired), *others])
        carried, residual = (loader.buffer(limits.sequences, hidden) for _ in range(2))
        return EagleDrafter(model, taps, kind.norm_output, carried, residual)
