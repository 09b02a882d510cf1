"""What the tests of lowering share."""

import functools
import importlib.util
import itertools
import math
import re
import subprocess
import sys
import textwrap
from unittest import mock

import numpy as np
import pytest
from conftest import missing

from opforge.core.arrays import flatten
from opforge.core.graph import Graph, program_of_call
from opforge.runner.backends import get_backend
from opforge.runner.backends.cpu.backend import NativeBackend
from opforge.runner.backends.mlir import DIALECTS, tool_status
from opforge.runner.backends.mlir import backend as mlir
from opforge.runner.catalog import load_catalog
from opforge.runner.frontends.ops_file import parse_program

dialects = pytest.mark.parametrize("dialect", DIALECTS)
_tool_status = functools.cache(tool_status)


def installed(dialect):
    return dialect if _tool_status()[dialect] else missing(f"the tool for {dialect}")


def together(backend, calls, catalog=None):
    """The list of results of each call, which is an op's name and its arguments. They make one
    module, since starting a tool costs more than running it. StableHLO's is interpreted, unless
    the backend is given as "xla"."""
    catalog = catalog or load_catalog()
    made = [program_of_call(*catalog.resolve(name, args, {})) for name, *args in calls]
    parts = zip(*((p.inputs, p.steps, p.outputs, tuple(arrays)) for p, arrays in made), strict=True)
    *fields, arrays = (sum(part, ()) for part in parts)
    runner = get_backend(installed("stablehlo" if backend == "xla" else backend))
    with mock.patch.object(mlir, "_WORTH_COMPILING", 0 if backend == "xla" else math.inf):
        results = iter(runner.run_program(Graph("main", *fields), arrays))
    return [list(itertools.islice(results, len(p.outputs))) for p, _ in made]


def all_agree(backend, calls, catalog=None, judge=None):
    catalog, judge = catalog or load_catalog(), judge or get_backend("reference")
    for (name, *args), got in zip(calls, together(backend, calls, catalog), strict=True):
        expected = flatten(judge.run(*catalog.resolve(name, args, {})))
        for ours, theirs in zip(got, expected, strict=True):
            np.testing.assert_array_equal(ours, theirs, f"{name}{args}", strict=True)


@functools.cache
def unoptimised_c():
    """A judge for ops with no reference, which is quick to build."""
    judge = NativeBackend("portable")
    judge.flags += ("-O0",)
    return judge


def numbers(*shape, dtype=np.float32):
    """Small whole numbers, so that sums are exact in any order."""
    return np.random.default_rng(math.prod(shape)).integers(-4, 5, shape).astype(dtype)


def program(parameters, body, catalog=None):
    text = f"def main({parameters}):\n{textwrap.indent(textwrap.dedent(body).strip(), '    ')}\n"
    return parse_program(text, "p.ops", catalog or load_catalog())


def ops_of(text):
    """The module's ops in order, without their dialect."""
    return re.findall(r'^ +%[\w:]+ = "?\w+\.(\w+)', text, re.MULTILINE)


def by_vela(path):
    """How many operators it leaves to the CPU, and how many it puts on the NPU."""
    if not importlib.util.find_spec("ethosu"):
        missing("ethos-u-vela")
    options = ["--accelerator-config", "ethos-u55-128", "--output-dir", path.parent]
    command = [sys.executable, "-m", "ethosu.vela", path, *options]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [int(re.search(rf"{unit} operators = (\d+)", report)[1]) for unit in ("CPU", "NPU")]
