"""Running a kernel that is compiled for ARM under qemu, on a copy of its tensors' memory."""

import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import torch
from llvmlite import binding

from mmtool.core.compute.backends.jit import compiler

QEMU = shutil.which("qemu-aarch64-static") or shutil.which("qemu-aarch64")
IS_INSTALLED = bool(QEMU and shutil.which("aarch64-linux-gnu-ld"))
_BASE = 0x10000000
_START = """
.globl _start
_start:
    ldr x19, =memory
    mov x20, #0
1:  mov x0, #0              // read all of stdin
    add x1, x19, x20
    mov x2, #0x100000
    mov x8, #63
    svc #0
    add x20, x20, x0
    cbnz x0, 1b
    mov x0, x19
    bl {kernel}
2:  mov x0, #1              // and write it back
    mov x1, x19
    mov x2, x20
    mov x8, #64
    svc #0
    add x19, x19, x0
    subs x20, x20, x0
    b.gt 2b
    mov x0, #0
    mov x8, #93
    svc #0
.globl memcpy, memset       // LLVM calls these in place of simple loops
memcpy:
    cbz x2, 3f
    sub x2, x2, #1
    ldrb w3, [x1, x2]
    strb w3, [x0, x2]
    b memcpy
memset:
    cbz x2, 3f
    sub x2, x2, #1
    strb w1, [x0, x2]
    b memset
3:  ret
.bss
memory: .space 0x4000000
"""


def cross_compiled(kernel, target, constants):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    triple = "aarch64-unknown-linux-gnu" if target.is_arm else "x86_64-unknown-linux-gnu"
    machine = binding.Target.from_triple(triple).create_target_machine(
        target.llvm_cpu, target.llvm_features, reloc="static", codemodel="small"
    )
    return compiler.machine_code(kernel, target, constants, machine)


class EmulatedKernel:
    """Stands in for `CompiledKernel`. The emulated CPU has the target's instructions and no later ones."""

    def __init__(self, kernel, target, constants):
        self._folder = tempfile.TemporaryDirectory()
        folder, self._types = Path(self._folder.name), compiler._parameter_types(kernel)
        (folder / "kernel.o").write_bytes(cross_compiled(kernel, target, constants))
        (folder / "start.s").write_text(_START.format(kernel=kernel.__name__))
        subprocess.run(["aarch64-linux-gnu-as", "start.s", "-o", "start.o"], cwd=folder, check=True)
        subprocess.run(["aarch64-linux-gnu-ld", f"-Tbss={_BASE:x}", "start.o", "kernel.o"], cwd=folder, check=True)
        self._command = [QEMU, "-cpu", "max" if target.llvm_features else "neoverse-n1", folder / "a.out"]

    def __call__(self, *arguments, parallel=True, shares=1):
        memory, places, block = bytearray(1024), {}, struct.pack("qq", 0, 1)
        for argument, kind in zip(arguments, self._types, strict=True):
            if isinstance(argument, torch.Tensor):
                storage = torch.empty(0, dtype=torch.uint8).set_(argument.untyped_storage())
                if storage.data_ptr() not in places:
                    places[storage.data_ptr()] = len(memory), storage
                    memory += storage.numpy().tobytes() + bytes(-len(storage) % 64)
                argument = _BASE + places[storage.data_ptr()][0] + argument.data_ptr() - storage.data_ptr()
            block += struct.pack("f4x" if kind is float else "q", argument)
        memory[: len(block)] = block
        after = bytearray(subprocess.run(self._command, input=memory, capture_output=True, check=True).stdout)
        for start, storage in places.values():
            storage.copy_(torch.frombuffer(after, dtype=torch.uint8)[start : start + len(storage)])
