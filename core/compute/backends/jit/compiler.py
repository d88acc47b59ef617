"""Compiling kernels, caching their machine code, and running them on torch's own OpenMP threads."""

import base64
import ctypes
import hashlib
import inspect
import logging
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Any, get_args

import llvmlite
import torch
from llvmlite import binding, ir
from torch import Tensor

from mmtool.core.compute.backends.jit.language import F16, F32, I8, I32, I64, Builder, Pointer, Value
from mmtool.core.compute.backends.jit.targets import Target, openmp_parallel
from mmtool.core.storage import fs
from mmtool.core.storage.cache import read_cached, write_cached
from mmtool.core.storage.names import digest

log = logging.getLogger(__name__)

# The types of a kernel's parameters. Its keyword-only parameters are constants that it is specialised for.
Int = Annotated[Value, int]
Float = Annotated[Value, float]
Floats = Annotated[Pointer, torch.float32]
Halves = Annotated[Pointer, torch.float16]
Bytes = Annotated[Pointer, torch.uint8]
Words = Annotated[Pointer, torch.int32]
Ints = Annotated[Pointer, torch.int64]

_ELEMENTS = {torch.float32: F32, torch.float16: F16, torch.uint8: I8, torch.int32: I32, torch.int64: I64}
_compiling = threading.Lock()


class CompiledKernel:
    """A compiled kernel. Call it with a CPU tensor for each pointer. Sizes and strides are not checked."""

    def __init__(self, kernel: Callable[..., None], target: Target, constants: dict[str, Any]) -> None:
        self._types = _parameter_types(kernel)
        self._layout = struct.Struct("qq" + "".join("f4x" if kind is float else "q" for kind in self._types))
        self._name = kernel.__name__
        key = digest(self._name, repr(sorted(constants.items())), repr(target), source_digest())
        if (code := _cached_code(key)) is None:
            start = time.perf_counter()
            code = machine_code(kernel, target, constants, _machine(target))
            log.debug(
                "Compiled %s %s for %s in %.2f s.", self._name, constants, target.name, time.perf_counter() - start
            )
            write_cached("machine-code", key, [hashlib.sha256(code).hexdigest(), base64.b64encode(code).decode()])
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine(target))
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self._address = self._engine.get_function_address(self._name)

    def __call__(self, *arguments: Tensor | int | float, parallel: bool = True, shares: int = 1) -> None:
        """Run without the GIL. The work is cut into `shares` per thread, so that a delayed thread takes fewer."""
        threads, numbers = torch.get_num_threads() if parallel else 1, []
        for argument, kind in zip(arguments, self._types, strict=True):
            if isinstance(argument, Tensor):
                if (
                    argument.dtype != kind
                    or not argument.is_cpu
                    or (argument.stride(-1) != 1 and argument.size(-1) > 1)
                ):
                    raise TypeError(
                        f"{self._name} needs {kind} rows on the CPU, not {argument.dtype} {argument.stride()}"
                    )
                argument = argument.data_ptr()
            numbers.append(argument)
        block = ctypes.create_string_buffer(self._layout.pack(0, threads * shares, *numbers))
        openmp_parallel()(self._address, block, threads, 0)


def compiled(kernel: Callable[..., None], target: Target, **constants: Any) -> CompiledKernel:
    with _compiling:
        return _compiled(kernel, target, **constants)


@cache
def _compiled(kernel: Callable[..., None], target: Target, **constants: Any) -> CompiledKernel:
    return CompiledKernel(kernel, target, constants)


def machine_code(kernel: Callable[..., None], target: Target, constants: dict[str, Any], machine: Any) -> bytes:
    """An object file with the kernel as its one function."""
    k = Builder(kernel.__name__, target)
    kernel(k, *(_argument(k, place, kind) for place, kind in enumerate(_parameter_types(kernel), 2)), **constants)
    k.ir.ret_void()
    module = binding.parse_assembly(str(k.module))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The kernels are vectorised and unrolled by hand, and LLVM's own attempts would only take time.
    tuning = binding.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


def _parameter_types(kernel: Callable[..., None]) -> list[Any]:
    parameters = list(inspect.signature(kernel).parameters.values())[1:]
    return [get_args(parameter.annotation)[1] for parameter in parameters if parameter.kind != parameter.KEYWORD_ONLY]


def _argument(k: Builder, place: int, kind: Any) -> Value | Pointer:
    if kind is float:
        return (k.arguments + place).of(F32)[0]
    value = k.arguments[place]
    return value if kind is int else Pointer(k, k.ir.inttoptr(value.ir, ir.PointerType()), _ELEMENTS[kind])


def _cached_code(key: str) -> bytes | None:
    """The cached machine code, or None if it is absent or damaged."""
    match read_cached("machine-code", key):
        case [str(checksum), str(text)]:
            with suppress(ValueError):
                code = base64.b64decode(text)
                return code if hashlib.sha256(code).hexdigest() == checksum else None
    return None


@cache
def source_digest() -> str:
    """A digest of everything that the machine code depends on, besides the target and the constants."""
    texts = (fs.read_bytes(path).decode() for path in fs.matching(Path(__file__).parent, "*.py"))
    return digest(llvmlite.__version__, binding.get_process_triple(), *texts)


def _machine(target: Target) -> Any:
    """A new LLVM target machine each time, because an execution engine takes ownership of its machine."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        cpu=target.llvm_cpu, features=target.llvm_features, opt=2, jit=True
    )
