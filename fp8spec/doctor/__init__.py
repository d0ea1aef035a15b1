"""Checks of a machine and of its kernels."""
