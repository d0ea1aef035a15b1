"""Cases of the parity table that draft: with a model's passes, with a head's parts, and with lookups."""

from dataclasses import replace

import torch

from fp8spec.conformance.compare import require
from fp8spec.conformance.model import Model
from fp8spec.conformance.scene import Design, Scene, Sequence
from fp8spec.conformance.twin import Twin
from fp8spec.kernels.protocol import Kernels
from fp8spec.layout import BINS, EXCERPT, MAX_DRAFTS, DraftPass, Item, Policy, Reads, Row

_ONE_TOKEN = DraftPass()


def check_speculation(
    design: Design,
    sequences: list[Sequence],
    kernels: Kernels,
    *,
    standard: bool = False,
    drafts: int = 3,
    steps: int = 2,
    layout: DraftPass = _ONE_TOKEN,
    choosy: bool = False,
    reduced: bool = False,
) -> None:
    scene = Scene(Twin(kernels), design, sequences, standard)
    target, draft = Model(scene), Model(scene, blur=0.7)
    if choosy:
        _set_thresholds(scene)
    if reduced:
        draft.reduce_vocabulary()
    block = layout.block if layout.mask_token >= 0 else 0
    accepted = rejected = dropped = 0
    for _ in range(steps):
        shape = scene.plan([12] * len(sequences), room=drafts, spare=1)
        for _ in range(1 if block else drafts):
            draft.run(scene.draft_shape(shape, block), layout)
        target.run(shape)
        require(not any(scene.column(Row.FAULT)), "a row failed")
        for tried, drafted, emitted in zip(*map(scene.column, (Row.PROPOSED, Row.SUBMITTED, Row.EMITTED)), strict=True):
            accepted, rejected = accepted + (emitted > 1), rejected + (0 < emitted <= drafted)
            dropped += tried - drafted
    require(accepted and rejected and bool(dropped) == choosy, "the case needs drafts of every fate")


def check_lookup(design: Design, sequences: list[Sequence], kernels: Kernels) -> None:
    """Every other row has an excerpt, which holds a longer match than its text, as long a one, or its very end."""
    for shortest, longest, room, choosy in ((1, 4, 4, False), (2, 2, MAX_DRAFTS, False), (2, 24, 6, True)):
        scene = Scene(Twin(kernels), design, sequences)
        state = scene.state
        shape = scene.plan(room=room, spare=2)
        if choosy:
            state.policy[Policy.COPY_ALONE] = torch.arange(BINS) // 2
            state.policy[Policy.COPY_INSTEAD] = (torch.arange(BINS) - 3).clamp(min=0)
            state.rows[::3, Row.DRAFTS_LEFT] = 0
        for row in range(0, len(sequences), 2):
            text = state.tokens[scene.slots[row], : sequences[row].length].tolist()
            excerpt = [*text[-20:], *range(100, 100 + EXCERPT)][: EXCERPT if row % 4 else len(text[-20:]) + 2]
            state.excerpts[row, : len(excerpt)] = torch.tensor(excerpt)
            state.rows[row, Row.EXCERPT] = len(excerpt)
        scene.kernels.look_up(state, shape.rows, shortest, longest)
        require(max(scene.column(Row.SUBMITTED)) > 0, "the case needs a match")
    Model(scene).run(shape)


def check_mix(design: Design, kernels: Kernels) -> None:
    """Under the standard rule, where a copied draft has no probabilities to be tested against."""
    echo = Sequence(12, ending=(4, 5, 6, 7, 4, 5, 6), temperature=1.0, biases={7: 9.0})
    sequences = [replace(echo if seed % 3 else Sequence(9, temperature=0.8), seed=seed) for seed in range(9)]
    scene = Scene(Twin(kernels), design, sequences, standard=True)
    assert scene.state.proposals is not None
    scene.state.proposals.fill_(1e-9)  # a stale line, which would accept anything
    draft, shape = Model(scene, blur=0.7), scene.plan(room=2, spare=1)
    scene.kernels.look_up(scene.state, shape.rows, 2, 5)
    for _ in range(2):
        draft.run(scene.draft_shape(shape), _ONE_TOKEN)
    Model(scene).run(shape)
    copied, proposed = scene.column(Row.COPIED), scene.column(Row.PROPOSED)
    require(any(copied) and any(proposed), "the case needs rows of both kinds")
    require(all(bool(a) != bool(b) for a, b in zip(copied, proposed, strict=True)), "a row has not just one drafter")


def check_markov(design: Design, sequences: list[Sequence], kernels: Kernels) -> None:
    """A block's logits are added to those of one pick after another."""
    scene = Scene(Twin(kernels), design, sequences)
    twin, state, draft = scene.kernels, scene.state, Model(scene, blur=0.7)
    draft.reduce_vocabulary()
    wide = draft.projection(draft.head.outputs + 1, 1024)  # so long that its product has several parts
    shape = scene.plan(room=3, spare=1)
    block = twin.arrange(state, scene.draft_shape(shape, 4), DraftPass(Reads.NEWEST, block=4, mask_token=9))
    random = torch.Generator().manual_seed(0)
    states = torch.randn(block.shape.tokens, wide.inputs, generator=random).to(twin.device)
    x = twin.add_rms_norm(states, None, None, 0.0, wide, block.samples, final=True)
    bias = torch.randn(design.vocab, generator=random).to(twin.device)
    draft.extras = replace(draft.extras, block_logits=twin.linear(x, wide, block.samples), confidence_bias=bias)
    for _ in range(3):
        draft.run(scene.draft_shape(shape, 1), DraftPass(Reads.NEWEST))
    require(max(scene.column(Row.SUBMITTED)) == 3, "the case needs a whole run")


def check_context(design: Design, sequences: list[Sequence], kernels: Kernels) -> None:
    """What a head does after the target's pass, and then to start its next draft."""
    scene = Scene(Twin(kernels), design, sequences)
    twin, state, model, hidden = scene.kernels, scene.state, Model(scene), design.hidden
    shape = scene.plan([4] * len(sequences), room=2, spare=2)
    for _ in range(2):
        model.run(scene.draft_shape(shape), _ONE_TOKEN)
    Model(scene, blur=1.0).run(shape)

    def lines(count: int, width: int) -> torch.Tensor:
        return torch.randn(count, width, generator=torch.Generator().manual_seed(width)).to(twin.device)

    batch = twin.arrange(state, replace(shape, samples=shape.rows), DraftPass(Reads.VERIFIED, shift=1))
    tokens, norm_weight = batch.tokens, model.norm_weights[0]
    x = twin.add_rms_norm(lines(shape.tokens, model.down.inputs), None, None, 0.0, model.down, tokens)
    product, embedded = twin.linear(x, model.down, tokens), twin.embed(model.table, tokens)
    joined, carried = lines(shape.tokens, 3 * hidden), lines(len(state.slots), hidden)
    twin.place(joined, 0, None, product, tokens)
    twin.place(joined, 2 * hidden, embedded, product, tokens, norm_weight=norm_weight, eps=0.1, update_scale=0.7)
    twin.place(embedded, 0, embedded, None, tokens, norm_weight=norm_weight, eps=0.1)
    twin.place(carried, 0, embedded, product, batch.samples, read=Item.SOURCE, write=Item.SLOT)
    kv = model.projection(2 * design.kv_heads * design.head_size, 3 * hidden)
    product = twin.linear(twin.add_rms_norm(joined, None, None, 0.0, kv, tokens), kv, tokens)
    twin.rope(product, replace(model.attention, heads=0), state, batch)

    shape = scene.plan([1, 1, 1, 1, 1, 0, 0], room=2)
    batch = twin.arrange(state, scene.draft_shape(shape, 1), DraftPass(Reads.NEWEST, shift=1))
    twin.place(joined, hidden, carried, None, batch.tokens, read=Item.SLOT)
    require(int(batch.tokens.count) > 0, "the case needs a row that may draft")


def _set_thresholds(scene: Scene) -> None:
    scene.state.policy[Policy.ACCEPTANCE] = torch.linspace(0.31, 0.97, BINS)
    scene.state.policy[Policy.KEEP] = 0.41 * 0.7 ** torch.arange(BINS)
    scene.state.policy[Policy.GO] = 0.49 * 0.7 ** torch.arange(BINS)
