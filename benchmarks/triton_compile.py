"""Compiles ops' Triton kernels for GPUs that need not be there.

    python benchmarks/triton_compile.py ['aten::*' ...] [--for sm_90 gfx942] [--registry FILE]

Each op gets its first valid calls from the checker. They run in the interpreter and are judged,
and each kernel that they launch is compiled with the arguments of that launch.
"""

import argparse
import sys
from pathlib import Path
from unittest import mock

from triton.runtime.jit import JITFunction

from opforge.checker.runs.in_process import check_valid
from opforge.runner.backends.triton.backend import TritonBackend
from opforge.runner.backends.triton.compiler import Compiler
from opforge.runner.backends.triton.launchers.nests import Nest
from opforge.runner.catalog import load_catalog


def unreached(op, compiler):
    own = vars(op.module("triton")).values() if "triton" in op.sources() else ()
    return [k.__name__ for k in own if isinstance(k, JITFunction) and k.fn not in compiler.compiled]


def compile_op(op, backend, least, most):
    """Its faults. More calls are made only while some kernel has not been launched."""
    faults = check_valid(op, backend, count=least).failures
    for claims, count in ((True, least), (False, least), (True, most), (False, most)):
        if not faults and unreached(op, backend.device):
            with mock.patch.object(Nest, "pays_to_claim", return_value=claims):
                faults = check_valid(op, backend, count=count).failures
    never = unreached(op, backend.device)
    return [*map(str, faults), *(f"{name}: no call launched it" for name in never)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ops", nargs="*", help="names or globs; all by default")
    parser.add_argument("--for", dest="targets", nargs="+", default=["sm_90", "gfx942"])
    parser.add_argument("--registry", type=Path)
    parser.add_argument("--calls", type=int, default=2, help="for each op")
    parser.add_argument("--variants", type=int, default=1, help="sets of dtypes for each kernel")
    options = parser.parse_args()
    compiler = Compiler(options.targets, options.variants)
    backend = TritonBackend("triton", compiler)
    ops = [op for op in load_catalog(options.registry).select(options.ops) if not backend.lacks(op)]
    faults = 0
    for op in ops:
        for fault in compile_op(op, backend, options.calls, max(options.calls, 40)):
            faults += 1
            print(fault, flush=True)
    binaries = [b for each in compiler.compiled.values() for v in each.values() for b in v.values()]
    shared = max((each.metadata.shared for each in binaries), default=0)
    kernels = f"{len(compiler.compiled)} kernels, {len(binaries)} binaries"
    print(f"{len(ops)} ops, {kernels}, {faults} faults")
    print(f"The most shared memory that one needs is {shared} bytes.")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
