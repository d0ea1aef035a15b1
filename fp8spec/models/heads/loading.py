"""From a head's checkpoint to its parts on the device. What it lacks, it borrows from the target's checkpoint."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from fp8spec.kernels.protocol import Kernels
from fp8spec.kernels.tensors import HeadExtras
from fp8spec.layout import Limits
from fp8spec.models.heads.spec import Block, HeadSpec
from fp8spec.models.heads.taps import Taps
from fp8spec.models.loading import Loader
from fp8spec.models.setup import ModelSetup
from fp8spec.models.transformer import Model

_FOR_TRAINING = ("t2d", "verifier_norm.weight", "verifier_lm_head.weight")
_FLOAT_BYTES = torch.float32.itemsize


@dataclass(frozen=True, kw_only=True)
class HeadSetup(ModelSetup):
    """Its `spec` is the head's body. It holds its own embedding and LM head even if they are the target's.

    A rank has only a shard of the target's LM head, and a drafter's may be FP8.
    """

    head: HeadSpec

    @staticmethod
    def beside(target: ModelSetup, head: HeadSpec, folder: Path | None, round_weights: bool) -> "HeadSetup":
        exact = target.dtype == torch.float32
        return HeadSetup(
            head.body,
            folder,
            vocab=target.vocab,
            max_len=target.max_len,  # its config states the length that it was trained on, and it drafts beyond that
            round_weights=round_weights,
            fp8_head=target.fp8_head or not exact,
            kv_dtype="float32" if exact else "bfloat16",  # it is small, and no checkpoint has scales for it
            dtype=target.dtype,
            mask_token=head.kind.mask_token if isinstance(head.kind, Block) else -1,
            head=head,
        )

    @property
    def weight_bytes(self) -> int:
        head, kind = self.head, self.head.kind
        total = super().weight_bytes + len(head.taps) * head.tap_width * self.spec.hidden * self.dtype.itemsize
        if isinstance(kind, Block):
            total += kind.markov_rank * (self.vocab * self.dtype.itemsize + self.lm_head_outputs)
            for mixer in self.spec.attentions:  # K and V once more, without Q
                total += self.format(mixer.kv_modules[0]).nbytes(mixer.cached_values, self.spec.hidden, self.dtype)
        return total

    @property
    def lm_head_outputs(self) -> int:
        return min(self.head.outputs, self.vocab)

    def state_bytes(self, limits: Limits) -> int:
        head, kind, hidden = self.head, self.head.kind, self.spec.hidden
        taps = len(head.taps) * head.tap_width
        values = limits.tokens * (2 * taps + hidden)  # the taps are copied once as they are rounded
        if not isinstance(kind, Block):
            values += 2 * limits.draft_tokens * hidden
        elif kind.markov_rank or kind.confidence:
            values += limits.samples * self.lm_head_outputs
        return values * _FLOAT_BYTES


class HeadLoader(Loader):
    def __init__(self, setup: HeadSetup, target: ModelSetup, kernels: Kernels, limits: Limits) -> None:
        super().__init__(setup, kernels, limits.page_size)
        self._head, self._limits = setup.head, limits
        self._lender = Loader(replace(target, mask_token=setup.mask_token), kernels, limits.page_size)
        self._target = target
        self.reader.unused.difference_update(_FOR_TRAINING)
        ids = self._token_ids()
        self._kept = ids.argsort()[: int((ids < setup.vocab).sum())]  # by rising id, without padding
        self.outputs = len(self._kept)
        whole = ids[self._kept].equal(torch.arange(setup.vocab))
        self._draft_head = HeadExtras(None if whole else ids[self._kept].to(kernels.device, torch.int32))

    def model(self, last_output: Tensor | None = None) -> Model:
        """The head's body. `last_output` is one more row for its LM head."""
        setup, spec = self._setup, self._head.body
        caches = self.allocate_caches(range(len(spec.layers)), self._limits.pages)
        lm_head = self._lm_head()
        if last_output is not None:
            lm_head = torch.cat([lm_head, last_output[None].to(lm_head)])
        own_embedding = self._has("model.embed_tokens")
        return Model(
            kernels=self._kernels,
            embedding=self.weights.from_values((self if own_embedding else self._lender).token_table()),
            layers=[self.layer(index, cache) for index, cache in enumerate(caches)],
            final_norm_weight=self.final_norm_weight(),
            lm_head=self.weights.from_values(lm_head, fp8=setup.fp8_head),
            eps=spec.eps,
            embedding_scale=spec.multipliers.embedding,
            head=self._draft_head,
        )

    def taps(self, each_norm: str | None = None, joint_norm: str | None = None) -> Taps:
        """The norms are named by their modules. `each_norm` has a place for the tap's index."""
        head = self._head
        width = len(head.taps) * head.tap_width
        if self.reader.checkpoint and (found := self.reader.checkpoint.read("fc.weight").shape[-1]) != width:
            raise self.reader.error(
                f"fc.weight reads {found} features, but the taps {list(head.taps)} give {width}. "
                "Set aux_hidden_state_layer_ids, in the head's config.json or in the speculative config"
            )
        names = [each_norm and each_norm.format(index) for index in range(len(head.taps))]
        return Taps(
            self._kernels,
            layers=head.taps,
            update_scale=self._target.spec.multipliers.residual,
            norm_weights=[self.vector(f"{name}.weight", head.tap_width) if name else None for name in names],
            joint_norm_weight=self.vector(f"{joint_norm}.weight", width) if joint_norm else None,
            eps=head.body.eps,
            # Never rounded: taps differ in size by far more than one scale for a token can cover.
            fc=self.pack(self.values("fc", (head.body.hidden, width))),
            states=self.buffer(self._limits.tokens, width),
            projected=self.buffer(self._limits.tokens, head.body.hidden),
        )

    def by_output(self, module: str, inputs: int) -> Tensor:
        """A matrix with a row for each token that the head can draft, in the order of its LM head."""
        return self.reader.dequantized(module, (self._head.outputs, inputs), self._setup.dtype)[self._kept]

    def buffer(self, lines: int, width: int) -> Tensor:
        return torch.empty(lines, width, dtype=torch.float32, device=self._kernels.device)

    def _lm_head(self) -> Tensor:
        if self._has("lm_head") or self._head.outputs < self._head.body.vocab:
            return self.by_output("lm_head", self._head.body.hidden)
        own = "lm_head.weight" in self._lender.reader.names
        return self._lender.token_table("lm_head" if own else "model.embed_tokens")[self._kept]

    def _has(self, module: str) -> bool:
        """A head that is not as wide as its target can borrow nothing."""
        must = self.reader.checkpoint is None or self._head.body.hidden != self._head.tap_width
        return must or f"{module}.weight" in self.reader.names

    def _token_ids(self) -> Tensor:
        """`d2t` holds what to add to each output's index. Some full vocabularies come with one of zeros."""
        head, checkpoint = self._head, self.reader.checkpoint
        ids = torch.arange(head.outputs)
        if checkpoint is None or (head.outputs == head.body.vocab and "d2t" not in self.reader.names):
            return ids
        offsets = checkpoint.read("d2t")
        self.reader.unused.discard("d2t")
        if offsets.shape == ids.shape and not offsets.is_floating_point():
            ids = ids + offsets
            if len(ids.unique()) == len(ids) and 0 <= ids.min() < self._setup.vocab and ids.max() < head.body.vocab:
                return ids
        raise self.reader.error(f"d2t must hold {head.outputs} whole offsets, which lead to different tokens")
