"""Repairs to Triton's interpreter, which make it a fair judge of FP8 kernels. The kernels do not change.

As shipped, it rounds to FP8 wrongly, truncates to BF16, adds BF16 numbers as integers, and follows any pointer.
These patches touch private names, so `test_shim.py` checks them on whichever Triton is installed.
"""

import functools
import inspect
import warnings

import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, ReduceOps, TensorHandle

NARROW = {
    tl.float8e4nv: ml_dtypes.float8_e4m3fn,
    tl.float8e4b8: ml_dtypes.float8_e4m3fnuz,
    tl.bfloat16: ml_dtypes.bfloat16,
}
_VALUES = {
    kind: np.arange(2**kind.primitive_bitwidth, dtype=f"u{kind.primitive_bitwidth // 8}").view(dtype).astype(np.float32)
    for kind, dtype in NARROW.items()
}


def install():
    """Call once, in a process that had TRITON_INTERPRET=1 before it imported triton."""
    np.seterr(all="ignore")  # dead lanes hold NaN on purpose
    warnings.filterwarnings("ignore", "All-NaN")
    _repair_narrow_floats()
    _check_bounds()
    _patch_language_once()
    _speed_up_xor_sums()
    _serve_the_triton_back_end()
    _stand_in_for_assembly()


def _serve_the_triton_back_end():
    """The package refuses the interpreter, which is only right once it is repaired."""
    from fp8spec.kernels import select
    from fp8spec.kernels.triton.backend import TritonKernels

    select._triton = lambda: TritonKernels("gfx942", "cpu")


def _stand_in_for_assembly():
    """It cannot run sm_90's widening of pairs, which only `tests/gpu` checks."""
    from fp8spec.kernels.triton import attention

    def widen_pairs(pairs):
        halves = pairs.to(tl.int8), (pairs >> 8).to(tl.int8)
        return [half.to(tl.float8e4nv, bitcast=True).to(tl.float16) for half in halves]

    attention._widen_pairs = widen_pairs


def _wraps(owner, *names):
    """Replace methods with the decorated function, which gets the original as its first argument."""

    def replace(function):
        for name in names:
            setattr(owner, name, _bind(function, getattr(owner, name)))

    def _bind(function, original):
        return lambda *args, **kwargs: function(original, *args, **kwargs)

    return replace


def _widen(handle):
    kind = handle.dtype.scalar
    return _VALUES[kind].take(handle.data) if kind in NARROW else handle.data


def _narrow(values, kind):
    """An FP8 overflow gives NaN, the least forgiving of the ways in which stacks differ: kernels must clamp."""
    if kind in NARROW:
        values = values.astype(np.float32).astype(NARROW[kind]).view(interpreter._get_np_dtype(kind))
    return TensorHandle(values.astype(interpreter._get_np_dtype(kind), copy=False), kind)


def _repair_narrow_floats():
    InterpreterBuilder.get_bf16 = lambda self, value: _narrow(np.array([value]), tl.bfloat16)

    @_wraps(InterpreterBuilder, "cast_impl", "create_fp_to_fp")
    def cast(original, self, source, kind, *rounding):
        if interpreter._ir.ROUNDING_MODE.RTZ in rounding or not {source.dtype.scalar, kind.scalar} & NARROW.keys():
            return original(self, source, kind, *rounding)
        return _narrow(_widen(source), kind.scalar)

    @_wraps(InterpreterBuilder, "binary_op")
    def binary(original, self, left, right, operation):
        if left.dtype.scalar in NARROW:
            values = operation(_widen(left), _widen(right))
        else:
            values = original(self, left, right, operation).data
        # As shipped, a comparison keeps its operands' type, and turns back into numbers when it is broadcast.
        return _narrow(values, tl.int1 if values.dtype == bool else left.dtype.scalar)

    @_wraps(InterpreterBuilder, "create_dot")
    def dot(original, self, left, right, sums, *precision):
        # In float32, the order in which BLAS adds would show, and that order depends on the tile's height.
        return _narrow(
            _widen(left).astype(np.float64) @ _widen(right).astype(np.float64) + sums.data, sums.dtype.scalar
        )


def _check_bounds():
    """Each access must stay inside one of the tensors that the launch was given."""
    extents = []

    def note(argument):
        if isinstance(argument, tuple | list):
            for part in argument:
                note(part)
        elif hasattr(argument, "untyped_storage"):
            storage = argument.untyped_storage()
            extents.append((storage.data_ptr(), storage.data_ptr() + storage.nbytes()))

    def check(pointers, mask):
        live = pointers.data[np.broadcast_to(mask.data.astype(bool), pointers.data.shape)]
        if live.size:
            low, high = int(live.min()), int(live.max())
            if not any(start <= low and high < end for start, end in extents):
                raise IndexError("an access is out of bounds")

    @_wraps(GridExecutor, "__call__")
    def launch(original, self, *args, **kwargs):
        extents.clear()
        note([*args, *kwargs.values()])
        return original(self, *args, **kwargs)

    @_wraps(InterpreterBuilder, "create_masked_load")
    def load(original, self, pointers, mask, *rest):
        check(pointers, mask)
        return original(self, pointers, mask, *rest)

    @_wraps(InterpreterBuilder, "create_masked_store")
    def store(original, self, pointers, values, mask, *rest):
        check(pointers, mask)
        return original(self, pointers, values, mask, *rest)


def _patch_language_once():
    """The interpreter swaps all of `tl` for its own at every call of a helper, which takes most of its time."""
    patch = interpreter._patch_lang
    # Its overflow checks only feed assertions that are switched off.
    object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)

    @functools.cache
    def patch_for(function):
        if any(inspect.ismodule(value) and value in (tl, tl.core) for value in function.__globals__.values()):
            patch(function)
            if triton.__version__.startswith("3.6"):
                _fill_gaps_of_3_6()
        return interpreter._LangPatchScope()  # an empty one, so nothing is undone

    interpreter._patch_lang = patch_for


def _speed_up_xor_sums():
    """As shipped, it takes one element at a time, and each rotation has six such sums."""

    @_wraps(ReduceOps, "apply_impl")
    def reduce(original, self, inputs):
        if self.combine_fn is not tl.standard._xor_combine:
            return original(self, inputs)
        (values,) = inputs
        sums = np.bitwise_xor.reduce(values.handle.data, self.axis, keepdims=self.keep_dims)
        return self.to_tensor(sums, values.dtype)


def _fill_gaps_of_3_6():
    tl.tensor.__index__ = lambda self: self.handle.data.item()  # numpy 2.4 refuses its int() of an array

    @_wraps(InterpreterBuilder, "create_fma")
    def fma(original, self, x, y, z):
        return _narrow(x.data.astype(np.float64) * y.data + z.data, z.dtype.scalar)  # as shipped, it rounds twice

    @_wraps(tl.dtype, "to_ir")
    def to_ir(original, self, builder):
        return self if self == tl.float8e4b8 else original(self, builder)
