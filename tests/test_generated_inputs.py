"""The default calls have the inputs on which real kernels go wrong."""

import functools
from pathlib import Path

import feature_pairs
import numpy as np
import pytest

from opforge.checker.cases.sequence import valid_call
from opforge.checker.runs.in_process import DEFAULT_COUNT
from opforge.checker.verdict.verify import verify
from opforge.runner.backends import Backend
from opforge.runner.catalog import load_catalog

CATALOG = load_catalog(Path(__file__).parents[1] / "examples" / "ops.yaml")
ALWAYS_MET = (
    "dtype x long ordinary row",
    "special run x direction",
    "additive mask x long row",
    "bool mask x long row",
)


@functools.cache
def calls_of(name, seed=0, dtype=None, catalog=CATALOG):
    return [valid_call(catalog.op(name), seed, index, dtype) for index in range(DEFAULT_COUNT)]


@pytest.mark.parametrize(
    "name", ["_softmax", "sum.dim_IntList", "where.self", "mm", "acme::rms_norm", "acme::swiglu"]
)
def test_the_default_calls_meet_the_pairs_of_features(name):
    op = CATALOG.op(name)
    met, wanted = feature_pairs.met(op, 0), feature_pairs.wanted(op)
    missed = {table: pairs - met.get(table, set()) for table, pairs in wanted.items()}
    assert [pair for table in ALWAYS_MET for pair in missed[table]] == []
    assert sum(map(len, missed.values())) <= 0.03 * sum(map(len, wanted.values()))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["expand_copy", "broadcast_to"])
def test_a_kept_size_comes_beside_a_new_leading_dim(name, seed):
    assert any(
        -1 in call["size"] and len(call["size"]) > np.ndim(call["self"]) and np.size(call["self"])
        for call in calls_of(name, seed)
    )


class Kernel(Backend):
    def __init__(self, function):
        super().__init__("kernel")
        self.function = function

    def run(self, op, arguments):
        (planned,) = op.plan(arguments).outputs
        with np.errstate(all="ignore"):
            result = self.function(*arguments.values())
            return np.array(result).astype(planned.dtype).reshape(planned.shape)


def is_caught(name, function, calls):
    """As someone else's code, which gets the wider bounds."""
    op, kernel = CATALOG.op(name), Kernel(function)
    return any(not verify(op, call, kernel, external=True).comparison.ok for call in calls)


def softmax_by_blocks(block, guarded):
    """Normalises each block by itself and then weighs the blocks, as a split-row kernel does."""

    def softmax(x, dim, half_to_float):
        rows = np.atleast_1d(x).astype(np.float64).swapaxes(dim, -1)
        if not rows.size:
            return x
        starts = np.arange(0, rows.shape[-1], block)
        peaks = np.maximum.reduceat(rows, starts, -1)
        shifts = np.where(np.isneginf(peaks), 0, peaks) if guarded else peaks
        which = np.arange(rows.shape[-1]) // block
        weights = np.exp(peaks - peaks.max(-1, keepdims=True))
        terms = np.exp(rows - shifts[..., which]) * weights[..., which]
        return (terms / terms.sum(-1, keepdims=True)).swapaxes(dim, -1)

    return softmax


@pytest.mark.parametrize("block", [16, 128, 1024, 4096])
def test_a_softmax_that_cannot_take_a_masked_block_is_caught(block):
    # Only rows of whole blocks count here, so that a lone -inf in a short tail cannot show it.
    calls = [
        {**call, "self": np.take(x, range(x.shape[call["dim"]] // block * block), call["dim"])}
        for call in calls_of("_softmax")
        if np.ndim(x := call["self"])
    ]
    assert not is_caught("_softmax", softmax_by_blocks(block, guarded=True), calls)
    assert is_caught("_softmax", softmax_by_blocks(block, guarded=False), calls)


@pytest.mark.parametrize("only", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_running_sum_in_16_bits_is_caught_on_ordinary_values(dtype, only):
    def mean_in(total_dtype):
        def mean(x, dim, keepdim, result_dtype):
            dims = dim or list(range(x.ndim))
            terms = np.moveaxis(x, dims, range(len(dims)))
            terms = terms.reshape(-1, *terms.shape[len(dims) :]).astype(total_dtype)
            return np.add.accumulate(terms)[-1].astype(np.float64) / len(terms)

        return mean

    calls = [
        call | {"dtype": None}
        for call in calls_of("mean.dim", dtype=dtype if only else None)
        if np.ndim(x := call["self"]) and x.size and x.dtype == dtype
        if np.abs(x.astype(np.float32)).max() < 8 and len(np.unique(x)) > 100
    ]
    assert not is_caught("mean.dim", mean_in(np.float64), calls)
    assert is_caught("mean.dim", mean_in(dtype), calls)


@pytest.fixture
def attention(tmp_path):
    (tmp_path / "references.py").write_text("def biased(scores, mask): return scores + mask\n")
    (tmp_path / "ops.yaml").write_text(
        "ops:\n  acme::biased:\n    args: 'scores: Float[*S], mask: Float[*S]'\n"
        "    rules: out = new(scores.shape, promote(scores, mask))\n"
        "    map: out = scores + mask\n    reference: references.py:biased\n"
    )
    return calls_of("acme::biased", catalog=load_catalog(tmp_path / "ops.yaml"))


def test_a_second_operand_becomes_an_additive_mask(attention):
    masks = [np.asarray(c["mask"], np.float64) for c in attention if np.isfinite(c["scores"]).all()]
    assert any(m.size and m.max() == 0 and m.min() < -6e4 and len(np.unique(m)) == 2 for m in masks)


def test_a_users_op_gets_the_lowest_float_unless_its_reference_overflows(attention):
    def has_lowest(tensors):
        return any((np.asarray(x, np.float64) == np.finfo(np.float32).min).any() for x in tensors)

    assert has_lowest(x for call in attention for x in call.values())
    assert not has_lowest(
        call["x"]
        for call in calls_of("acme::rms_norm")
        if np.asarray(call["x"]).dtype == np.float32
    )
