"""Compiles and runs a sample of both dialects' modules with IREE, and compares with the reference.

IREE shares no code with the tools behind the `tosa` and `stablehlo` backends, so agreement shows
that the modules mean what we think, and are not merely what those tools accept.

    pip install iree-base-compiler iree-base-runtime
    python benchmarks/iree_second_opinion.py
"""

from __future__ import annotations

import importlib
import sys
from typing import Any

import numpy as np

from opforge.checker.cases.contents import random_array
from opforge.checker.verdict.compare import compare
from opforge.core.arrays import Array
from opforge.core.graph import Graph
from opforge.runner.backends import get_backend
from opforge.runner.backends.mlir import DIALECTS, Lowered, lower
from opforge.runner.catalog import load_catalog
from opforge.runner.frontends.ops_file import parse_program

TOLERANCE = 1e-5  # relative and absolute; the inputs are of size 1
ROWS = 10  # indices are generated below this

# Each program's parameters and result.
SAMPLE = {
    "sub": ("x: f32[3, 1, 8], y: f32[3, 1, 8]", "sub.Tensor(x, broadcast_to(y, [-1, -1, -1]))"),
    "scaled add": ("x: f32[4, 1, 5], y: f32[3, 5]", "add.Tensor(x, y, alpha=2)"),
    "wrapping add": ("x: i32[9], y: i8[9]", "add.Tensor(mul.Scalar(x, 2000000011), y)"),
    "where": ("x: f32[4, 5], y: f16[5]", "where.self(ge.Scalar(x, 0.5), x, y)"),
    "gelu": ("x: f32[7, 9]", "gelu(x), gelu(x, approximate='tanh')"),
    "arange": ("x: f32[5]", "add.Tensor(x, arange.start_step(0, 10, 2))"),
    "views": ("x: f32[4, 7, 3]", "slice_copy.Tensor(permute_copy(x, [2, 0, 1]), 2, 1, 7, 2)"),
    "rank 7": ("x: f32[2, 3, 2, 2, 3, 2, 2]", "permute_copy(x, [6, 4, 0, 2, 1, 5, 3])"),
    "empty parts": (
        "x: f32[2, 3]",
        "cat([empty.memory_format([0, 3]), x, x]), sum.dim_IntList(full([0, 3], 1.0), [0])",
    ),
    "embedding": (f"w: f32[{ROWS}, 4], i: i64[2, 3]", "embedding(w, i)"),
    "gather": (f"x: f32[3, {ROWS}, 2], i: i64[3, 4, 2]", "gather(x, 1, i)"),
    "softmax": ("x: f32[3, 11]", "_softmax(x, 1, False)"),
    "long mean": ("x: f32[2, 5003]", "mean.dim(x, [1]), any.dim(ge.Scalar(x, 3), 0)"),
    "layer norm": ("x: f32[5, 8], w: f32[8], b: f32[8]", "native_layer_norm(x, [8], w, b, 1e-5)"),
    "addmm": ("c: f32[6], a: f32[4, 9], b: f32[9, 6]", "addmm(c, a, b, alpha=0.5)"),
    "convolution": (
        "x: f32[1, 3, 9, 8], w: f32[4, 3, 3, 3], b: f32[4]",
        "convolution(x, w, b, [2], [1], [1], False, [0], 1)",
    ),
    "depthwise": (
        "x: f32[1, 4, 7, 7], w: f32[4, 1, 3, 3]",
        "convolution(x, w, None, [1], [2], [2], False, [0], 4)",
    ),
    "transposed": (
        "x: f32[2, 4, 5], w: f32[4, 3, 3], b: f32[6]",
        "convolution(x, w, b, [2], [1], [1], True, [1], 2)",
    ),
}


def run_with_iree(lowered: Lowered, arrays: list[Array]) -> list[Array]:
    compiler, runtime = map(importlib.import_module, ("iree.compiler", "iree.runtime"))
    binary = compiler.compile_str(
        lowered.text,
        input_type=lowered.dialect,
        target_backends=["llvm-cpu"],
        extra_args=["--iree-llvmcpu-target-cpu=host", "--iree-input-demote-f64-to-f32=false"],
    )
    results: Any = runtime.load_vm_flatbuffer(binary, driver="local-sync").main(*arrays)
    return [np.array(r.to_host()) for r in (results if len(lowered.results) > 1 else [results])]


def verdict(program: Graph, dialect: str) -> tuple[bool, str]:
    rng = np.random.default_rng(0)
    inputs = {
        t: rng.integers(0, ROWS, t.shape)
        if t.dtype == "int64"
        else random_array(rng, t.shape, t.dtype)
        for t in program.inputs
    }
    outputs = get_backend("reference").run_program(program, list(inputs.values()))
    expected = dict(zip(program.outputs, outputs, strict=True))
    lowered = lower(program, dialect)
    arrays = [inputs[p.tensor].astype(p.dtype).reshape(p.shape) for p in lowered.parameters]
    try:
        results = run_with_iree(lowered, arrays)
    except importlib.import_module("iree.compiler").CompilerToolError as error:
        cause = next((line for line in str(error).splitlines() if "error:" in line), "")
        return False, f"IREE could not compile it: {cause}"
    ports = zip(lowered.results, results, strict=True)
    comparison = compare(
        [result.astype(p.tensor.dtype).reshape(p.tensor.shape) for p, result in ports],
        [expected[p.tensor] for p in lowered.results],
        rtol=TOLERANCE,
        atol=TOLERANCE,
    )
    return comparison.ok, comparison.problem or f"largest error {comparison.largest_error:.1e}"


def main() -> int:
    try:
        importlib.import_module("iree.compiler")
        importlib.import_module("iree.runtime")
    except ImportError:
        print("IREE is missing: pip install iree-base-compiler iree-base-runtime", file=sys.stderr)
        return 3
    catalog, agreed = load_catalog(), []
    for name, (parameters, result) in SAMPLE.items():
        program = parse_program(f"def main({parameters}):\n    return {result}\n", name, catalog)
        for dialect in DIALECTS:
            ok, detail = verdict(program, dialect)
            agreed.append(ok)
            print(f"{'ok' if ok else 'FAIL':5}{name:14}{dialect:11}{detail}", flush=True)
    print(f"{sum(agreed)} of {len(agreed)} modules agree with the reference")
    return int(not all(agreed))


if __name__ == "__main__":
    sys.exit(main())
