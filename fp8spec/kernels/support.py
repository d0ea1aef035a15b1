"""The weight formats and sizes that each back end runs. It imports no back end, so a dry run can ask about any."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from fp8spec.errors import Fp8SpecError
from fp8spec.kernels import formats
from fp8spec.kernels.formats import MAX_INT8_INPUTS, ROTATION, WeightFormat

MAX_EXPERTS = 512
LATENT = 512, 64  # the one size of latent attention that the fast back ends run: the latent, and the rotary key


@dataclass(frozen=True)
class Support:
    backend: str
    formats: tuple[WeightFormat, ...]
    head_sizes: tuple[int, ...] | None  # None for any even size
    max_experts: int
    width_multiple: int  # of the inputs of every matrix, on each rank

    def width_multiple_of(self, format: WeightFormat) -> int:
        """What the inputs of a matrix in this format must be a multiple of, on each rank."""
        return math.lcm(self.width_multiple, ROTATION) if format.rotated else self.width_multiple

    def check(
        self,
        source: str,
        *,
        matrices: Iterable[tuple[WeightFormat, int]] = (),
        head_sizes: Iterable[int] = (),
        latents: Iterable[tuple[int, int]] = (),
        experts: int = 0,
        widths: Iterable[int] = (),
    ) -> None:
        """Refuse, by name, what the model called `source` needs and this back end does not run.

        `matrices` are the format and the inputs of each. `widths` are inputs whose format is not known yet.
        """

        def refusal(what: str, limit: str) -> Fp8SpecError:
            return Fp8SpecError(f"{source}: {what} is not supported by the {self.backend} back end, only {limit}")

        for format, inputs in matrices:
            if format not in self.formats:
                raise refusal(f"weight format {format.name!r}", ", ".join(repr(own.name) for own in self.formats))
            matrix = f"a width of {inputs} in weight format {format.name!r}"
            if inputs % self.width_multiple_of(format):
                raise refusal(matrix, f"multiples of {self.width_multiple_of(format)}")
            if format.int8 and inputs > MAX_INT8_INPUTS:
                raise refusal(matrix, f"widths up to {MAX_INT8_INPUTS}")
        for size in head_sizes:
            if self.head_sizes is not None and size not in self.head_sizes:
                raise refusal(f"head size {size}", ", ".join(map(str, self.head_sizes)))
            if size % 2:  # RoPE turns pairs of features
                raise refusal(f"head size {size}", "even sizes")
        for latent in latents:
            if self.head_sizes is not None and latent != LATENT:
                raise refusal("a latent of {} with a rotary key of {}".format(*latent), "{} with {}".format(*LATENT))
        if experts > self.max_experts:
            raise refusal(f"an MoE layer of {experts} experts", f"up to {self.max_experts} experts")
        for width in widths:
            if width % self.width_multiple:
                raise refusal(f"a width of {width}", f"multiples of {self.width_multiple}")


_ALL_FORMATS = (
    formats.BF16,
    formats.FP8,
    formats.FP8_WEIGHT_ONLY,
    formats.FP8_BLOCKS,
    formats.FP8_BLOCKS_PER_TOKEN,
    formats.FP8_BLOCKS_WEIGHT_ONLY,
    formats.INT8,
    formats.INT8_ROTATED,
)
_HEAD_SIZES = 64, 128, 256, 512
REFERENCE = Support("reference", _ALL_FORMATS, head_sizes=None, max_experts=MAX_EXPERTS, width_multiple=1)
# The C++ has arrays of fixed sizes. `CpuKernels` refuses a library whose arrays are too small for this statement.
CPU = Support("cpu", _ALL_FORMATS, _HEAD_SIZES, max_experts=MAX_EXPERTS, width_multiple=32)
TRITON = Support("triton", _ALL_FORMATS, _HEAD_SIZES, max_experts=MAX_EXPERTS, width_multiple=32)
