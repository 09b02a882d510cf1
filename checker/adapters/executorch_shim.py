"""Builds and drives templates/peers/executorch.cpp. Neither ExecuTorch nor PyTorch is imported."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import importlib.util
import math
import os
import shlex
import shutil
import weakref
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from opforge.core.arrays import NUMPY_DTYPES, Array
from opforge.core.dtypes import DTYPES
from opforge.core.errors import OpError, Unsupported
from opforge.core.paths import TEMPLATES
from opforge.core.system import cache
from opforge.core.system.settings import cache_subfolder
from opforge.runner.backends.cpu.toolchain import Compiler

from .guarded_block import GuardedBlock

_SOURCE = TEMPLATES / "peers" / "executorch.cpp"
_ABORTED = -1
_MARGIN = 4096
_FILLER = 0xA5
_LISTS = ("bools", "floats", "ints", "tensors", "optional_tensors")
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "start": (None, c_int),
    "log": (c_char_p,),
    "has_kernel": (c_bool, c_char_p),
    "new": (c_void_p,),
    "free": (None, c_void_p),
    "push_none": (None, c_void_p),
    "push_bool": (None, c_void_p, c_bool),
    "push_int": (None, c_void_p, c_int64),
    "push_float": (None, c_void_p, c_double),
    "push_string": (None, c_void_p, c_char_p),
    "push_tensor": (c_void_p, c_void_p, c_int, c_int, c_void_p, c_void_p, c_bool),
    "size": (c_int64, c_void_p, c_int),
    **{f"list_{kind}": (None, c_void_p, c_int) for kind in _LISTS},
    "bind_kernel": (c_int, c_void_p, c_char_p),
    "bind_program": (c_int, c_void_p, c_void_p, c_size_t),
    "run": (c_int, c_void_p),
}


def cache_entry(name: str, suffix: str, key: Sequence[bytes]) -> Path:
    digest = hashlib.sha256(b"\0".join(key)).hexdigest()
    return cache_subfolder("executorch") / f"{name}-{digest[:24]}{suffix}"


def runtime_library() -> Path:
    spec = importlib.util.find_spec("executorch")
    for folder in (spec and spec.submodule_search_locations) or []:
        for path in Path(folder).glob("extension/pybindings/_portable_lib*.so"):
            return path
    raise Unsupported("executorch is not installed; pip install 'opforge[executorch]' adds it")


def runtime_identity() -> bytes:
    path = runtime_library()
    return os.fsencode(f"{path} {path.stat().st_size} {path.stat().st_mtime_ns}")


def _compiler() -> Compiler:
    chosen = os.environ.get("CXX", "").strip()
    for name, *flags in [shlex.split(chosen)] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if program := shutil.which(name):
            return Compiler((program, *flags))
    cause = f"CXX={chosen!r} was not found" if chosen else "none was found"
    raise Unsupported(f"calling ExecuTorch needs a C++ compiler, and {cause}; set CXX to one")


def _build(target: Path) -> None:
    runtime, compiler = runtime_library(), _compiler()
    include = runtime.parents[2] / "include"
    answer = compiler.run(
        *("-std=c++17", "-fPIC", "-shared", "-DC10_USING_CUSTOM_GENERATED_MACROS", "-w"),
        *(f"-I{include}", f"-I{include}/executorch/runtime/core/portable_type/c10"),
        *(str(_SOURCE), str(runtime), f"-Wl,-rpath,{runtime.parent}", "-o", str(target)),
    )
    if answer.returncode:
        errors = [line for line in answer.stderr.splitlines() if "error" in line]
        said = "\n".join(errors[:5]) or answer.stderr.strip()
        raise Unsupported(f"cannot build against this ExecuTorch (1.4 is known to work):\n{said}")


@functools.cache
def load_shim(threads: int) -> ctypes.CDLL:
    path = cache.file(
        cache_entry("shim", ".so", [runtime_identity(), _SOURCE.read_bytes()]), _build
    )
    try:
        shim = ctypes.CDLL(str(path))
    except OSError as error:
        raise Unsupported(f"cannot load executorch: {error}") from error
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(shim, f"et_{name}")
        function.restype, function.argtypes = result, arguments
    shim.et_start(threads)
    return shim


class Buffer(GuardedBlock):
    def __init__(self, shape: Sequence[int], dtype: np.dtype[Any]) -> None:
        size = math.prod(shape) * dtype.itemsize
        super().__init__("a tensor for ExecuTorch", size, _MARGIN, _FILLER)
        self.array: Array = self.bytes.view(dtype).reshape(shape)

    @classmethod
    def holding(cls, values: Array) -> Buffer:
        buffer = cls(values.shape, values.dtype)
        buffer.array[...] = values
        return buffer


class Stack:
    """The values of one call. It can be run again and again."""

    def __init__(self, shim: ctypes.CDLL) -> None:
        self._shim = shim
        self._call = shim.et_new()
        weakref.finalize(self, shim.et_free, self._call).atexit = False
        self._tensors: dict[Buffer, int] = {}
        self.start = functools.partial(shim.et_run, self._call)  # `run`, without its checks

    def push(self, value: Any) -> None:
        if value is None:
            self._shim.et_push_none(self._call)
        elif isinstance(value, Buffer):
            self.push_tensor(value)
        elif isinstance(value, str):
            self._shim.et_push_string(self._call, value.encode())
        elif isinstance(value, np.dtype):
            self.push(_dtype_code(value))
        elif isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise Unsupported("ExecuTorch's integers have 64 bits")
        else:
            getattr(self._shim, f"et_push_{type(value).__name__}")(self._call, value)

    def push_list(self, kind: str, values: Sequence[Any]) -> None:
        for value in values:
            self.push(value)
        getattr(self._shim, f"et_list_{kind}")(self._call, len(values))

    def push_tensor(self, buffer: Buffer, is_fixed: bool = True) -> None:
        array = buffer.array
        if math.prod(max(size, 1) for size in array.shape) >= 2**31:
            raise Unsupported("ExecuTorch's sizes and strides have 32 bits")
        shape = (ctypes.c_int32 * array.ndim)(*array.shape)
        self._tensors[buffer] = self._shim.et_push_tensor(
            self._call, _dtype_code(array.dtype), array.ndim, shape, buffer.address, is_fixed
        )

    def bind_kernel(self, name: str) -> None:
        self._raise_for(self._shim.et_bind_kernel(self._call, name.encode()))

    def bind_program(self, program: bytes) -> None:
        self._program = Buffer.holding(np.frombuffer(program, NUMPY_DTYPES["uint8"]))
        self._raise_for(self._shim.et_bind_program(self._call, self._program.address, len(program)))

    def run(self) -> None:
        status = self.start()
        if any(buffer.damage() for buffer in self._tensors):
            raise RuntimeError("ExecuTorch wrote outside a tensor")
        self._raise_for(status)

    def run_for(self, results: list[Array]) -> list[Array]:
        """For timing: it spends nothing on checks unless the call fails."""
        if self.start():
            self.run()  # to say why
        return results

    def contents(self, buffer: Buffer) -> Array:
        """In the shape that the kernel left it with."""
        tensor = self._tensors[buffer]
        shape = [self._shim.et_size(tensor, dim) for dim in range(buffer.array.ndim)]
        return buffer.array.reshape(-1)[: math.prod(shape)].reshape(shape)

    def _raise_for(self, status: int) -> None:
        if status:
            first = self._shim.et_log().decode(errors="replace").partition("\n")[0]
            reason = " ".join(first.split()) or f"error {status:#x}, with no reason"
            raise OpError(f"it aborts: {reason}" if status == _ABORTED else reason)


def _dtype_code(dtype: np.dtype[Any]) -> int:
    if dtype.name not in DTYPES:
        raise Unsupported(f"ExecuTorch is not given {dtype.name}")
    return DTYPES[dtype.name].scalar_type_code
