"""Judges attention's forward kernels for tensor cores by their machine code.

Usage: attention_code.py OBJECT, with cuobjdump and nvdisasm on PATH.
"""

from __future__ import annotations

import re
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

MOST_LDMATRIX_PER_MMA = 0.35
LEAST_BLOCKS = 2

# Of one multiprocessor. The driver keeps 1 kB of the shared memory for each block.
SHARED_BYTES = {"sm_80": 164 * 1024, "sm_90": 228 * 1024}
RESERVED_BYTES = 1024
REGISTERS = 65536

# attention_kernel<TensorCores<dtype, head size, pass, rows>, threads, shared bytes>
NAME = re.compile(
    r"attention_kernel\w+TensorCoresI\d+__(\w+?)Li(\d+)EL\w+?PassE0ELi\d+E+Li(\d+)ELi(\d+)E"
)
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(.*?);")
BRANCH = re.compile(r"\bBRA\b.*0x([0-9a-f]+)")


class Kernel(NamedTuple):
    architecture: str
    dtype: str
    head_size: int
    threads: int
    shared_bytes: int
    registers: int
    ldmatrix: int
    mma: int

    def blocks(self) -> int:
        """How many fit a multiprocessor. A thread gets its registers in eights."""
        by_registers = REGISTERS // (self.threads * (self.registers + -self.registers % 8))
        by_memory = SHARED_BYTES[self.architecture] // (self.shared_bytes + RESERVED_BYTES)
        return min(by_registers, by_memory)

    def faults(self) -> Iterator[str]:
        if self.ldmatrix > MOST_LDMATRIX_PER_MMA * self.mma:
            yield f"more than {MOST_LDMATRIX_PER_MMA} ldmatrix per mma"
        if self.blocks() < LEAST_BLOCKS:
            yield f"fewer than {LEAST_BLOCKS} blocks fit a multiprocessor"

    def __str__(self) -> str:
        return (
            f"{self.architecture} {self.dtype:11} head size {self.head_size:3}: "
            f"{self.ldmatrix} ldmatrix / {self.mma:3} mma = {self.ldmatrix / self.mma:.2f}, "
            f"{self.registers} registers, {self.shared_bytes} shared bytes, {self.blocks()} blocks"
        )


def main_loop(code: str) -> str:
    """The shortest stretch that holds every mma and ends in a branch to its own start."""
    listing = {int(address, 16): text for address, text in INSTRUCTION.findall(code)}
    products = [address for address, text in listing.items() if "HMMA" in text]
    branches = [(int(to[1], 16), at) for at, text in listing.items() if (to := BRANCH.search(text))]
    loops = [range(to, at) for to, at in branches if to <= products[0] and products[-1] < at]
    return "\n".join(listing[address] for address in min(loops, key=len) if address in listing)


def kernels_in(path: str, architecture: str) -> Iterator[Kernel]:
    command = ["cuobjdump", "-arch", architecture, "-res-usage", "-sass", path]
    dump = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    registers = dict(re.findall(r"Function (\w+):\s+REG:(\d+)", dump))
    for code in dump.split("Function : ")[1:]:
        name = code.split(maxsplit=1)[0]
        if match := NAME.search(name):
            dtype, head_size, threads, shared_bytes = match.groups()
            loop = main_loop(code)
            yield Kernel(
                architecture,
                dtype,
                int(head_size),
                int(threads),
                int(shared_bytes),
                int(registers[name]),
                ldmatrix=loop.count("LDSM"),
                mma=loop.count("HMMA"),
            )


def main(path: str) -> None:
    kernels = sorted(kernel for name in SHARED_BYTES for kernel in kernels_in(path, name))
    print(*kernels, sep="\n")
    faults = [f"{kernel}: {fault}" for kernel in kernels for fault in kernel.faults()]
    if not {64, 128} <= {kernel.head_size for kernel in kernels if kernel.architecture == "sm_80"}:
        faults.append(f"{path} has no kernels for head sizes 64 and 128 on sm_80")
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main(*sys.argv[1:])
