"""Whether a back end runs a model, and how ranks divide it. Both are known from its config alone."""

from dataclasses import replace

from fp8spec.config import EngineConfig
from fp8spec.errors import Fp8SpecError
from fp8spec.kernels.formats import BLOCK
from fp8spec.kernels.support import CPU, REFERENCE, TRITON, Support
from fp8spec.models.blocks.attention import AttentionSpec
from fp8spec.models.blocks.latent import LatentSpec
from fp8spec.models.setup import ModelSetup
from fp8spec.models.spec import ModelSpec


def gpu_support(config: EngineConfig) -> Support:
    """For a dry run on a named GPU, which has no kernels to ask."""
    return {"auto": TRITON, "triton": TRITON, "cpu": CPU, "reference": REFERENCE}[config.backend]


def check_sizes(name: str, spec: ModelSpec, support: Support) -> None:
    matrices = [matrix for layer in spec.layers for matrix in layer.matrices.values()]
    latents = [mixer for mixer in spec.attentions if isinstance(mixer, LatentSpec)]
    support.check(
        name,
        head_sizes=[mixer.head_size for mixer in spec.attentions if isinstance(mixer, AttentionSpec)],
        latents=[(mixer.latent, mixer.rotary_key) for mixer in latents],
        experts=max(len(matrix.experts) for matrix in matrices),
        widths=[matrix.inputs for matrix in matrices] + [mixer.plain_key for mixer in latents],
    )


def check_runs(name: str, model: ModelSetup, support: Support) -> None:
    check_sizes(name, model.spec, support)
    matrices = [matrix for layer in model.spec.layers for matrix in layer.matrices.values()]
    stored = [(model.format(module), matrix.inputs) for matrix in matrices for module in matrix.experts[0]]
    support.check(name, matrices=stored)


def divided(model: ModelSetup, support: Support, expert_parallel: bool | None = None) -> ModelSetup:
    """With each block's way of dividing among the ranks settled."""
    spec, ranks = model.spec, model.ranks
    if expert_parallel and not spec.moe_blocks:
        raise Fp8SpecError("enable_expert_parallel needs a mixture of experts")

    def unit(module: str) -> int:
        return _unit(spec, support, module)[0]

    def fitted(size: int) -> ModelSpec:
        blocks = [layer.feed_forward.fitted(size, unit, expert_parallel) for layer in spec.layers]
        layers = (replace(layer, feed_forward=block) for layer, block in zip(spec.layers, blocks, strict=True))
        return replace(spec, layers=tuple(layers))

    if ranks == 1:
        return model
    if obstacle := _indivisible(fitted(ranks), ranks, support):
        heads = spec.attentions[0].heads
        others = [size for size in range(2, heads + 1) if heads % size == 0]
        sizes = ", ".join(map(str, [1, *(size for size in others if not _indivisible(fitted(size), size, support))]))
        raise Fp8SpecError(f"tensor_parallel_size {ranks} does not divide {obstacle}; sizes that work: {sizes}")
    return replace(model, spec=fitted(ranks))


def _unit(spec: ModelSpec, support: Support, module: str) -> tuple[int, str]:
    """What each rank's part of a module's inputs must be a multiple of, and why."""
    format = spec.quantization.format(module)
    if format.blocked:
        return BLOCK, "its block scales need"
    return support.width_multiple_of(format), "its rotation needs" if format.rotated else "the kernels need"


def _indivisible(spec: ModelSpec, ranks: int, support: Support) -> str | None:
    """What keeps a model from being divided among so many ranks."""
    for block in (block for layer in spec.layers for block in layer.blocks):
        if obstacle := block.indivisible(ranks):
            return obstacle
    if spec.hidden % ranks:
        return f"the hidden size of {spec.hidden}"
    for matrix in (matrix for layer in spec.layers for matrix in layer.matrices.values()):
        module = next(iter(matrix.experts[0]))
        unit, reason = _unit(spec, support, module)
        if matrix.divided == "inputs" and not matrix.padded and matrix.inputs % (ranks * unit):
            return f"the {matrix.inputs} inputs of {module} into multiples of {unit}, which {reason}"
    return None
