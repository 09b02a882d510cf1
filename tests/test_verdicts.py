"""An "ok" must be able to fail: 16-bit bounds, foreign judges, and what is inconclusive."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16
from test_compare import Kernel, f32, normal

import opforge
from opforge.checker.adapters import load_impl
from opforge.checker.findings import Status
from opforge.checker.verdict.bounds import Bound, rounded_once
from opforge.checker.verdict.compare import compare
from opforge.checker.verdict.trial import Case, Trial
from opforge.checker.verdict.verify import verify
from opforge.cli.main import main
from opforge.core.errors import BadInput
from opforge.runner import references
from opforge.runner.backends import get_backend
from opforge.runner.catalog import load_catalog

CATALOG = opforge.load(Path(__file__).parents[1] / "examples" / "ops.yaml")
HALVES = pytest.mark.parametrize("dtype", [np.float16, bfloat16])


def verdict(kernel, name, *args, external=True, **kwargs):
    with np.errstate(all="ignore"):
        return verify(
            *CATALOG.resolve(name, args, kwargs), Kernel(kernel), external=external
        ).comparison


def rms_norm(x, weight, eps, total=lambda squares: squares.astype("f4").sum(-1, keepdims=True)):
    """Rounds after every step."""
    half = x.dtype
    mean = (total(x * x).astype(half).astype("f4") / x.shape[-1]).astype(half)
    return x / np.sqrt((mean + half.type(eps)).astype(half)) * weight


def scaled(kernel, factor):
    return lambda *args: (kernel(*args).astype(float) * factor).astype(args[0].dtype)


@HALVES
@pytest.mark.parametrize("rows", [1, 64])
def test_a_users_16_bit_op_may_round_each_step_but_not_its_running_sum(dtype, rows):
    def running(*args):
        return rms_norm(*args, total=lambda squares: np.add.accumulate(squares, -1)[..., -1:])

    call = "acme::rms_norm", normal(rows, 4096, dtype=dtype), normal(4096, dtype=dtype)
    assert verdict(rms_norm, *call).ok
    for wrong in (running, scaled(rms_norm, 0), scaled(rms_norm, 0.9)):
        assert verdict(wrong, *call).failed


def test_terms_that_nearly_cancel_may_round_apart():
    """The two products lie either side of a tie, so the difference is a whole unit of theirs."""

    def rotary(x, cos, sin):
        first, second = np.split(x, 2, -1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    factors = np.arange(1.5, 2, 2**-7)
    pairs = np.array([(a, b) for a in factors for b in factors if a <= b])
    pairs = pairs[np.argsort(pairs.prod(1))]
    apart = np.diff(pairs.prod(1).astype(bfloat16).astype(float)) > 0
    (first, cos), (second, sin) = pairs[1:][apart].T, pairs[:-1][apart].T
    x = np.concatenate([first, second]).reshape(1, 1, -1)
    tensors = (each.astype(bfloat16) for each in (x, cos[None], sin[None]))
    assert verdict(rotary, "acme::rotary", *tensors).ok


@HALVES
def test_a_small_bias_everywhere_is_seen(dtype):
    call = "acme::rms_norm", normal(64, 512, dtype=dtype), normal(512, dtype=dtype)
    bias = 0.015 if dtype is bfloat16 else 0.002
    problem = verdict(scaled(rms_norm, 1 - bias), *call).problem
    assert problem.startswith("out as a whole is") and "too small on average" in problem


@HALVES
def test_noise_everywhere_is_seen(dtype):
    def noisy(x):
        signs = np.random.default_rng(0).choice([-1, 1], x.shape)
        return (np.exp(x.astype(float)) * (1 + 3 * np.spacing(dtype(1)) * signs)).astype(dtype)

    assert "RMS error" in verdict(noisy, "exp", normal(4096, dtype=dtype)).problem


@HALVES
def test_hardswish_is_not_silu(dtype):
    def silu(gate, up):
        return gate / (dtype(1) + np.exp(-gate)) * up

    def hardswish(gate, up):
        return (gate * np.clip(gate.astype(float) / 6 + 0.5, 0, 1) * up).astype(dtype)

    call = "acme::swiglu", normal(256, dtype=dtype), normal(256, dtype=dtype, seed=1)
    assert verdict(silu, *call).ok
    assert verdict(hardswish, *call).failed


@HALVES
def test_our_backends_must_round_to_nearest(dtype):
    def truncating(a, b):
        exact = a.astype(float) * b
        near = exact.astype(dtype)
        return np.where(abs(near) > abs(exact), np.nextafter(near, dtype(0)), near)

    call = "mul.Tensor", normal(64, dtype=dtype), normal(64, dtype=dtype, seed=1)
    assert verdict(np.multiply, *call, external=False).ok
    assert verdict(truncating, *call, external=False).failed


def test_a_pooled_zero_must_be_one_that_the_window_holds():
    def positive(x, *_, **__):
        return np.zeros((1, 1, 1), x.dtype), np.zeros((1, 1, 1), np.int64)

    device = Kernel(positive)
    device.name = "stablehlo"
    for window, is_right in ([-0.0, 0.0], True), ([-0.0, -0.0], False), ([-0.0, -1], False):
        call = CATALOG.resolve("max_pool2d_with_indices", (np.float32([[window]]), [1, 2]), {})
        assert verify(*call, device).comparison.ok == is_right


def test_float16_must_overflow_rather_than_saturate():
    x = np.float16([300])
    assert verdict(lambda *_: np.float16([65504]), "mul.Tensor", x, x, external=False).failed


def test_a_sum_that_cancels_is_inconclusive_unless_it_is_right():
    def total(answer):
        return verdict(lambda *_: f32(answer), "sum.dim_IntList", f32(1e8, 1, -1e8), [0], True)

    assert total(1).ok and total(1000).failed
    assert not total(0).failed and total(0).doubt.startswith("zeros would pass for out too")


def test_each_result_needs_its_own_bound():
    expected = [f32(1), f32(1)]
    bounds = [None, Bound(np.array(0.2))]
    comparison = compare([f32(1), f32(1.01)], expected, bounds=bounds)
    assert comparison.doubt.startswith("values 10% too small would pass for out1")


def test_an_error_scale_of_nan_allows_nothing_and_an_infinite_one_proves_nothing():
    def against(scale):
        expected = f32(1, 2)
        return compare([f32(1, 7)], [expected], bounds=[rounded_once(expected, f32(0, scale))])

    assert against(np.nan).failed
    assert "1 of 2 elements of out have no bound" in against(np.inf).doubt


def test_a_huge_mask_excuses_nothing_in_a_softmax():
    row = f32(np.finfo(np.float32).min, 0, 0)
    assert verdict(lambda *_: f32(np.nan, np.nan, np.nan), "_softmax", row, 0, False).failed


def test_nan_from_an_overflow_is_not_ok():
    comparison = verdict(
        lambda *_: f32(np.nan), "sum.dim_IntList", f32(3e38, -3e38, 3e38), [0], True
    )
    assert not comparison.failed and not comparison.ok


@pytest.mark.parametrize(
    ("name", "draw", "is_sound"),
    [
        ("rand", lambda rng: rng.random(4096), True),
        ("rand", lambda rng: np.full(4096, 7), False),
        ("rand", lambda rng: np.zeros(4096), False),
        ("rand", lambda rng: 0.9 * rng.random(4096), False),
        ("randn", lambda rng: rng.standard_normal(4096), True),
        ("randn", lambda rng: rng.random(4096), False),
    ],
)
def test_foreign_random_numbers_are_never_ok_and_can_fail(name, draw, is_sound):
    comparison = verdict(lambda *_: draw(np.random.default_rng(0)).astype("f4"), name, [4096])
    assert not comparison.ok and comparison.failed != is_sound


@pytest.mark.parametrize(
    ("kept", "gain", "is_sound"), [(0.75, 4 / 3, True), (0.25, 4 / 3, False), (0.75, 1, False)]
)
def test_a_foreign_dropout_is_judged_by_its_own_mask(kept, gain, is_sound):
    mask = np.random.default_rng(0).random(4096) < kept
    call = "native_dropout", normal(4096), 0.25, True
    assert verdict(lambda x, *_: (x * mask * gain, mask), *call).failed != is_sound


GRID = np.tanh(normal(1, 9, 9, 2)).astype(bfloat16)
LONG_CALLS = {
    "mm": [normal(8, 4096, dtype=bfloat16), normal(4096, 8, dtype=bfloat16)],
    "_softmax": [normal(4, 50_000, dtype=np.float16), -1, False],
    "mean.dim": [normal(4, 50_000, dtype=bfloat16), [1]],
    "grid_sampler_2d": [normal(1, 2, 200, 200, dtype=bfloat16), GRID, 0, 0, False],
    "floor_divide": [
        normal(999, dtype=bfloat16) * bfloat16(90),
        normal(999, dtype=bfloat16, seed=1),
    ],
}


@pytest.mark.parametrize("name", LONG_CALLS)
def test_pytorch_as_the_judge_excuses_no_wrong_value(torch, name):
    op, arguments = CATALOG.resolve(name, LONG_CALLS[name], {})
    right = get_backend("reference").run(op, arguments)

    def status(factor):
        kernel = Kernel(lambda *_: (right.astype(float) * factor).astype(right.dtype))
        return Trial(kernel, load_impl("torch")).attempt(op, Case(arguments)).status

    assert [status(1), status(0.9), status(0)] == [Status.PASSED, Status.WRONG, Status.WRONG]


@pytest.mark.parametrize("name", ["grid_sampler_2d", "floor_divide"])
def test_a_documented_difference_explains_only_its_own_errors(torch, monkeypatch, name):
    args = LONG_CALLS[name]
    args = [args[0][..., :12, :12], *args[1:]] if args[0].ndim == 4 else args
    (op, arguments), peer = CATALOG.resolve(name, args, {}), load_impl("torch")
    assert not Trial(peer).attempt(op, Case(arguments)).failed
    sound = peer.call
    monkeypatch.setattr(peer, "call", lambda *call: np.zeros_like(sound(*call)))
    assert Trial(peer).attempt(op, Case(arguments)).status is Status.WRONG


def test_a_reference_out_of_memory_is_no_fault_of_the_kernel(monkeypatch):
    def exhausted(*_):
        raise MemoryError

    references.find("aten::neg")
    monkeypatch.setitem(references.REFERENCES, "aten::neg", references.Reference(exhausted))
    with pytest.raises(BadInput, match="needs more than the available memory"):
        Trial(Kernel(np.negative)).attempt(CATALOG.op("neg"), Case({"self": f32(1)}))


@pytest.fixture
def opforge(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("k.py").write_text(
        "import numpy as np\n"
        "def zero(x, *_, **__): return np.zeros((), x.dtype)\n"
        "def near(x): return -x * np.float32(1.001)\n"
        "def rand(size, **_): return np.random.default_rng().random(size, np.float32)\n"
    )

    def call(line):
        status = main(shlex.split(line))
        return status, capsys.readouterr().out

    return call


CANCELS = "run sum.dim_IntList @1e8,1,-1e8 0"


def test_inconclusive_is_exit_0_from_run_and_3_with_expect(opforge):
    status, out = opforge(f"{CANCELS} --impl k.py:zero")
    assert status == 0 and out.splitlines()[-1].startswith("inconclusive sum.dim_IntList on k.py")
    report = json.loads(opforge(f"{CANCELS} --impl k.py:zero --json")[1])
    assert report["status"] == "inconclusive" and "zeros" in report["inconclusive_because"]
    np.save("y.npy", np.float32(0))
    assert opforge(f"{CANCELS} --backend reference --expect y.npy")[0] == 3
    assert opforge(f"{CANCELS} --backend reference --expect y.npy --atol 2")[0] == 0
    assert opforge(f"{CANCELS} --backend reference --expect y.npy --atol 0.5")[0] == 1


def test_tolerances_are_obeyed_against_the_reference(opforge):
    near = "run neg f32@4 --impl k.py:near"
    assert opforge(near)[0] == 1
    status, out = opforge(f"{near} --rtol 0.01")
    assert status == 0 and "largest error 0.004, allowed 0.04" in out
    assert opforge(f"{near} --rtol 0.0001")[0] == 1
    assert opforge(f"{CANCELS} --impl k.py:zero --atol 0.5")[0] == 1


def test_a_check_of_nothing_but_inconclusive_calls_is_exit_3(opforge):
    status, out = opforge(
        "check rand --impl k.py:rand --valid-only --dtype f32 --count 5 -j1 --json"
    )
    report = json.loads(out)
    assert (status, report["compared"], report["inconclusive"]) == (3, 0, 5)
    assert report["checks"][0]["status"] == "inconclusive"


def test_an_entry_that_takes_only_empty_calls_is_inconclusive(opforge):
    Path("empty.yaml").write_text("""
ops:
  acme::half:
    args: "x: Float[N, D]"
    rules: |
      out = new([N, 2 * D], x.dtype)
      nothing = slice(x, 1, 0, 0, 1)
    map: out = nothing
    reference: empty.py:half
""")
    Path("empty.py").write_text("import numpy as np\ndef half(x): return np.tile(x, 2)\n")
    status, out = opforge(
        "check half --registry empty.yaml --valid-only --dtype f32 --count 26 -j1 --json"
    )
    assert status == 3 and "every result was empty" in out


@pytest.mark.parametrize(("backend", "is_ok"), [("stablehlo", True), ("vulkan", False)])
def test_only_stablehlo_may_pool_the_later_of_two_zeros(backend, is_ok):
    kernel = Kernel(lambda *_, **__: (np.zeros((1, 1, 1), "f4"), np.zeros((1, 1, 1), "i8")))
    kernel.name = backend
    call = CATALOG.resolve("max_pool2d_with_indices", (np.array([[[-0.0, 0.0]]], "f4"), [1, 2]), {})
    assert verify(*call, kernel).comparison.ok == is_ok


@pytest.mark.parametrize(
    ("formula", "reference", "is_ok"),
    [
        ("log(1 + exp(x))", "np.logaddexp(0, x)", False),
        ("log(1 + exp(x))", "np.log(1 + np.exp(x))", True),
        ("exp(exp(x)) - 1", "np.expm1(np.exp(x))", False),
        ("exp(exp(x)) - 1", "np.exp(np.exp(x)) - 1", True),
        ("1 + tanh(x)", "2 / (1 + np.exp(-2 * x))", True),
    ],
)
def test_a_formula_may_skip_log1p_and_expm1_only_if_its_reference_does(
    tmp_path, formula, reference, is_ok
):
    (tmp_path / "soft.py").write_text(f"import numpy as np\ndef soft(x): return {reference}\n")
    (tmp_path / "ops.yaml").write_text(f"""
ops:
  acme::soft:
    args: "x: Float"
    rules: out = new(x.shape, x.dtype)
    map: out = {formula}
    reference: soft.py:soft
""")
    x = np.linspace(-60, 2, 5000, dtype="f4")
    call = load_catalog(tmp_path / "ops.yaml").resolve("soft", (x,), {})
    assert verify(*call, get_backend("portable")).comparison.ok == is_ok


USERS = load_catalog(Path(__file__).parents[1] / "benchmarks" / "mutations" / "users" / "ops.yaml")


def test_a_cancellation_is_allowed_for_by_the_size_of_a_sliced_operand():
    gate = np.linspace(-5.5, -4, 2000, dtype="f4")
    call = USERS.resolve("geglu", (np.concatenate([gate, np.full_like(gate, 290)]),), {})
    assert not verify(*call, get_backend("portable")).comparison.failed


def test_a_float64_reference_may_sum_in_one_chain():
    x, weight = (np.broadcast_to(-0.1, (rows, 65537)) for rows in (1, 3))
    call = USERS.resolve("linear_silu", (x, weight, np.ones(3)), {})
    exact = np.full((1, 3), 656.37)
    assert verify(*call, Kernel(lambda *_: exact)).comparison.ok
    assert verify(*call, Kernel(lambda *_: exact * (1 + 1e-10))).comparison.failed
