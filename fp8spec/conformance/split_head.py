"""What ranks divide: a head must leave each with the bits of the whole one, and a sum must not follow its route."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from fp8spec.conformance.compare import require, same
from fp8spec.conformance.model import Model
from fp8spec.conformance.scene import Design, Scene, Sequence
from fp8spec.conformance.twin import Twin, on_host
from fp8spec.kernels.protocol import Kernels
from fp8spec.kernels.tensors import State
from fp8spec.layout import DraftPass, Row


@dataclass(frozen=True)
class Rank:
    """A `HeadSplit` with no other process: the ranks take turns, and leave their parts in tensors that they share."""

    kernels: Kernels
    index: int
    first: int
    end: int
    scores: Tensor
    tokens: Tensor
    logits: Tensor

    @staticmethod
    def divide(kernels: Kernels, firsts: tuple[int, ...], samples: int, vocab: int) -> list["Rank"]:
        scores, logits = (torch.zeros(samples, width, device=kernels.device) for width in (len(firsts), vocab))
        shared = scores, scores.int(), logits
        return [Rank(kernels, index, *ends, *shared) for index, ends in enumerate(pairwise((*firsts, vocab)))]

    def winners(self, scores: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        def post() -> None:
            best = scores.argmax(1, keepdim=True)
            self.scores[:, self.index, None] = scores.gather(1, best)
            self.tokens[:, self.index, None] = tokens.gather(1, best)

        self.kernels.enqueue(post)
        return self.scores, self.tokens

    def complete(self, logits: Tensor) -> None:
        def exchange() -> None:
            self.logits[:, self.first : self.end] = logits[:, self.first : self.end]
            logits.copy_(self.logits)

        self.kernels.enqueue(exchange)


def check_split_head(kernels: Kernels, design: Design, sequences: list[Sequence], firsts: tuple[int, ...]) -> None:
    """Verify drafts on each rank. A first round lets every rank post its part; the second is recorded, and compared."""
    scene = Scene(kernels, design, sequences)
    model, draft, shape = Model(scene), Model(scene, blur=0.7), scene.plan(room=2, spare=1)
    for _ in range(2):
        draft.run(scene.draft_shape(shape), DraftPass())
    batch = kernels.arrange(scene.state, shape)
    residual = kernels.embed(model.table, batch.tokens)
    x = kernels.add_rms_norm(residual, None, model.norm_weights[2], 1e-6, model.head, batch.samples, final=True)

    whole = _copy(scene.state)
    kernels.sample(x, model.head, whole, batch)
    require(whole.rows[:, Row.EMITTED].max() > 1, "the case needs an accepted draft")
    ranks = [
        (rank, model.head_part(rank.first, rank.end))
        for rank in Rank.divide(kernels, firsts, shape.samples, design.vocab)
    ]
    for rank, part in ranks:
        kernels.sample(x, part, _copy(scene.state), batch, rank)
    for rank, part in ranks:
        state = _copy(scene.state)
        kernels.capture(partial(kernels.sample, x, part, state, batch, rank))()
        for name in ("rows", "slots", "tokens", "logits", "logprobs", "logprob_ids"):
            same(f"{name} on rank {rank.index}", on_host(getattr(state, name)), on_host(getattr(whole, name)))


def check_shares(kernels: Kernels) -> None:
    """Small sums reach the norm as a part from each rank, and large ones already added."""
    twin, random = Twin(kernels), torch.Generator().manual_seed(0)
    scene = Scene(twin, Design(hidden=2112, intermediate=0), [Sequence(3, fresh=3)])
    model, tokens = Model(scene), twin.arrange(scene.state, scene.plan()).tokens
    products = torch.randn(8, 2, len(tokens.table), scene.design.hidden, generator=random).to(kernels.device)
    shares = torch.stack([twin.add_parts(product).clone() for product in products])
    normed = []
    for summed in (shares, twin.add_parts(shares)[None].clone()):
        x = twin.add_rms_norm(twin.embed(model.table, tokens), summed, model.norm_weights[0], 1e-5, model.head, tokens)
        normed.append(on_host(x.values))
    same("the norm of a sum, by its route", *normed)


def _copy(state: State) -> State:
    return replace(state, **{name: table.clone() for name, table in vars(state).items() if table is not None})
