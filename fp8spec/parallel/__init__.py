"""Tensor parallelism: the collectives, the rank that leads, and the ranks that follow it."""
