"""The process that converts a model. PyTorch gets a graph rebuilt from what our reader validated,
so it never opens the archive."""

from __future__ import annotations

import copy
import importlib
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opforge.core.errors import Unsupported

from ...adapters.torch_calls import as_torch, eager_model
from ..subject import Subject
from ..xnnpack_export import as_program, delegated
from .fx_graphs import calls, operands, rebuilt, torch, unrounded, widened, widened_tensor
from .onnx_form import activation_group, chooses_scales, in_onnx_form
from .table import ONNX, PTE, SELF_QUANTIZED_ONNX, onnx_input


def convert(conversion: str, subject: Subject, registry: str | None, folder: Path) -> None:
    model = subject.model(registry)
    inputs = tuple(as_torch(torch, x) for n, x in subject.inputs.items() if n in model.sizes.forms)
    logging.disable(logging.CRITICAL)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        write = {"onnx": onnx, "pte": pte, "eager": eager}[conversion]
        try:
            write(eager_model(torch, model), inputs, folder)
        except Unsupported:
            raise
        except Exception as error:  # the exporters wrap the cause in pages of advice
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            raise cause from None


def onnx(module: Any, inputs: Sequence[Any], folder: Path) -> None:
    """In float32 even for a 16-bit model, whose precision is then a setting of the engine."""
    module, inputs = widened(module), tuple(map(widened_tensor, inputs))

    def save(formed: Any, file: str) -> None:
        exported, names = torch.export.export(formed, inputs), map(onnx_input, range(len(inputs)))
        torch.onnx.export(exported, f=folder / file, input_names=[*names], verbose=False)

    if chooses_scales(module):
        formed = in_onnx_form(copy.deepcopy(module), leaves_activations=True)
        save(formed, SELF_QUANTIZED_ONNX.format(activation_group(formed)))
    save(in_onnx_form(module, leaves_activations=False), ONNX)


def pte(module: Any, inputs: Sequence[Any], folder: Path) -> None:
    for name in ("extension.pybindings.portable_lib", "kernels.quantized"):  # for `.out` schemas
        importlib.import_module(f"executorch.{name}")
    for name, weight in list(module.named_buffers()):  # it refuses channels-last ones
        setattr(module, name, weight.contiguous())
    for node in calls(module, "embedding"):  # options for gradients would hide a quantized one
        node.args, node.kwargs = tuple(operands(node)[:2]), {}
    program = as_program(
        delegated(rebuilt(module), tuple(inputs)), do_quant_fusion_and_const_prop=True
    )
    (folder / PTE).write_bytes(program)


def eager(module: Any, inputs: Sequence[Any], folder: Path) -> None:
    """Its results as it was exported, and then with no rounding of activations below float32."""

    def save(name: str, results: Sequence[Any]) -> None:
        tensors = (widened_tensor(each) for each in results if isinstance(each, torch.Tensor))
        np.savez(folder / name, *(tensor.numpy() for tensor in tensors))

    save("rounded.npz", module(*(x.clone() for x in inputs)))
    save("unrounded.npz", unrounded(widened(module))(*map(widened_tensor, inputs)))
