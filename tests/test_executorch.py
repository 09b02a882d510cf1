"""ExecuTorch's kernels, as code under test and as a peer."""

import importlib.util

import numpy as np
import pytest
from conftest import missing

from opforge.checker.adapters import load_impl
from opforge.checker.bench.library import Setup
from opforge.checker.bench.measure import measure
from opforge.checker.bench.workloads import Item, Workload
from opforge.checker.cases.valid import generate_valid
from opforge.core.errors import OpError, Unsupported
from opforge.runner.catalog import load_catalog

CATALOG = load_catalog()
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(scope="module")
def peer(require_tool):
    if importlib.util.find_spec("executorch") is None:
        missing("executorch")
    require_tool("c++")
    return load_impl("executorch")


def run(peer, name, *args, **kwargs):
    return peer.run(*CATALOG.resolve(name, args, kwargs))


def test_every_aten_op_reaches_a_kernel_that_understands_its_arguments(peer):
    def runs(op, seed):
        try:
            peer.run(op, generate_valid(op, np.random.default_rng(seed), plain=True))
        except (OpError, Unsupported):
            return False
        return True

    never = [op for op in CATALOG.select([]) if not any(runs(op, seed) for seed in range(40))]
    # The second takes only complex numbers, and the third only one form of call.
    lacking = {"remap_indices_update_utils", "_conj_physical", "index_put_"}
    # Its library has no kernel for these.
    lacking |= {"exp2", "sort", "sort.stable", "scatter_reduce.two", "linalg_vector_norm", "addmv"}
    lacking |= {"avg_pool1d", "avg_pool3d", "adaptive_avg_pool1d", "_adaptive_avg_pool3d"}
    lacking |= {"max_pool3d_with_indices", "adaptive_max_pool2d", "adaptive_max_pool3d"}
    lacking |= {"_trilinear", "_scaled_mm", "_embedding_bag", "_embedding_bag_forward_only"}
    special = [
        "special_*",
        "*gamma*",
        "erfc",
        "erfinv",
        "i0",
        "fmax",
        "fmin",
        "copysign.*",
        "hypot",
        "next*",
    ]
    scatters = ["_scatter_*", "index_reduce", "*segment*", "diagonal_scatter", "as_strided_scatter"]
    gradients = ["*avg_pool2d_backward", "*_norm_backward", "embedding_dense_backward", "col2im"]
    ranks = ["kthvalue", "*median.dim", "mode", "searchsorted.*", "bincount", "histc"]
    scans = ["cumprod", "cummax", "cummin", "logcumsumexp"]
    draws = ["randint.low", "randperm", "bernoulli.p", "exponential", "multinomial"]
    others = ["_fft_*", "view_as_complex_copy", "view_copy.dtype", "_cdist_by_rows"]
    groups = special + scatters + gradients + ranks + scans + draws + others
    lacking |= {op.schema.short_name for op in CATALOG.select(groups)}
    lacking |= {
        op.schema.short_name for op in CATALOG.select(["fbgemm::*", "llama::*", "scaled_dot_*"])
    }
    quantized = ["quantized_decomposed::*", "torchao::*", "fake_quantize_*", "_int_mm", "_weight_*"]
    lacking |= {op.schema.short_name for op in CATALOG.select(quantized)}
    assert {op.schema.short_name for op in never} <= lacking


def test_results_of_every_form(peer):
    assert run(peer, "add.Tensor", X.T[::-1], 1, alpha=2).tolist() == [[4, 7], [3, 6], [2, 5]]
    values, indices = run(peer, "max.dim", X, 1)
    assert (values.tolist(), indices.tolist()) == ([2, 5], [2, 2])
    assert [row.tolist() for row in run(peer, "unbind_copy.int", X)] == X.tolist()
    assert run(peer, "nonzero", X > 3).tolist() == [[1, 1], [1, 2]]
    assert run(peer, "index.Tensor", X, [None, np.array([2])]).tolist() == [[2], [5]]
    target = np.zeros((3, 2), np.float32).T
    assert run(peer, "copy_", target, X) is target
    assert np.array_equal(target, X)
    run(peer, "index_put_", target, [None, np.array([1])], X[:, :1])
    assert target.tolist() == [[0, 0, 2], [3, 3, 5]]


def test_a_refusal_has_its_reason(peer):
    with pytest.raises(OpError, match=r"2 >= weight.size\(0\) 2 \(op_embedding.cpp:\d+\)"):
        run(peer, "embedding", X, np.array([2]))
    with pytest.raises(OpError, match=r"it aborts: .*nonempty"):
        run(peer, "amax", np.zeros((3, 0), np.float32), [0])


def test_a_dtype_that_it_does_not_build_is_unsupported(peer):
    with pytest.raises(Unsupported, match="Unhandled dtype"):
        run(peer, "_conj_physical", X)


@pytest.mark.slow
def test_both_peers_are_timed_where_they_take_the_call(peer):
    calls = [("mm", (X, X.T.copy())), ("copy_", (X + 1, X))]
    items = tuple(Item(*CATALOG.resolve(name, args, {})) for name, args in calls)
    peers = ["executorch", "xnnpack"]
    product, copy = measure(Workload("w", items), Setup(1, "reference"), peers, turns=1).rows
    assert set(product.seconds) == {"opforge", *peers}
    assert copy.skipped == {"xnnpack": "it does not take such a call"}
