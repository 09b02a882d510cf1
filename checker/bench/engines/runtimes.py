"""Each engine as its worker drives it. None of them imports PyTorch."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import importlib.metadata
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opforge.core.arrays import NUMPY_DTYPES, Array
from opforge.core.errors import Unsupported

from ...adapters.executorch_shim import Buffer, Stack, load_shim, runtime_library
from ..library import Library, Setup
from .table import ONNX, PTE, SELF_QUANTIZED_ONNX, onnx_input

Bound = Callable[[], Sequence[Array]]  # runs a model on the inputs that it was bound to
Forms = Sequence[tuple[Sequence[int], str]]  # shapes and dtypes
HALVES = ("bfloat16", "float16")


class Runtime(Library):
    def __init__(self, setup: Setup) -> None:
        self._threads = setup.threads

    def precisions(self) -> Sequence[str]:
        """The floats in which it multiplies on this CPU."""
        raise NotImplementedError

    def bind(self, folder: Path, inputs: Sequence[Array], results: Forms, precision: str) -> Bound:
        """Loads the converted model in `folder`."""
        raise NotImplementedError


def _refuse_narrowing(setup: Setup) -> None:
    if setup.avx2:
        raise Unsupported("it cannot be limited to AVX2")


def _onnx_feeds(inputs: Sequence[Array]) -> dict[str, Array]:
    """The ONNX form of a 16-bit model is in float32."""
    wide = (x.astype(np.float32 if x.dtype.name in HALVES else x.dtype, order="C") for x in inputs)
    return {onnx_input(number): x for number, x in enumerate(wide)}


class OnnxRuntime(Runtime):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        _refuse_narrowing(setup)
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when it is imported
        self._ort = importlib.import_module("onnxruntime")
        self.version = self._ort.__version__

    def precisions(self) -> Sequence[str]:
        return "float32", "float64"

    def options(self) -> Any:
        options = self._ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self._threads, 3
        return options

    def bind(self, folder: Path, inputs: Sequence[Array], results: Forms, precision: str) -> Bound:
        path, providers = str(folder / ONNX), ["CPUExecutionProvider"]
        session = self._ort.InferenceSession(path, self.options(), providers)
        feeds = _onnx_feeds(inputs)
        taken = {each.name: feeds[each.name] for each in session.get_inputs()}
        return functools.partial(session.run, None, taken)


class OpenVino(Runtime):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        # Its model converter sends telemetry when imported, and is optional to the runtime.
        sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
        self._core = importlib.import_module("openvino").Core()
        self.version = importlib.metadata.version("openvino")

    def precisions(self) -> Sequence[str]:
        native = self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        names = {"FP32": "float32", "BF16": "bfloat16", "FP16": "float16"}
        return [name for word, name in names.items() if word in native]

    def compiled(self, folder: Path, precision: str) -> Any:
        """It runs ONNX's dynamic quantization in float32, but has one of its own."""
        path, group = folder / ONNX, "0"
        for path in folder.glob(SELF_QUANTIZED_ONNX.format("*")):
            group = path.stem.rpartition("_")[2]
        settings = {
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": group,
            "INFERENCE_PRECISION_HINT": {"bfloat16": "bf16", "float16": "f16"}.get(
                precision, "f32"
            ),
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": self._threads,
            "ENABLE_CPU_PINNING": False,  # no other library pins its threads
        }
        return self._core.compile_model(str(path), "CPU", settings)

    def bind(self, folder: Path, inputs: Sequence[Array], results: Forms, precision: str) -> Bound:
        compiled, feeds = self.compiled(folder, precision), _onnx_feeds(inputs)
        request = compiled.create_infer_request()
        taken = {name: feeds[name] for each in compiled.inputs for name in each.names & {*feeds}}
        return lambda: request.infer(taken, share_inputs=True, share_outputs=True).to_tuple()


class Xnnpack(Runtime):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        _refuse_narrowing(setup)
        self._shim = load_shim(setup.threads)
        # These kernels serve the quantization steps that the delegate leaves.
        for path in runtime_library().parents[2].glob("kernels/quantized/*aot_lib.so"):
            with contextlib.suppress(OSError):  # a model that needs them will say so
                ctypes.CDLL(str(path))
        self.version = importlib.metadata.version("executorch")

    def precisions(self) -> Sequence[str]:
        return "float32", "float16"

    def bind(self, folder: Path, inputs: Sequence[Array], results: Forms, precision: str) -> Bound:
        stack = Stack(self._shim)
        outputs = [Buffer(shape, NUMPY_DTYPES[dtype]) for shape, dtype in results]
        for buffer in [*map(Buffer.holding, inputs), *outputs]:
            stack.push(buffer)
        stack.bind_program((folder / PTE).read_bytes())
        return functools.partial(stack.run_for, [each.array for each in outputs])
