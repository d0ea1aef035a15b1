"""The parts of `TritonKernels`: what each call launches, on which grid."""
