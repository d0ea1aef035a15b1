"""Turning a 16-bit checkpoint into an FP8 one with AMD Quark, a layer at a time."""
