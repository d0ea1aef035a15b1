"""DFlash and DSpark: one pass over the newest token and some mask tokens drafts a whole block.

The block attends to itself, and to K and V that every layer makes straight from the target's taps. DSpark then picks
the drafts one by one, each with a bias from the token before it, and predicts which will be accepted.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fp8spec.drafters.protocol import NEWEST, OnToken, block_pass
from fp8spec.kernels.protocol import Kernels
from fp8spec.kernels.tensors import State, Weight
from fp8spec.layout import DrafterTraits, DraftPass, Limits, Reads, Shape
from fp8spec.models.blocks.attention import AttentionSpec, SelfAttention
from fp8spec.models.blocks.base import MatrixSpec, Pass
from fp8spec.models.heads.loading import HeadLoader, HeadSetup
from fp8spec.models.heads.spec import Block
from fp8spec.models.heads.taps import Taps
from fp8spec.models.setup import ModelSetup
from fp8spec.models.transformer import Model, Tap
from fp8spec.utils.arithmetic import ceil_div

_CONTEXT = DraftPass(Reads.VERIFIED)
_NEXT = DraftPass(Reads.NEWEST)


@dataclass(frozen=True)
class Markov:
    """DSpark's bias of the logits by the token before: `w2` times that token's row of `w1`."""

    w1: Weight
    w2: Weight
    confidence_bias: Tensor | None


@dataclass(frozen=True)
class DFlashDrafter:
    model: Model  # with `markov`, its LM head has one more output, for the confidence
    taps: Taps
    context_layers: list[SelfAttention]  # each layer's, with no Q and with the context's norm
    markov: Markov | None
    layout: DraftPass
    limits: Limits

    @property
    def tap(self) -> Tap:
        return self.taps.take

    def passes(self, first: Shape, drafts: int) -> list[Shape]:
        block = self.layout.block
        return block_pass(first, block - 1 + self.layout.fill_in, block, self.limits)

    def propose(self, state: State, shape: Shape, on_token: OnToken) -> None:
        model, kernels = self.model, self.model.kernels
        on_token(NEWEST)
        batch = kernels.arrange(state, shape, self.layout)
        if self.markov is None:
            model.run(state, batch)
        else:
            residual = model.embed(batch)
            x = model.final_norm(residual, model.run_layers(residual, state, batch), batch)
            self._pick_in_turn(self.markov, kernels.linear(x, model.lm_head, batch.samples), state, shape)
        for index in range(1, self.layout.block):
            on_token(index)

    def write_context(self, state: State, shape: Shape) -> None:
        kernels = self.model.kernels
        batch = kernels.arrange(state, replace(shape, samples=shape.rows), _CONTEXT)
        context = self.taps.project(batch.tokens)
        for layer in self.context_layers:
            layer.write_cache(Pass(kernels, state, batch), context, None)

    def _pick_in_turn(self, markov: Markov, logits: Tensor, state: State, shape: Shape) -> None:
        """The large LM head has run once for the block. Each pick reads only the thin `w2`."""
        kernels = self.model.kernels
        head = replace(self.model.head, block_logits=logits, confidence_bias=markov.confidence_bias)
        one_each = replace(shape, tokens=shape.rows, samples=shape.rows, longest=1)
        for _ in range(self.layout.block):
            batch = kernels.arrange(state, one_each, _NEXT)
            previous = kernels.embed(markov.w1, batch.tokens)
            x = kernels.add_rms_norm(previous, None, None, 0.0, into=markov.w2, items=batch.tokens)
            kernels.sample(x, markov.w2, state, batch, head=head)


@dataclass(frozen=True)
class DFlashSpec:
    model: HeadSetup
    kind: Block
    drafts: int
    max_context: int | None

    @property
    def traits(self) -> DrafterTraits:
        method, masks = self.model.head.method, self.drafts - 1 + self.kind.fill_in
        return DrafterTraits(method, "taps", "once", self.drafts, 1, masks=masks, max_context=self.max_context)

    def with_model(self, model: ModelSetup) -> "DFlashSpec":
        assert isinstance(model, HeadSetup)
        return replace(self, model=model)

    def build(self, kernels: Kernels, limits: Limits, target: ModelSetup) -> DFlashDrafter:
        kind, spec = self.kind, self.model.spec
        loader = HeadLoader(self.model, target, kernels, limits)
        taps = loader.taps()
        markov, confidence = self._markov(loader, kernels) if kind.markov_rank or kind.confidence else (None, None)
        model = loader.model(last_output=confidence)
        norm_weight = loader.vector("hidden_norm.weight", spec.hidden)
        context_layers = [
            _for_context(loader, own.mixer, layer.mixer, norm_weight)
            for own, layer in zip(spec.layers, model.layers, strict=True)
            if isinstance(own.mixer, AttentionSpec) and isinstance(layer.mixer, SelfAttention)
        ]
        loader.reader.check_all_used()
        layout = DraftPass(Reads.NEWEST, block=self.drafts, mask_token=kind.mask_token, fill_in=int(kind.fill_in))
        return DFlashDrafter(model, taps, context_layers, markov, layout, limits)

    def _markov(self, loader: HeadLoader, kernels: Kernels) -> tuple[Markov, Tensor]:
        """Also returns the confidence's weights on the hidden state. Those on `w1` become a number for each token."""
        setup, rank, reader = self.model, self.kind.markov_rank, loader.reader
        hidden = setup.spec.hidden
        w1, w2 = torch.empty(setup.vocab, 0), torch.empty(loader.outputs, 0)
        if rank:
            w1 = reader.dequantized("markov_head.markov_w1", (setup.spec.vocab, rank))[: setup.vocab]
            w2 = loader.by_output("markov_head.markov_w2", rank)
        weights, bias = torch.zeros(hidden), None
        if self.kind.confidence:
            read = rank if self.kind.confidence_with_markov else 0
            weights = reader.dequantized("confidence_head.proj", (1, hidden + read))[0].float()
            bias = (w1[:, :read].float() @ weights[hidden:]).to(kernels.device)
            bias += loader.vector("confidence_head.proj.bias", 1)
        multiple = kernels.support.width_multiple
        padding = 0, max(ceil_div(rank, multiple), 1) * multiple - rank
        w1, w2 = (torch.nn.functional.pad(matrix, padding) for matrix in (w1, w2))
        markov = Markov(loader.weights.from_values(w1), loader.weights.from_values(w2, fp8=setup.fp8_head), bias)
        return markov, weights[:hidden] / setup.spec.multipliers.logits


def _for_context(loader: HeadLoader, spec: AttentionSpec, layer: SelfAttention, norm_weight: Tensor) -> SelfAttention:
    modules = {module: spec.matrices["qkv"].modules[module] for module in spec.kv_modules}
    matrix = MatrixSpec((modules,), "nothing", spec.qkv_bias)
    kv = loader.weights.matrix(matrix, matrix)
    return replace(layer, norm_weight=norm_weight, qkv=kv, attention=replace(layer.attention, heads=0))
