"""Builds the CPU kernels, once for each instruction set. Without a compiler, the package installs without them."""

import platform
from glob import glob

from setuptools import Extension, setup

COMMON = ["-std=c++17", "-O3", "-g0", "-pthread", "-fvisibility=hidden", "-fopenmp-simd", "-Wno-psabi"]
# No fusing or reordering, which would make a token's result depend on its batch. The rest only helps loops vectorize.
COMMON += ["-ffp-contract=off", "-fno-trapping-math", "-fno-math-errno"]
ISAS = {"portable": []}
if platform.machine() == "x86_64":
    ISAS["avx2"] = ISAS["avx_vnni"] = ISAS["avx512_vnni"] = ["-mavx2", "-mfma"]  # VNNI is written in assembly
    ISAS["avx512"] = [f"-mavx512{part}" for part in ("f", "bw", "vl", "dq", "vbmi", "bf16", "vnni")] + ["-mfma"]

if __name__ == "__main__":
    setup(
        ext_modules=[
            Extension(
                f"fp8spec.kernels.cpu._{isa}",
                [f"kernels/cpu/{isa}.cpp"],
                depends=sorted(glob("kernels/cpu/*.h")),
                extra_compile_args=COMMON + flags,
                extra_link_args=["-pthread"],
                optional=True,
            )
            for isa, flags in ISAS.items()
        ],
        options={"build_ext": {"parallel": len(ISAS)}},
    )
