# What `fp8spec quantize` does when a recipe says nothing else.
version: 1
scheme: ptpc
exclude: []
# Calibration sees short texts, and RoPE can raise a key by up to sqrt(2) at positions that they never reach.
# A power of two changes the rounding of no normal FP8 value, so the margin costs next to nothing.
kv_headroom: 2.0
calibration:
  source: null  # the text that ships with fp8spec
  column: null
  subset: null
  split: train
  samples: 32
  length: 512
