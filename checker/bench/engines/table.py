"""The engines, and what each needs."""

from __future__ import annotations

from dataclasses import dataclass

from opforge.core.errors import Unsupported
from opforge.core.system.requirements import not_installed, require_recent

ONNX, PTE = "model.onnx", "model.pte"
# Of a dynamically quantized model: with quantized weights, and the activations left to the engine.
# The gap is for how many of them are to share a scale.
SELF_QUANTIZED_ONNX = "self_quantized_by_{}.onnx"


def onnx_input(number: int) -> str:
    return f"input_{number}"


@dataclass(frozen=True)
class Engine:
    extra: str  # of opforge, which installs it and its converter
    runtime: str  # its class in runtimes.py
    conversion: str  # the function in converter.py that writes its file

    def require_installed(self) -> None:
        require_recent(self.extra)
        if absent := [*not_installed(self.extra), *not_installed("torch")]:
            remedy = f"pip install 'opforge[{self.extra}]'"
            raise Unsupported(f"not installed: {', '.join(absent)}; run: {remedy}")


ENGINES = {
    "onnxruntime": Engine("onnxruntime", "OnnxRuntime", "onnx"),
    "openvino": Engine("openvino", "OpenVino", "onnx"),
    "xnnpack": Engine("executorch", "Xnnpack", "pte"),
}
