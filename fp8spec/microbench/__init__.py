"""Timing kernels and steps on dummy weights, for `fp8spec bench`."""
