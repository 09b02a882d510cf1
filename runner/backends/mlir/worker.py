"""The worker process that holds the MLIR tools, so that their crashes are not ours."""

from __future__ import annotations

import functools
import importlib
import subprocess
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from opforge.core.dtypes import DTYPES

_KEPT_MODULES = 32
# The widths of the floats that MLIR cannot exchange with NumPy, other than as bits.
_AS_BITS = {row.mlir_type: row.bits for row in DTYPES.values() if not row.in_numpy}
_STRICT_VALIDATION = (
    "--tosa-attach-target=specification_version=1.0 profiles=pro_int,pro_fp level=8k",
    "--tosa-validate=strict-op-spec-alignment",
)
_XLA_OPTIONS = {
    "xla_allow_excess_precision": False,
    "xla_cpu_enable_fast_math": False,
    "xla_cpu_enable_fast_min_max": False,
    # YNNPACK's maximum and minimum drop NaN, and it skips a rounding to bfloat16 before a sum.
    "xla_cpu_experimental_ynn_fusion_type": "",
    # The simplifier divides by multiplying with a reciprocal, which leaves x / x just under 1, and
    # merges the stages of a blocked sum into one long chain.
    "xla_disable_hlo_passes": "algsimp",
}


class Failure(Exception):
    pass


def _tosa_tool(name: str, source: bytes, *options: str) -> bytes:
    package = find_spec("tosa_tools")
    assert package is not None and package.submodule_search_locations
    program = Path(next(iter(package.submodule_search_locations)), "bin", name)
    done = subprocess.run([program, *options, "-o", "-"], input=source, stdout=subprocess.PIPE)
    if done.returncode < 0:
        raise Failure(f"{name} crashed with signal {-done.returncode}")
    if done.returncode:
        raise Failure(f"{name} rejected a module that opforge made")
    return done.stdout


def serialized(text: str) -> bytes:
    valid = _tosa_tool("tosa-opt", text.encode(), *_STRICT_VALIDATION)
    return _tosa_tool("tosa-translate", valid, "--serialize")


_serialized = functools.lru_cache(_KEPT_MODULES)(serialized)


def _run_tosa(text: str, arrays: list[Any]) -> list[Any]:
    model = importlib.import_module("tosa_tools.tosa_reference_model")
    results, status = model.run(_serialized(text), arrays)
    if status != model.GraphStatus.TOSA_VALID:
        raise Failure(f"the TOSA reference model ended with {status.name}")
    return list(results)


@functools.cache
def _mlir() -> tuple[Any, Any, Any]:
    ir = importlib.import_module("jaxlib.mlir.ir")
    stablehlo = importlib.import_module("jaxlib.mlir.dialects.stablehlo")
    context, registry = ir.Context(), ir.DialectRegistry()
    importlib.import_module("jaxlib.mlir._mlir_libs._jax_mlir_ext").register_dialects(registry)
    context.append_dialect_registry(registry)
    stablehlo.register_dialect(context)
    return ir, stablehlo, context


def _ops_in(block: Any) -> list[Any]:
    ops = list(block.operations)
    loops = [op for op in ops if op.operation.name == "stablehlo.while"]
    return ops + [op for loop in loops for op in _ops_in(loop.regions[1].blocks[0])]


@functools.lru_cache(_KEPT_MODULES)
def _parsed(text: str) -> Any:
    """With some results as their bits."""
    ir, stablehlo, _ = _mlir()
    try:
        module = ir.Module.parse(text)
    except ir.MLIRError as error:
        raise Failure(f"jaxlib rejected a module that opforge made: {error}") from None
    main = module.body.operations[0]
    block = main.regions[0].blocks[0]
    # The interpreter scatters in place, which spoils the operand for whatever else reads it.
    for op in _ops_in(block) if "stablehlo.scatter" in text else []:
        if op.operation.name == "stablehlo.scatter":
            with ir.InsertionPoint(op):
                op.operands[0] = stablehlo.reshape(op.operands[0].type, op.operands[0])
    end = block.operations[len(block.operations) - 1]
    with ir.InsertionPoint(end):
        for i, result in enumerate(end.operands):
            if width := _AS_BITS.get(str(result.type.element_type)):
                element = ir.IntegerType.get_unsigned(width)
                bits = ir.RankedTensorType.get(result.type.shape, element)
                end.operands[i] = stablehlo.bitcast_convert(bits, result)
    signature = ir.FunctionType.get(block.arguments.types, [v.type for v in end.operands])
    main.attributes["function_type"] = ir.TypeAttr.get(signature)
    return module


def _interpret(text: str, arrays: list[Any]) -> list[Any]:
    ir, stablehlo, context = _mlir()
    with context, ir.Location.unknown():
        module = _parsed(text)
        types = module.body.operations[0].regions[0].blocks[0].arguments.types
        inputs = [
            ir.DenseElementsAttr.get(
                a.view(f"u{a.itemsize}") if str(kind.element_type) in _AS_BITS else a, type=kind
            )
            for a, kind in zip(arrays, types, strict=True)
        ]
        return [np.array(result) for result in stablehlo.eval_module(module, inputs)]


@functools.cache
def _xla() -> tuple[Any, Any]:
    xla = importlib.import_module("jaxlib.xla_client")
    return xla, xla.make_cpu_client(asynchronous=False)


@functools.lru_cache(_KEPT_MODULES)
def _compiled(text: str) -> Any:
    xla, client = _xla()
    options = xla.CompileOptions()
    options.env_option_overrides = list(_XLA_OPTIONS.items())
    return client.compile_and_load(text, client.devices()[:1], options)


class _Form:
    """What jaxlib asks of an array's description."""

    weak_type = False

    def __init__(self, array: Any) -> None:
        self.shape, self.dtype = array.shape, array.dtype


def _on_xla(array: Any) -> Any:
    if not isinstance(array, np.ndarray):
        return array
    xla, client = _xla()
    runtime = importlib.import_module("jaxlib._jax")
    devices = client.devices()[:1]
    whole = runtime.GSPMDSharding(devices, xla.HloSharding.replicate())
    return runtime.batched_device_put(_Form(array), whole, [array], devices, enable_x64=True)


def _run_xla(text: str, arrays: list[Any]) -> list[Any]:
    results = _compiled(text).execute(list(map(_on_xla, arrays)))
    return [result._single_device_array_to_np_array_did_copy()[0] for result in results]


_ENGINES: dict[str, Callable[[str, list[Any]], list[Any]]] = {
    "tosa": _run_tosa,
    "interpreter": _interpret,
    "xla": _run_xla,
}


class _Weights:
    def __init__(self, arrays: list[Any]) -> None:
        self.arrays = arrays

    @functools.cached_property
    def on_xla(self) -> list[Any]:
        return list(map(_on_xla, self.arrays))


class Server:
    def __init__(self) -> None:
        self._held: dict[int, _Weights] = {}

    def hold(self, new: dict[int, list[Any]], alive: set[int]) -> None:
        """Takes modules' weights by key, and drops those of modules that are gone."""
        self._held = {key: weights for key, weights in self._held.items() if key in alive}
        self._held |= {key: _Weights(arrays) for key, arrays in new.items()}

    def run(
        self, engine: str, text: str, arrays: list[Any], key: int | None
    ) -> list[Any] | str | ImportError:
        """The results, or else what failed."""
        weights = _Weights([]) if key is None else self._held[key]
        try:
            kept = weights.on_xla if engine == "xla" else weights.arrays
            return _ENGINES[engine](text, [*arrays, *kept])
        except Failure as failure:
            return str(failure)
        except ImportError as error:
            return ImportError(str(error))
        except Exception as error:
            return f"the tool raised {type(error).__name__}: {error}"
