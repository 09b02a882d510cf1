"""The references against answers worked out on paper or with plain loops."""

import ast
import itertools
import math
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

from opforge.runner import references
from opforge.runner.arrays import NUMPY_DTYPES
from opforge.runner.catalog import load_catalog
from opforge.runner.references import find, number_tensor
from opforge.runner.references.numbers import convert, promote
from opforge.runner.references.table import REFERENCES, reference

FOLDER = Path(references.__file__).parent
REMAP = "fbgemm::remap_indices_update_utils"


def call(name, *args, **kwargs):
    with np.errstate(all="ignore"):
        return find(name if "::" in name else f"aten::{name}").function(*args, **kwargs)


def same(got, values, dtype):
    assert_array_equal(got, np.array(values, dtype), strict=True)


def test_every_op_has_a_reference_and_every_reference_an_op():
    assert find("aten::no_such_op") is None
    assert set(REFERENCES) == set(load_catalog().names)


def test_references_import_nothing_else_of_the_project():
    for path in FOLDER.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.level <= 1, path
                assert not (node.module or "").startswith(("opforge", "torch")), path
            elif isinstance(node, ast.Import):
                assert not any(a.name.startswith(("opforge", "torch")) for a in node.names), path


def test_every_module_with_references_is_a_topic():
    modules = {path.stem for path in FOLDER.glob("*.py") if "\n@reference(" in path.read_text()}
    assert modules == set(references.TOPICS)


def test_a_second_reference_for_an_op_is_refused():
    find("aten::tanh")
    with pytest.raises(ValueError, match="aten::tanh has two references"):
        reference("tanh")(np.tanh)


def test_promotion_is_pytorchs(torch):
    operands = [(number, number) for number in (True, 3, 2.5)] + [
        (np.zeros(shape, dtype), torch.zeros(shape, dtype=getattr(torch, name)))
        for name, dtype in NUMPY_DTYPES.items()
        for shape in [(), (2,)]
    ]
    for (a, torch_a), (b, torch_b) in itertools.product(operands, repeat=2):
        assert f"torch.{promote(a, b)}" == str(torch.result_type(torch_a, torch_b)), (a, b)


def test_a_number_keeps_its_exact_value_but_does_not_widen_the_result():
    tenth = number_tensor(0.1)
    assert (tenth.shape, tenth.dtype) == ((), np.float32)
    same(call("mul.Tensor", np.ones(1), tenth), [0.1], np.float64)
    same(call("mul.Tensor", np.ones((), np.float16), tenth), 0.1, np.float16)
    same(call("mul.Tensor", np.ones(1, np.int8), tenth), [0.1], np.float32)
    assert (np.ones(1) * tenth)[0] == np.where([True], tenth, np.ones(1))[0] == 0.1


def test_a_number_beyond_float16_is_not_rounded_before_it_is_used():
    same(call("mul.Scalar", np.array([2.0**-10], np.float16), 2.0**20), [1024], np.float16)


def test_a_comparison_rounds_its_number():
    same(call("eq.Scalar", np.array([0.1], bfloat16), 0.1), [True], bool)


def test_integers_are_exact_and_wrap():
    big = np.array([2**62 + 1], np.int64)
    same(call("add.Tensor", big, big, alpha=1), [-(2**63) + 2], np.int64)
    same(call("mm", big[None], np.ones((1, 1), np.int64)), [[2**62 + 1]], np.int64)
    same(call("sum.dim_IntList", np.full(3, 100, np.int8), None, False, dtype=None), 300, np.int64)
    same(call("arange.start_step", 2**62, 2**62 + 2, 1, dtype=None), [2**62, 2**62 + 1], np.int64)


def test_floats_become_integers_towards_zero_and_saturate():
    floats = np.array([-1.9, 1.9, np.nan, 1e30, -np.inf])
    same(convert(floats, np.dtype(np.int64)), [-1, 1, 0, 2**63 - 1, -(2**63)], np.int64)


def test_sums_do_not_lose_small_terms():
    terms = np.array([2.0**24, 1, 1, -(2.0**24)], np.float32)
    same(call("sum.dim_IntList", terms, [], False, dtype=None), 2, np.float32)


@pytest.mark.parametrize(
    ("approximate", "at_one", "at_minus_ten"),
    [("none", 0.8413447460685429, -7.6198530e-23), ("tanh", 0.8411919906082768, -1.2040924e-37)],
)
def test_gelu_keeps_its_digits_in_the_tail(approximate, at_one, at_minus_ten):
    got = call("gelu", np.array([1.0, -10.0]), approximate=approximate)
    assert_allclose(got, [at_one, at_minus_ten], rtol=1e-7)


def test_softmax_of_huge_and_masked_entries():
    rows = np.array([[1e30, 1e30], [-np.inf, 0], [-np.inf, -np.inf]], np.float32)
    same(call("_softmax", rows, -1, False), [[0.5, 0.5], [0, 1], [np.nan, np.nan]], np.float32)


def test_addmm_does_not_read_a_term_whose_factor_is_zero():
    nan, two = np.full((1, 1), np.nan), np.full((1, 1), 2.0)
    same(call("addmm", nan, two, two, beta=0, alpha=3), [[12]], np.float64)
    same(call("addmm", two, nan, two, beta=3, alpha=0), [[6]], np.float64)


def test_split_broadcasts_and_converts_into_the_buffers():
    out = [np.zeros((2, 4), np.float32), np.zeros((2, 2), np.int32)]
    got = call("split_with_sizes_copy.out", np.arange(6).reshape(2, 3), [1, 2], -1, out=out)
    assert got[0] is out[0] and got[1] is out[1]
    same(out[0], [[0, 0, 0, 0], [3, 3, 3, 3]], np.float32)
    same(out[1], [[1, 2], [4, 5]], np.int32)


def convolve_by_loops(x, weight, stride, padding, dilation, transposed, groups, shape):
    out = np.zeros(shape, np.int64)
    small, large = (x, out) if transposed else (out, x)
    for n, a, *position in np.ndindex(small.shape):
        for b, *tap in np.ndindex(weight.shape[1:]):
            at = np.multiply(position, stride) - padding + np.multiply(tap, dilation)
            if (at >= 0).all() and (at < large.shape[2:]).all():
                here = (n, a, *position)
                there = (n, a // (len(weight) // groups) * weight.shape[1] + b, *at)
                source, target = (here, there) if transposed else (there, here)
                out[target] += weight[a, b, *tap] * x[source]
    return out


@pytest.mark.parametrize(
    ("image", "kernel", "geometry", "groups", "shape"),
    [
        ((2, 3, 7), (2, 3, 3), ([2], [1], [1], False, [0]), 1, (2, 2, 4)),
        ((1, 4, 5, 6), (6, 2, 2, 3), ([1, 2], [2, 0], [2, 1], False, [0]), 2, (1, 6, 7, 2)),
        ((1, 3, 4, 4), (3, 1, 3, 3), ([1], [1], [1], False, [0]), 3, (1, 3, 4, 4)),
        ((1, 4, 3, 2), (4, 3, 2, 3), ([2, 3], [1, 0], [1, 2], True, [1, 2]), 2, (1, 6, 5, 10)),
        ((1, 1, 2, 2, 2), (1, 2, 2, 1, 2), ([2], [0], [1], True, [0]), 1, (1, 2, 4, 3, 4)),
    ],
)
def test_convolution_equals_plain_loops(image, kernel, geometry, groups, shape):
    rng = np.random.default_rng(0)
    x, weight, bias = (rng.integers(-9, 10, size) for size in (image, kernel, shape[1]))
    expected = convolve_by_loops(x, weight, *geometry[:4], groups, shape)
    expected += bias.reshape(-1, *[1] * (len(shape) - 2))
    same(call("convolution", x, weight, bias, *geometry, groups), expected, np.int64)


def remap_calls(count):
    return [find(REMAP).sample(np.random.default_rng(seed)) for seed in range(count)]


def remap_by_loops(a):
    values, row_util = a["values"].tolist(), a["row_util"].copy()
    if len(a["buffer_offsets"]) <= 1 or not values:
        return values, row_util
    due = a["iter"] < 10 or a["iter"] in (18, 37, 56, 75, 94) or a["iter"] % 39 == 38
    for f, (start, count) in enumerate(
        zip(a["feature_offsets"], a["feature_lengths"], strict=True)
    ):
        if count == 0:
            continue
        base = a["buffer_offsets"][a["buffer_idx"][f]]
        if due if a["update_util"] is None else a["update_util"]:
            full = a["full_values_list"]
            for v, uses in Counter(full[f] if full else values[start : start + count]).items():
                row_util[base + v] += np.float32(uses)
        for i in range(start, start + count):
            values[i] = a["address_lookup"][base + values[i]]
    return values, row_util


def test_remap_equals_plain_loops():
    for arguments in remap_calls(200):
        values, row_util = remap_by_loops(arguments)
        assert call(REMAP, **arguments) is arguments["values"]
        assert arguments["values"].tolist() == values
        same(arguments["row_util"], row_util, np.float32)


def test_remap_samples_are_valid_and_varied():
    op, seen = load_catalog().op(REMAP), Counter()
    for a in remap_calls(200):
        op.plan(a)
        live = a["feature_lengths"] > 0
        traits = {
            "int32": a["values"].dtype == np.int32,
            "int64": a["values"].dtype == np.int64,
            "junk in an empty feature": (a["buffer_idx"][~live] < 0).any(),
            "unordered": (np.diff(a["feature_offsets"][live]) < 0).any(),
            "shared table": len(set(a["buffer_idx"][live])) < live.sum(),
            "full values": a["full_values_list"] is not None,
            "gap": a["feature_lengths"].sum() < a["values"].size,
            "no tables": a["buffer_offsets"].size <= 1,
            "no values": a["values"].size == 0,
        }
        seen.update({trait: int(present) for trait, present in traits.items()})
    assert min(seen.values()) >= 2, seen
    assert seen["no tables"] + seen["no values"] < 40


def test_layer_norm_returns_its_statistics_in_the_dtype_of_its_parameters():
    x, weight = np.array([[1, 3]], np.float16), np.array([2, 4], np.float32)
    out, mean, rstd = call("native_layer_norm", x, [2], weight, None, 3.0)
    same(out, [[-1, 2]], np.float16)
    same(mean, [[2]], np.float32)
    same(rstd, [[1 / math.sqrt(1 + 3)]], np.float32)
