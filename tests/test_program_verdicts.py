"""The verdict on a whole program or model passes right results, and never wrong ones."""

import json
import textwrap
import warnings
from dataclasses import replace

import numpy as np
import pytest
from registries import write
from small_models import BUILDERS

import opforge
from opforge.checker.verdict.model.results import compare_results, effects, random_input
from opforge.cli.main import main
from opforge.core.arrays import NUMPY_DTYPES
from opforge.runner.backends import get_backend
from opforge.runner.catalog import load_catalog
from opforge.runner.frontends.ops_file import parse_program

FLOATS = ["float64", "float32", "float16", "bfloat16"]
PROGRAMS = {
    "perceptron": """
        def main(x: T[8, 64], v: T[64, 96], w: T[96, 32]):
            h = gelu(mul(mm(x, v), 0.125))
            n, mean, rstd = native_layer_norm(mm(h, w), [32], None, None, 1e-5)
            return n, rstd, _softmax(n, -1, False)
    """,
    "rms_norm": """
        def main(x: T[4, 256], weight: T[256]):
            scale = rsqrt(add(mean.dim(mul(x, x), [-1], True), 1e-6))
            return mul(mul(x, scale), weight)
    """,
    "masked_attention": """
        def main(q: T[12, 16], k: T[16, 12], v: T[12, 16]):
            keep = tril(ones([12, 12], dtype=T))
            scores = add(mul(mm(q, k), 0.25), mul(rsub(keep, 1), LOWEST))
            return mm(_softmax(scores, -1, False), v), scores
    """,
    "loss": """
        def main(x: T[16, 32], w: T[32, 10]):
            return mean(_log_softmax(mul(mm(x, w), 0.2), -1, False))
    """,
    "tiny_values": """
        def main(x: T[8, 32], w: T[32, 32]):
            return mul(relu(mm(tanh(x), w)), 0.001)
    """,
    "written_input": """
        def main(x: T[6, 16], total: T[16]):
            copy_(total, add(total, sum(exp(x), [0])))
            return sigmoid(x)
    """,
}


def parsed(text, dtype="float32", seed=0):
    lowest = -65504.0 if dtype == "float16" else -3.38e38
    text = textwrap.dedent(text).replace("T", dtype).replace(f"{dtype}rue", "True")
    text = text.replace(f"LOWES{dtype}", repr(lowest))
    program = parse_program(text, "a.ops", load_catalog())
    return program, random_input(program, np.random.default_rng(seed))


def on_cpu(program, inputs):
    return effects(program, get_backend("cpu"), inputs)


def times(array, factor):
    return np.asarray(array.astype(np.float64) * factor).astype(array.dtype)


def in_float64(text, inputs, dtype):
    """Rounded once, at the end, as a kernel that fuses everything may."""
    lowest = "-65504.0" if dtype == "float16" else "-3.38e38"
    program, _ = parsed(text.replace("LOWEST", lowest), "float64")
    wide = effects(program, get_backend("reference"), [x.astype(np.float64) for x in inputs])
    with np.errstate(over="ignore"):
        return [x.astype(NUMPY_DTYPES[dtype]) for x in wide]


def assert_only_right_results_pass(program, inputs, ours, others):
    assert compare_results(program, inputs, ours).ok
    assert compare_results(program, inputs, others).ok
    assert compare_results(program, inputs, ours, expected=others).ok
    for at, result in enumerate(others):
        for factor in (0, 0.9):
            wrong = [*others[:at], times(result, factor), *others[at + 1 :]]
            assert compare_results(program, inputs, wrong).failed, (at, factor)
            assert compare_results(program, inputs, ours, expected=wrong).failed, (at, factor)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_fails_on_zeros_and_on_results_a_tenth_too_small(name, dtype):
    program, inputs = parsed(PROGRAMS[name], dtype)
    fused = in_float64(PROGRAMS[name], inputs, dtype)
    assert_only_right_results_pass(program, inputs, on_cpu(program, inputs), fused)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", BUILDERS)
def test_so_does_a_model_and_eager_pytorch_passes(name, dtype, tmp_path):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module, example = (each.to(getattr(torch, dtype)) for each in BUILDERS[name](torch))
    with warnings.catch_warnings(action="ignore"):
        exported = torch.export.export(module.eval(), (example,)).run_decompositions()
        torch.export.save(exported, tmp_path / "net.pt2")
    x, eager = (
        each.detach().double().numpy().astype(NUMPY_DTYPES[dtype])
        for each in (example, module(example))
    )
    net = opforge.program(tmp_path / "net.pt2")
    assert_only_right_results_pass(net.model.program().program, [x], [net(x)], [eager])


def test_a_mask_hides_no_error_in_the_scores_beside_it():
    program, inputs = parsed(PROGRAMS["masked_attention"])
    out, scores = on_cpu(program, inputs)
    scores[1, 0] *= 1.01
    assert (
        "scores[1,0]" in compare_results(program, inputs, [out, scores], ["out", "scores"]).problem
    )


def test_a_right_float32_model_needs_no_probe_whatever_its_outliers(monkeypatch):
    text = "def main(x: T[8, 64], w: T[64, 32], gain: T[32]):\n    return mul(mm(x, w), gain)"
    program, (x, w, gain) = parsed(text)
    gain[:2], gain[2] = 1e-30, 1e30
    weights = dict(zip(program.inputs[1:], (w, gain), strict=True))
    model = replace(program, inputs=program.inputs[:1], constants=weights)
    (got,) = on_cpu(model, [x])
    wrong = got.copy()
    wrong[:, 3] *= 1.01
    assert compare_results(model, [x], [wrong]).failed
    monkeypatch.delattr("opforge.checker.verdict.model.results.probe")
    verdict = compare_results(model, [x], [np.nextafter(got, np.float32(0))])
    assert verdict.ok and verdict.largest_error > 0


def test_errors_too_small_for_any_element_fail_over_the_whole_tensor():
    text = """
        def main(x: T[64, 128], v: T[128, 128], w: T[128, 128]):
            return mm(tanh(mul(mm(x, v), 0.1)), w)
    """
    program, inputs = parsed(text, "bfloat16")
    (right,) = in_float64(text, inputs, "float64")
    signs = np.random.default_rng(0).choice([-1, 1], right.shape)

    def problem(wrong):
        return compare_results(program, inputs, [wrong.astype(inputs[0].dtype)]).problem

    assert problem(right) is None
    assert "off in scale" in problem(right * 0.99)
    assert "off on average" in problem(right + 0.04)
    assert "RMS error" in problem(right + 0.07 * signs)


def test_a_result_that_is_all_rounding_error_is_inconclusive(tmp_path, capsys, monkeypatch):
    text = """
        def main(x: T[64]):
            return sub(add(mul(x, 0.01), 100), 100)
    """
    program, inputs = parsed(text, "bfloat16")
    right = in_float64(text, inputs, "bfloat16")
    for got, expected in ((right, None), (right, [times(right[0], 0)])):
        verdict = compare_results(program, inputs, got, expected=expected)
        assert not verdict.ok and not verdict.failed and "would pass" in verdict.doubt
    assert compare_results(program, inputs, [right[0] + right[0].dtype.type(50)]).failed


def test_an_overflow_excuses_only_what_it_can_cause():
    program, (x,) = parsed("def main(x: T[32]):\n    return div(mul(x, x), 1000)", "float16")
    x[3] = 1000
    (got,) = on_cpu(program, [x])

    def with_element(at, value):
        changed = got.copy()
        changed[at] = value
        return compare_results(program, [x], [changed])

    assert np.isinf(got[3]) and with_element(3, 1000).ok
    assert not with_element(3, 7).ok
    assert with_element(3, np.nan).failed and with_element(3, -np.inf).failed
    assert with_element(4, np.inf).failed and with_element(4, 7).failed


CLOSE = """
    def main(x: T[3, 6]):
        scores = mul(exp(x), 3)
        values, indices = topk(scores, 2)
        return view_copy(argmax(scores, 1), [3, 1]), indices, sum(gt(scores, 8.15), [1])
"""


@pytest.mark.parametrize(
    ("result", "place", "value", "is_right"),
    [
        (0, (0, 0), 1, True),
        (0, (0, 0), 4, True),
        (0, (0, 0), 2, False),  # between the two close ones
        (0, (0, 0), 6, False),
        (0, (1, 0), 4, False),  # the runner-up, but not close
        (1, 0, [1, 4], True),
        (1, 0, [4, 1], True),
        (1, 0, [4, 4], False),
        (1, 1, [4, 5], False),
        (2, 0, 1, True),
        (2, 0, 3, False),
        (2, 1, 1, False),
    ],
)
def test_a_close_call_may_go_either_way_but_not_any_way(result, place, value, is_right):
    program, (x,) = parsed(CLOSE, "float16")
    x[...] = [[0, 1, 0, -1, 0.9995, 0], [0, 0.1, 0.2, 0.3, 2, 3], [3, 2, 0, 0, 0, 0]]
    got = on_cpu(program, [x])
    got[result][place] = value
    verdict = compare_results(program, [x], got)
    assert verdict.ok if is_right else verdict.failed


def test_floats_that_follow_a_close_call_may_follow_either_side():
    text = "def main(x: T[64]):\n    return where(gt(mul(exp(x), 3), 8.14), x, neg(x))"
    program, (x,) = parsed(text, "float16")
    x[:2] = 1, 2
    (got,) = on_cpu(program, [x])
    got[0] *= -1
    assert compare_results(program, [x], [got]).ok
    got[1] *= -1
    assert compare_results(program, [x], [got]).failed


def test_an_empty_tensor_is_compared_where_it_was_overwritten():
    text = """
        def main(x: T[2, 4]):
            half = slice_scatter(empty([4, 4]), exp(x), 0, 0, 2)
            return mul(half, 2), sum(slice_scatter(half, x, 0, 2, 4), [0]), gt(half, 1)
    """
    program, inputs = parsed(text)
    got = on_cpu(program, inputs)
    got[0][2:], got[2][2:] = np.nan, True
    assert compare_results(program, inputs, got).ok
    for at, place in enumerate([(1, 3), 0, (0, 0)]):
        wrong = [x.copy() for x in got]
        wrong[at][place] = not wrong[at][place]
        assert compare_results(program, inputs, wrong).failed


def test_padding_that_fills_an_empty_tensor_is_compared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = """
        def main(x: f32[4]):
            middle = slice_scatter(empty([5]), x, 0, 1, 5)
            return exp(slice_scatter(middle, slice_copy(middle, 0, 4), 0, 0, 1))
    """
    words = ["run", str(write(tmp_path, text, "a.ops")), "@1.0,2,3,4", "--expect", "y.npy"]
    for first, status in ((4, 0), (1, 1), (np.nan, 1)):
        np.save("y.npy", np.exp(np.array([first, 1, 2, 3, 4], np.float32)))
        assert main(words) == main([*words, "--rtol", "1e-5"]) == status


def test_tolerances_pass_over_the_undefined_part_of_a_result(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = """
        def main(x: f32[2]):
            return slice_scatter(empty([3]), x, 0, 1, 3)
    """
    words = ["run", str(write(tmp_path, text, "a.ops")), "@1.0,2", "--expect", "y.npy"]
    for last, status in ((2, 0), (3, 1)):
        np.save("y.npy", np.float32([-12345, 1, last]))
        assert main([*words, "--atol", "0.1"]) == status


def test_saved_results_of_an_op_with_no_reference_are_allowed_rounding(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    registry = """
        ops:
          acme::twice:
            args: "x: Float"
            rules: out = new(x.shape, x.dtype)
            map: out = x * 2
    """
    write(tmp_path, "def main(x: f32[32, 512]):\n    return sum(acme.twice(x), [1])", "a.ops")
    x = np.random.default_rng(0).standard_normal((32, 512), np.float32)
    x[:, -1] -= x.sum(1) * (np.arange(32) % 2)  # every other sum cancels
    np.save("x.npy", x)
    words = ["run", "a.ops", "x.npy", "--registry", str(write(tmp_path, registry))]
    for factor, status in ((1, 0), (0.9, 1), (0, 1)):
        np.save("y.npy", factor * np.cumsum(2 * x, 1)[:, -1])
        assert main([*words, "--expect", "y.npy"]) == status


def test_check_counts_an_inconclusive_whole_apart(tmp_path, capsys):
    text = """
        def main(x: f32[64, 512], w: f32[512, 64]):
            y = mm(x, w)
            return sub(y, permute_copy(mm(t_copy(flip(w, [0])), t_copy(flip(x, [1]))), [1, 0]))
    """
    words = ["check", str(write(tmp_path, text, "a.ops"))]
    assert main([*words, "--json"]) == 0
    (check,) = json.loads(capsys.readouterr().out)["checks"]
    assert check["whole"]["status"] == "inconclusive" and check["passed"] > 0
    assert main(words) == 0
    assert "the whole run is inconclusive: rounding moves" in capsys.readouterr().out


def test_check_exits_3_when_everything_is_inconclusive(tmp_path, capsys):
    text = "def main(x: f32[1, 3]):\n    return mm(x, ones([3, 1]))"
    words = ["check", str(write(tmp_path, text, "a.ops")), "mm", "x=@[[1e9,1,-1e9]]"]
    assert main(words) == 3
    assert "inconclusive main on cpu: 0 of 1 step match" in capsys.readouterr().out
    assert main([*words, "--json"]) == 3
    report = json.loads(capsys.readouterr().out)
    assert report["status"] == "inconclusive" and report["checks"][0]["inconclusive"] == 1
