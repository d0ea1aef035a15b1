"""The designs that have the blocks of particular families, and a check of a delta net across steps."""

from dataclasses import replace

from fp8spec.conformance.compare import require, same
from fp8spec.conformance.model import Model
from fp8spec.conformance.scene import Design, Scene, Sequence
from fp8spec.conformance.twin import Twin, on_host
from fp8spec.kernels import formats
from fp8spec.kernels.protocol import Kernels
from fp8spec.kernels.tensors import Glu
from fp8spec.layout import MAX_DRAFTS, Row, Slot

_SMALL = Design(intermediate=64, heads=2, kv_heads=1)
SIGMOID = replace(_SMALL, experts=24, top_k=4, sigmoid=True, groups=(6, 2), recent=True)
MINIMAX = Design(intermediate=64, heads=6, head_size=128, qk_norm=True, norm_ranks=2)
GPT_OSS = replace(_SMALL, heads=8, sinks=True, window=20, bias=True, experts=4, glu=Glu.CLAMPED, gate_up_spread=4.0)
GATED = replace(_SMALL, heads=3, head_size=256, qk_norm=True, gated=True, balanced_keys=True)
GEMMA = replace(_SMALL, head_size=512, qk_norm=True, v_norm=True, glu=Glu.GELU, logit_cap=3.0, page_size=64)
LATENT = replace(_SMALL, heads=3, head_size=512, rotary_key=64, qk_norm=True, weights=formats.FP8_BLOCKS)
DELTA = replace(_SMALL, delta=True)


def check_rollback(kernels: Kernels) -> None:
    """However many drafts are accepted, a delta net ends with the bits that plain decoding leaves."""
    tokens, states = MAX_DRAFTS + 7, []
    # The bias makes 5 the next token. So a run is accepted up to its first other draft.
    plain: list[list[int]] = [[]] * (tokens + 1)
    for runs in ([[5, 5, 9, 5], [9, 5], [5] * MAX_DRAFTS, [5, 9, 9], []], plain):
        scene = Scene(Twin(kernels) if runs[0] else kernels, DELTA, [Sequence(12, seed=2, biases={5: 60.0})])
        model, state = Model(scene), scene.state
        for drafts in runs:
            shape, length = scene.plan(room=len(drafts)), int(state.slots[0, Slot.LENGTH])
            state.tokens[0, length : length + len(drafts)] = state.tokens.new_tensor(drafts)
            state.rows[0, Row.SUBMITTED] = len(drafts)
            model.run(shape)
        require(state.slots[0, Slot.LENGTH] == 12 + tokens + 1, "other drafts were accepted than the case needs")
        states.append(on_host(model.rule.states[0]))
    same("the state after drafts", *states)
