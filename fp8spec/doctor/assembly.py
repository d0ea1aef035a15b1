"""What the compiler made of a kernel, read from its assembly."""

import re
import subprocess
import tempfile
from dataclasses import dataclass

import triton
from triton.compiler import CompiledKernel

_AMD_WIDTHS = {"byte": 1, "short": 2, "dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}
_NARROW_INSTRUCTIONS = {"fp8": "fp8_fp8|f8f6f4|e4m3$", "int8": "i8$|s8$"}


@dataclass(frozen=True)
class Facts:
    matrix: tuple[str, ...]  # the matrix instructions used
    operand_widths: tuple[int, ...]  # how many consecutive inputs a lane feeds them
    load_bytes: int  # a lane's widest load; in a matrix kernel, the width that brings most of the main loop's bytes
    registers: int
    spilled_bytes: int  # a lane's scratch memory
    shared_bytes: int

    @property
    def order(self) -> tuple[object, ...]:
        """All that the compiler chooses about the order of a product's sums.

        On 16-bit operands, an H100's `mma` and `wgmma` give the same bits.
        """
        return {re.sub(r"^wgmma(?=\.k16)", "mma", name) for name in self.matrix}, self.operand_widths

    def multiplies(self, operands: str) -> bool:
        """Whether all the matrix instructions take "fp8", or "int8"."""
        return all(re.search(_NARROW_INSTRUCTIONS[operands], name) for name in self.matrix)


def inspect(kernel: CompiledKernel) -> Facts:
    return _amd(kernel) if "amdgcn" in kernel.asm else _nvidia(kernel)


def _amd(kernel: CompiledKernel) -> Facts:
    text = kernel.asm["amdgcn"]
    matrix = tuple(sorted(set(re.findall(r"v_mfma_\w+", text))))
    # A product so short that its loop is unrolled has loaded its operands by its last matrix instruction.
    code = _matrix_loops(text) or text.rpartition("v_mfma")[0] or text
    loads = [
        _AMD_WIDTHS[w] for w in re.findall(r"(?:global|buffer)_load_(?:lds_)?[us]?(byte|short|dword(?:x\d)?)", code)
    ]
    return Facts(
        matrix,
        tuple(sorted({int(width) for width in re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"])})),
        _load_bytes(loads, bool(matrix)),
        _number(r"\.vgpr_count:\s+(\d+)", text),
        _number(r"\.private_segment_fixed_size:\s+(\d+)", text),
        kernel.metadata.shared,
    )


def _matrix_loops(text: str) -> str:
    """The basic blocks of the innermost loops that hold matrix instructions, going by LLVM's comments."""
    loops: dict[str, str] = {}
    for block in re.split(r"^(?=\.LBB\d+_\d+:|; %bb\.\d+:)", text, flags=re.MULTILINE):
        header = re.match(
            r"\.L(BB\d+_\d+)" if "This Inner Loop Header" in block else r"(?:.*\n)?.*Header=(BB\d+_\d+)", block
        )
        if header:
            loops[header[1]] = loops.get(header[1], "") + block
    return "".join(code for code in loops.values() if "v_mfma" in code and "This Inner Loop Header" in code)


def _nvidia(kernel: CompiledKernel) -> Facts:
    text = kernel.asm["ptx"]
    found = re.findall(r"(wgmma|mma)\.(?:mma_async\.)?sync\.aligned\.m\d+n?\d*(k\d+)\S*?\.[fs]32\.(\w+)", text)
    matrix = tuple(sorted({".".join(parts) for parts in found}))  # a wgmma's width follows the tile, so it is left out
    plain = re.findall(r"ld\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", text)
    copies = re.findall(r"cp\.async\.c[ag]\.shared\.global[^;]*\], (\w+)", text)  # a pipelined loop's operands
    loads = [int(size, 0) for size in copies] or [int(count or 1) * int(bits) // 8 for count, bits in plain]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return Facts(
        matrix,
        (),
        _load_bytes(loads, bool(matrix)),
        _number(r"REG:(\d+)", usage),
        _number(r"STACK:(\d+)", usage),
        kernel.metadata.shared,
    )


def _load_bytes(loads: list[int], matrix: bool) -> int:
    return max(set(loads), key=lambda width: width * loads.count(width)) if matrix else max(loads)


def _number(pattern: str, text: str) -> int:
    return int(re.findall(pattern, text)[0])
