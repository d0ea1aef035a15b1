"""The names of `fp8spec.plan`, in a form that kernels can read."""

from dataclasses import make_dataclass
from enum import IntEnum
from typing import Any

import triton.language as tl

from fp8spec import plan


def _constants(names: type[IntEnum]) -> Any:
    """Only constexpr globals enter Triton's cache key, so a plain enum would leave stale kernels after a change."""
    values = {member.name: int(member) for member in names}
    constants = tl.constexpr(make_dataclass(names.__name__, list(values), frozen=True)(**values))
    vars(constants).update(values)  # the compiler looks inside a constexpr; the interpreter does not
    return constants


Ban = _constants(plan.Ban)
Fault = _constants(plan.Fault)
Item = _constants(plan.Item)
Knob = _constants(plan.Knob)
Noise = _constants(plan.Noise)
Policy = _constants(plan.Policy)
Row = _constants(plan.Row)
Slot = _constants(plan.Slot)
Span = _constants(plan.Span)

BINS = tl.constexpr(plan.BINS)
MAX_BANS = tl.constexpr(plan.MAX_BANS)
MAX_BIASES = tl.constexpr(plan.MAX_BIASES)
MAX_RUN = tl.constexpr(plan.MAX_DRAFTS + 1)
