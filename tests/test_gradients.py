"""Gradients that are derived from an entry, or given by its `backward`."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opforge
from opforge.cli.main import main
from opforge.core.errors import SourceError, Unsupported
from opforge.generator.analyze import analyze
from opforge.generator.derive import derive

TRIALS = Path(__file__).with_name("gradient_ops.yaml")
EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(scope="module")
def trials():
    return opforge.load(TRIALS)


def registry(folder, *lines, args="x: Float, w: Float", body="map: out = x * w"):
    keys = [f'args: "{args}"', "rules: out = new(x.shape, x.dtype)", body, *lines]
    path = folder / "ops.yaml"
    path.write_text("ops:\n  own::op:\n" + "".join(f"    {key}\n" for key in keys))
    return path


def require_right(ops, names, count):
    report = ops.check(names, gradients=True, dtypes="f32", backend="portable", count=count)
    assert report.ok and all(check.compared for check in report.checks), report


def test_formulas_agree_with_finite_differences(trials):
    require_right(trials, ["functions", "affine_relu", "statistics"], 10)


@pytest.mark.slow
def test_products_nests_and_steps_agree_with_finite_differences(trials):
    require_right(trials, ["linear_tanh", "overwrites", "rnn", "gated"], 12)
    examples = opforge.load(EXAMPLES / "kernels.yaml")
    require_right(examples, ["embedding_bag", "linear_recurrence"], 4)


def test_every_example_has_one_unless_it_writes_in_place():
    for path in (EXAMPLES / "ops.yaml", EXAMPLES / "kernels.yaml"):
        names = re.findall(r"(?m)^  (acme::\w+):", path.read_text())
        reasons = derive(path, names).reasons
        assert reasons == dict.fromkeys(
            {"acme::update_cache_"} & {*names}, "it writes an argument in place"
        )


def test_a_rows_maximum_is_not_found_again_for_each_element():
    text = derive(EXAMPLES / "kernels.yaml", ["acme::cross_entropy"]).text
    assert text.count("MAX(") == text.count("] = MAX(") == 1


def test_kinks_ties_and_overflow():
    x, ones = np.float32([-200, -1, 0, 200]), np.ones(4, np.float32)
    gate, up = opforge.load(EXAMPLES / "ops.yaml").call(
        "swiglu_vjp", ones, x, ones, backend="portable"
    )
    assert_allclose(gate, [0, 0.07232949, 0.5, 1], rtol=1e-5)
    assert_allclose(up, [0, -0.26894142, 0, 200], rtol=1e-6)
    assert_array_equal(opforge.call("relu_vjp", ones, x, backend="portable"), [0, 0, 0, 1])
    assert not opforge.call("detach_copy_vjp", ones, x, backend="portable").any()


@pytest.mark.parametrize("name", ["normalized", "normalized_by_index"])
def test_the_loser_of_a_max_does_no_harm(trials, name):
    x = np.float32([[0, 0], [3, 4]])
    found = trials.call(f"{name}_vjp", np.ones_like(x), x, backend="portable")
    assert_allclose(found, [[100, 100], [0.032, -0.024]], rtol=1e-5)


def test_a_nan_keeps_its_gradient_and_elu_is_smooth(trials):
    x, ones = np.float32([[0, 0], [np.nan, 1]]), np.ones((2, 2), np.float32)
    found = trials.call("kinks_vjp", ones, ones[0] * 10, x, ones, backend="portable")
    assert_array_equal(found[0], [[1, 1], [np.nan, 1]])
    found = trials.call("kinks_vjp", ones, ones[0] * 10, ones, x, backend="portable")
    assert_array_equal(found[1], [[5, 5], [10, 0]])
    assert opforge.call("relu_vjp", ones, x, backend="portable").tolist() == [[0, 0], [1, 1]]


def test_a_wrong_gradient_fails_and_can_be_rerun(capsys, trials):
    x = np.float32([0.3, 1.7])
    assert_array_equal(trials.call("round_through_vjp", x, x + 1, backend="portable"), x)
    words = ["check", "round_through_vjp", "--registry", str(TRIALS), "--backend", "portable"]
    assert main([*words, "--dtype", "f32", "--count", "2"]) == 1
    printed = capsys.readouterr().out
    assert "the gradient of x is wrong" in printed and "finite differences give 0," in printed
    assert main(re.search(r"rerun: opforge (.*)", printed)[1].split()) == 1


def test_a_gradient_that_is_one_percent_off_fails(tmp_path):
    (tmp_path / "reference.py").write_text("def op(x):\n    return 2 * x\n")
    keys = "backward: grad_x = mul.Scalar(grad_out, 2.02)", "reference: reference.py:op"
    ops = opforge.load(registry(tmp_path, *keys, args="x: Float", body="map: out = 2 * x"))
    assert ops.check("op", gradients=True, dtypes="f32", backend="portable", count=3).failed


def test_show_prints_the_gradient_or_says_why_there_is_none(capsys):
    assert main(["show", "cubed", "--registry", str(TRIALS), "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert "trial::cubed_vjp:" in shown["gradient"] and "out = cubed(x)" in shown["gradient"]
    assert main(["show", "copy_"]) == 0
    assert "no gradient: it writes an argument in place" in capsys.readouterr().out
    with pytest.raises(Unsupported, match="cat has no gradient: it takes a list of tensors"):
        opforge.call("cat_vjp")


def test_a_step_with_no_gradient_is_named(tmp_path):
    path = registry(tmp_path, body="compose: out = mul(topk(x, 2)[0], w)")
    assert derive(path, ["own::op"]).reasons["own::op"].startswith("its step topk has none: it has")


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("grad_x = mull(grad_out, w)", r"ops.yaml:6:24: own::op: there is no op 'mull'"),
        ("gradx = mul(grad_out, w)", r"ops.yaml:6:15: .*no step gives a gradient.*'grad_x'\?"),
    ],
)
def test_a_mistake_in_backward_is_reported_at_its_place(tmp_path, steps, message):
    with pytest.raises(SourceError, match=message):
        analyze(registry(tmp_path, f"backward: {steps}"))
