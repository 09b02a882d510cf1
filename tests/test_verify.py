"""Guards, other judges, and calls that have several right answers."""

import functools
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import registries
from numpy.lib.stride_tricks import as_strided

from opforge.checker.verdict.verify import verify
from opforge.core.errors import OpError
from opforge.runner.backends import Backend, get_backend
from opforge.runner.backends.cpu import backend as native
from opforge.runner.catalog import load_catalog

CATALOG = load_catalog()
NAN, INF = np.nan, np.inf


def f32(*values):
    return np.array(values, np.float32)


def i64(*values):
    return np.array(values, np.int64)


class Kernel(Backend):
    name = "planted"

    def __init__(self, function):
        self.function = function

    def run(self, op, arguments):
        return self.function(*arguments.values())


def problem_of(function, name, *args, judge=None, external=False, **kwargs):
    op, arguments = CATALOG.resolve(name, args, kwargs)
    return verify(
        op, arguments, Kernel(function), against=judge, external=external
    ).comparison.problem


def beside(x, offset):
    """The element that lies `offset` elements from the first, whoever owns it."""
    return as_strided(x, (2,), (offset * x.itemsize,), writeable=True)[1:]


@pytest.mark.parametrize(("offset", "place"), [(-1, "before"), (1, "in a gap of"), (5, "after")])
def test_a_stray_write_near_an_argument_is_caught(offset, place):
    def copy(target, source, _):
        target[...] = source
        beside(target, offset)[0] = 7
        return target

    target = np.zeros(5, np.float32)[::2]
    assert problem_of(copy, "copy_", target, f32(1)) == f"memory {place} self was written"


def test_a_stray_read_finds_poison():
    problem = problem_of(lambda x, _: beside(x, 1).copy(), "clone", i64(4))
    assert "that is poison" in problem


@pytest.mark.parametrize(
    ("after_the_kernel", "problem"),
    [
        ("((char *)call->outputs[0].data)[12] = 0;", "memory after result 0 was written"),
        ("((char *)call->outputs[0].data)[-1] = 0;", "memory before result 0 was written"),
        ("((char *)call->context.scratch)[64] = 0;", "memory after the scratch was written"),
        ("*(float *)call->outputs[0].data = *(float *)call->context.scratch;", "scratch held"),
        (  # which is right as long as the scratch holds NaN
            "if (*(float *)call->context.scratch > 0) *(float *)call->outputs[0].data = 0;",
            "the result depends on what the scratch held",
        ),
        (None, "3 of 3 wrong; out[0] is nan, expected 1.0 (that is poison"),
    ],
)
def test_the_memory_of_a_c_kernel_is_guarded(tmp_path, monkeypatch, after_the_kernel, problem):
    op, arguments = CATALOG.resolve("alias_copy", [f32(1, 2, 3)], {})
    shutil.copy(op.sources()["c"], tmp_path / "sound.h")
    body = f"sound_run(args, call); {after_the_kernel}" if after_the_kernel else ""
    (tmp_path / "faulty.c").write_text(
        f"""
        #define {op.identifier}_plan sound_plan
        #define {op.identifier}_run sound_run
        #include "sound.h"
        #undef {op.identifier}_plan
        #undef {op.identifier}_run
        void {op.identifier}_plan(const of_value *args, of_call *call) {{
            sound_plan(args, call);
            call->scratch_bytes = 64;
        }}
        void {op.identifier}_run(const of_value *args, of_call *call) {{ {body} }}
        """
    )
    monkeypatch.setattr(op, "sources", lambda: {"c": tmp_path / "faulty.c"})
    assert problem in verify(op, arguments, native.NativeBackend("portable")).comparison.problem


def test_another_judge_decides():
    def refuse(_):
        raise OpError("too negative")

    assert problem_of(np.negative, "abs", f32(2), judge=Kernel(np.negative)) is None
    assert problem_of(np.abs, "abs", f32(2), judge=Kernel(np.negative))
    assert problem_of(np.abs, "abs", f32(2), judge=Kernel(refuse)) == (
        "the rules accept this call, but planted raised OpError: too negative"
    )


IMAGE = f32(5, 5, 5, 1, 0, 0, 0, 0).reshape(1, 2, 4)
# The op and its arguments, a right answer that is not ours, and a wrong one.
CHOICES = {
    "argmax": ([f32(3, NAN, NAN)], np.array(2), np.array(0)),
    "min.dim": ([f32(1, 1, 2)[None], 1], (f32(1), i64(1)), (f32(1), i64(2))),
    "topk": ([f32(4, 4, 4, 1), 2], (f32(4, 4), i64(2, 0)), (f32(4, 4), i64(2, 2))),
    "max_pool2d_with_indices": (
        [IMAGE, [2]],
        (f32(5, 5)[None, None], i64(1, 2)[None, None]),
        (f32(5, 5)[None, None], i64(2, 2)[None, None]),
    ),
    "scatter.src": ([f32(0, 0), 0, i64(1, 1), f32(7, 8)], f32(0, 7), f32(7, 7)),
    "index_put": ([f32(0, 0), [i64(1, -1)], f32(7, 8)], f32(0, 7), f32(0, 0)),
    "copy": ([i64(0, 0), f32(NAN, 3)], i64(-(2**63), 3), i64(0, 4)),
    "native_layer_norm": (
        [f32(3e38, -3e38)[None], [2], None, None, 1e-5],
        (f32(0, 0)[None], f32(0)[None], f32(0)[None]),
        (f32(2, 2)[None], f32(0)[None], f32(0)[None]),
    ),
}


@pytest.mark.parametrize("name", CHOICES)
def test_other_peoples_code_may_give_any_right_answer(name):
    args, right, wrong = CHOICES[name]
    assert problem_of(lambda *_: right, name, *args)
    assert problem_of(lambda *_: right, name, *args, external=True) is None
    assert problem_of(lambda *_: wrong, name, *args, external=True)


def test_only_a_device_may_flush_a_denormal_input():
    op, arguments = CATALOG.resolve("log", [f32(1e-40, 2)], {})
    flushing = Kernel(lambda x: f32(-INF, np.log(2)))
    assert verify(op, arguments, flushing).comparison.ok
    flushing.name = "cpu"
    assert verify(op, arguments, flushing).comparison.failed
    assert problem_of(lambda x, _: f32(0), "clone", f32(1e-40), external=True)


def test_a_window_that_misses_the_image_may_have_any_position():
    def problem(dilation):
        image = f32(-INF, -INF)[None, None]
        answer = f32(-INF)[None, None], i64(2)[None, None]
        args = image, [1, 2], [1, 2], [0, 1], [1, dilation]
        return problem_of(lambda *_: answer, "max_pool2d_with_indices", *args, external=True)

    assert problem(dilation=3) is None  # the taps are -1 and 2
    assert "indices[0,0,0] is 2, expected 1" in problem(dilation=2)


def test_a_plain_loop_is_excused_only_for_the_drift_of_equal_or_sorted_terms():
    def looped(x, *_):
        return np.array(np.cumsum(x)[-1])

    def just_as_far_off(x, *_):
        return np.array(x.sum() * (looped(equal) / equal.sum()))

    equal = np.full(65536, 0.1, np.float32)
    varied = np.random.default_rng(0).random(65536, np.float32)
    assert problem_of(looped, "sum.dim_IntList", equal, [0])
    assert problem_of(looped, "sum.dim_IntList", equal, [0], external=True) is None
    assert problem_of(looped, "sum.dim_IntList", varied, [0], external=True) is None
    ramp = np.linspace(-4, 4, 65536, dtype=np.float32)
    assert problem_of(looped, "sum.dim_IntList", ramp, [0], external=True) is None
    assert problem_of(just_as_far_off, "sum.dim_IntList", varied, [0], external=True)
    assert problem_of(lambda x, *_: looped(x[256:]), "sum.dim_IntList", equal, [0], external=True)


def test_pytorchs_float32_kernels_raise_no_alarm(torch):
    """One seed of the twenty that the script runs by itself."""
    script = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "false_alarms.py"))
    for name in script["WRAPPERS"]:
        findings = list(script["findings"](name, 1, "float32"))
        assert [finding.text for finding in findings if finding.failed] == [], name
        assert sum(finding.status == "passed" for finding in findings) > 90, name


def test_references_hold_at_vast_options():
    def answer(name, *args):
        return get_backend("reference").run(*CATALOG.resolve(name, args, {})).item()

    assert answer("avg_pool2d", f32(3)[None, None], [2**30], [2**30], [2**29]) == 3 / 2**60
    assert answer("avg_pool2d", i64(3)[None, None], [2**30], [2**30], [2**29]) == 0
    assert answer("_cdist_forward", f32(3, 4)[None], f32(0, 0)[None], 1e300, None) == 4


def test_a_step_that_vanishes_may_make_nan_of_an_infinity_but_a_mild_one_may_not(tmp_path):
    (tmp_path / "refs.py").write_text("import numpy\ndef f(a, b): return numpy.exp(a) * b")
    entry = """
      acme::{}:
        args: "a: Float, b: Float"
        rules: out = new(a.shape, a.dtype)
        map: out = {}
        reference: refs.py:f"""
    text = entry.format("sound", "exp(a) * b") + entry.format("careless", "exp(a) * b + 0 * b")
    catalog = registries.load(tmp_path, "ops:" + text)
    for name, a, is_right in ("sound", -250, True), ("careless", -1, False):
        call = catalog.resolve(name, [f32(a), f32(np.inf)], {})
        comparison = verify(*call, get_backend("cpu")).comparison
        assert not comparison.ok and comparison.failed != is_right


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_foreign_code_may_round_16_bit_terms_but_not_lose_a_long_sum(dtype):
    x = np.random.default_rng(0).standard_normal(20_000).astype(dtype)

    def variance(x, *_, off=0.0, **__):
        squares = np.square(x - x.astype("f4").mean().astype(dtype))
        return np.array(squares.astype("f4").mean() + off).astype(dtype)

    def looped(x, *_, **__):
        return np.array(functools.reduce(np.add, x))

    assert problem_of(variance, "var.correction", x, external=True) is None
    assert problem_of(functools.partial(variance, off=0.1), "var.correction", x, external=True)
    assert problem_of(looped, "sum.dim_IntList", np.abs(x[:30]), [0], external=True) is None
    assert problem_of(looped, "sum.dim_IntList", np.abs(x), [0], external=True)
