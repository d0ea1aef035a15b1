NOT_BUILT = "the CPU kernels are not built"


def available_isas() -> list[str]:
    return []
