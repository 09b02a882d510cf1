"""The C reductions on rows that are long enough to be cut into lines, blocks and parts."""

import numpy as np
import pytest
from test_native import python

import opforge

rng = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("dtype", "backend"),
    [("float32", "cpu"), ("int8", "cpu"), ("int64", "cpu"), ("float32", "portable")],
)
@pytest.mark.parametrize("shape", [(40, 5), (21, 37), (300, 1100), (3, 70_001), (33_000, 19)])
def test_the_first_extreme_or_nan_is_found(shape, dtype, backend):
    x = rng.integers(-100, 100, shape).astype(dtype)
    x[0] = x[:, 0] = -np.inf if dtype == "float32" else np.iinfo(dtype).min
    x[-1, -2] = 127
    for fills in [[], [np.nan] * 4] if dtype == "float32" else [[]]:
        x.flat[rng.integers(0, x.size, len(fills))] = fills
        for view in (x, x.T, x[::-1, ::-1]):
            for dim in (0, 1, None):
                found = opforge.call("argmax", view, dim, backend=backend)
                np.testing.assert_array_equal(found, np.argmax(view, dim))


def test_positions_are_exact_where_floats_are_not():
    x = np.zeros(2**24 + 2, np.float32)
    x[-1] = 1
    assert opforge.call("argmax", x) == 2**24 + 1


def test_every_pass_sees_all_parts_of_a_row():
    x = rng.standard_normal((3, 100_003), np.float32)
    x[1, -1] = 12
    powers = np.exp(x.astype(np.float64))
    wanted = powers / powers.sum(1, keepdims=True)
    np.testing.assert_allclose(opforge.call("_softmax", x, 1, False), wanted, rtol=1e-5)
    np.testing.assert_allclose(opforge.call("sum", x, [1]), x.sum(1, np.float64), rtol=1e-4)


def test_sharing_work_among_threads_never_changes_a_bit():
    code = """
import hashlib, numpy as np, opforge
x = np.random.default_rng(0).standard_normal((3, 300, 1001), np.float32)
rows, index = x.reshape(3, -1), np.abs(x * 9).astype(np.int64)
results = [opforge.call("sum", rows, [1]), opforge.call("_softmax", rows, 1, False),
           opforge.call("scatter_add", x[0], 0, index[1], x[2]),
           opforge.call("avg_pool2d", x, [3, 3], [2, 2], [1, 1])]
print(hashlib.sha256(b"".join(result.tobytes() for result in results)).hexdigest())
"""
    assert python(code, OPFORGE_THREADS="1") == python(code, OPFORGE_THREADS="5")


@pytest.mark.parametrize("backend", ["cpu", "portable"])
@pytest.mark.parametrize("columns", [1, 20])
def test_many_terms_scattered_onto_one_place_do_not_drift(backend, columns):
    index = np.repeat(np.arange(200_000)[:, None] % 2, columns, 1)
    index[:, :-1] = np.arange(200_000)[:, None] % 5000
    terms, zeros = np.full(index.shape, 0.1, np.float32), np.zeros((5000, columns), np.float32)
    sums = opforge.call("scatter_add", zeros, 0, index, terms, backend=backend)
    assert sums[:3, -1].tolist() == [10_000, 10_000, 0]
    assert np.allclose(sums[:, :-1], 4)
