"""How large a step may be, and the memory that steps of that size need beside weights and KV."""

from dataclasses import dataclass

import torch

from fp8spec.config import EngineConfig
from fp8spec.kernels.tensors import State
from fp8spec.layout import Limits
from fp8spec.models.setup import ModelSetup
from fp8spec.startup.memory import GIB, STATES, Device


@dataclass(frozen=True)
class _Defaults:
    tokens: int  # in a step
    sequences: int
    samples: int  # positions that go through the LM head in a step
    page_size: int


_CPU = _Defaults(tokens=512, sequences=256, samples=256, page_size=16)
_GPU = _Defaults(tokens=8192, sequences=1024, samples=2048, page_size=64)
_SMALL_GPU = _Defaults(tokens=2048, sequences=256, samples=512, page_size=64)
_SMALL_GPU_BYTES = 40 * GIB  # an eighth of a card has less
_LARGE_GPU = _Defaults(tokens=16384, sequences=1024, samples=2048, page_size=64)
_LARGE_GPU_BYTES = 160 * GIB  # an MI300X has more, and an H200 less

_SCRATCH_BYTES_PER_FEATURE = 8  # a float32 product, and the activations before and after it
_PARTIAL_SUMS_BYTES = 2 * GIB  # on a GPU: up to 1 GiB of attention, and those of split-K, the LM head and `select`
_RCCL_BYTES = GIB
_STATES_SHARE = 0.4  # of the memory that is left for them and for KV
_CPU_STATES_BYTES = 2 * GIB
_GRAPH_BYTES = 2 * GIB  # the graphs' pool repeats the scratch of the largest captured step


def step_limits(config: EngineConfig, device: Device, models: dict[str, ModelSetup], max_drafts: int) -> Limits:
    """The numbers of pages are left at 0, for the memory plan to settle. `models` are by role."""
    defaults = _CPU
    if device.gpu:
        defaults = _SMALL_GPU if device.total < _SMALL_GPU_BYTES else _GPU
        if device.total >= _LARGE_GPU_BYTES:
            defaults = _LARGE_GPU
    tokens = config.max_num_batched_tokens or defaults.tokens
    sequences = min(config.max_num_seqs or defaults.sequences, tokens)
    samples = max(defaults.samples, 2 * sequences)  # so that every sequence can verify a draft
    return Limits(
        max_len=models["target"].max_len,
        sequences=sequences,
        tokens=tokens,
        samples=min(samples, tokens),
        max_drafts=max_drafts,
        page_size=config.block_size or defaults.page_size,
        pages=0,
        window=models["target"].window,
    )


def sequences_with_states(
    config: EngineConfig, device: Device, models: dict[str, ModelSetup], overhead: dict[str, int]
) -> int:
    """The most slots by default. Each has its recurrent states, used or not, as large as thousands of tokens of KV."""
    others = sum(overhead.values()) - overhead[STATES]
    spare = device.usable(config) - sum(model.weight_bytes for model in models.values()) - others
    room = _STATES_SHARE * spare if device.gpu else min(_STATES_SHARE * spare, _CPU_STATES_BYTES)
    return max(int(room // sum(model.slot_bytes for model in models.values())), 1)


def allocate_state(
    device: torch.device, config: EngineConfig, limits: Limits, vocab: int, standard_rule: bool
) -> State:
    return State.allocate(
        device,
        slots=limits.sequences,
        max_len=limits.max_len,
        page_size=limits.page_size,
        vocab=vocab,
        samples=limits.samples,
        drafts=limits.max_drafts,
        top_logprobs=min(config.max_logprobs, vocab),
        standard=standard_rule,
        windowed=limits.window > 0,
    )


def overhead_bytes(
    config: EngineConfig, device: Device, limits: Limits, models: dict[str, ModelSetup], standard_rule: bool
) -> dict[str, int]:
    """All but weights and KV, by the names that the memory plan shows. `models` are by role."""
    target = models["target"]
    state = allocate_state(torch.device("meta"), config, limits, target.vocab, standard_rule)
    scratch = max(model.pass_tokens(limits) * _scratch_per_token(model) for model in models.values())
    overhead = {
        "sampling state": sum(tensor.nbytes for tensor in vars(state).values() if tensor is not None),
        "scratch": scratch + (_PARTIAL_SUMS_BYTES if device.gpu else 0),
    }
    if states := sum(model.state_bytes(limits) for model in models.values()):
        overhead["hidden states"] = states
    if slots := limits.sequences * sum(model.slot_bytes for model in models.values()):
        overhead[STATES] = slots
    if config.speculative.expert_prefetch:
        overhead["expert prefetch"] = sum(
            target.vocab * moe.top_k * torch.int16.itemsize for moe in target.spec.moe_blocks
        )
    if target.ranks > 1:
        summed = 3 * limits.tokens * target.spec.hidden  # three copies of a block's output
        gathered = limits.samples * (target.vocab + target.vocab // target.ranks)  # all logits, and one's own again
        overhead["collectives"] = max(summed, gathered) * torch.float32.itemsize + (_RCCL_BYTES if device.gpu else 0)
    if device.gpu and not config.enforce_eager:
        overhead["graphs"] = _GRAPH_BYTES
    return overhead


def _scratch_per_token(model: ModelSetup) -> int:
    spec = model.rank_spec
    matrices = [matrix for layer in spec.layers for matrix in layer.matrices.values()]
    widest = max(
        *(matrix.outputs * max(matrix.top_k, 1) for matrix in matrices), *(layer.mixer.widest for layer in spec.layers)
    )
    return _SCRATCH_BYTES_PER_FEATURE * (widest + 2 * spec.hidden)
