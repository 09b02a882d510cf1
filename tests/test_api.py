"""`opforge.call`, as the manual describes it."""

import re

import numpy as np
import pytest

import opforge
from opforge import OpError, call

backends = pytest.mark.parametrize("backend", ["cpu", "portable", "reference"])
X = np.arange(6, dtype=np.float32).reshape(2, 3)
X.flags.writeable = False


def refused(message, *args, **kwargs):
    with pytest.raises(OpError, match=re.escape(message)):
        call(*args, **kwargs)


@pytest.mark.parametrize(
    "name", ["aten::mul.Scalar", "mul.Scalar", "aten::mul", "mul", "mul.Tensor"]
)
def test_names(name):
    for _ in range(2):  # the second call takes the short way
        assert call(name, X, 2).tolist() == [[0, 2, 4], [6, 8, 10]]
        if not name.endswith("Scalar"):
            assert call(name, X, X[0]).tolist() == [[0, 1, 4], [0, 4, 10]]


@pytest.mark.parametrize(
    ("message", "args", "kwargs"),
    [
        ("no op 'sofmax'; did you mean '_softmax'?", ("sofmax", X), {}),
        ("fit none of its overloads", ("mul", X, "2"), {}),
        ("no argument 'alhpa'; did you mean 'alpha'?", ("add", X, X), {"alhpa": 2}),
        ("at most 2 arguments by position", ("add", X, X, 2), {}),
        ("the argument 'other: Any' is missing", ("add", X), {}),
        ("self was given twice", ("add", X, X), {"self": X}),
        ("size[1] is 2.5, but must be an integer", ("view_copy", X, [2, 2.5]), {}),
        ("self is [1, 2], but must be a tensor", ("tanh", [1, 2]), {}),
        ("self is uint16[1], but its dtype", ("tanh", np.ones(1, np.uint16)), {}),
        ("did you mean 'float32'?", ("empty", [2]), {"dtype": "flaot32"}),
        ("device is 'cuda', but must be 'cpu'", ("empty", [2]), {"device": "cuda"}),
        ("what fits int64", ("mul", X, 2**63), {}),
        ("limit is rank 16", ("tanh", np.ones((1,) * 17)), {}),
        ("limit is rank 16", ("empty", [1] * 17), {}),
        ("limit is 10000", ("cat", [X] * 10_001), {}),
        ("more than 10000 results", ("split_with_sizes_copy", X[:0], [0] * 10_001), {}),
        ("overflows 64 bits", ("empty", [0, 2**40, 2**40]), {}),
        ("available memory", ("broadcast_to", X, [2**45, 2, 3]), {}),
    ],
)
@backends
def test_bad_calls(backend, message, args, kwargs):
    refused(message, *args, backend=backend, **kwargs)


def test_unknown_backend():
    with pytest.raises(ValueError, match="did you mean 'portable'"):
        call("tanh", X, backend="portible")


def test_errors_are_told_apart():
    assert issubclass(OpError, ValueError)
    assert not issubclass(opforge.Unsupported, OpError)


@backends
def test_results_are_fresh_arrays(backend):
    for result in (call("clone", X, backend=backend), call("sum", X, None, backend=backend)):
        assert type(result) is np.ndarray
        assert result.flags.writeable
        assert not np.shares_memory(result, X)
    assert type(call("split_with_sizes_copy", X, [2], backend=backend)) is list
    assert type(call("native_layer_norm", X, [3], None, None, 0.1, backend=backend)) is tuple


def test_large_results_do_not_share_recycled_memory():
    results = [call("full_like", np.empty(50_000), i) for i in range(40)]
    views = [result[::2] for result in results[::2]]
    del results
    later = [call("full_like", np.empty(50_000), -1) for _ in range(40)]
    assert [np.unique(view).tolist() for view in views] == [[i] for i in range(0, 40, 2)]
    assert all((result == -1).all() for result in later)


@backends
def test_odd_arrays(backend):
    unaligned = np.ndarray((2, 3), np.float32, bytearray(25), 1)
    unaligned[...] = X
    record = np.zeros((2, 3), [("pad", "u1"), ("value", "f4")])
    record["value"] = X
    for array in (unaligned, record["value"], X.astype(">f4"), np.ma.array(X)):
        np.testing.assert_array_equal(call("add", array, X, backend=backend), 2 * X, strict=True)
    assert call("mul", np.ones(2, np.longlong), np.int8(3), backend=backend).tolist() == [3, 3]


@backends
def test_numbers_promote_as_in_pytorch(backend):
    def dtype(a, b):
        return call("add", a, b, backend=backend).dtype.name

    assert dtype(np.ones(2, np.int8), 1000) == "int8"
    assert dtype(np.ones(2, np.int8), 1.0) == "float32"
    assert dtype(np.ones(2, np.float16), np.ones((), np.float64)) == "float16"
    assert dtype(np.ones(2, np.int8), np.ones((), np.float64)) == "float64"
    assert dtype(True, 2) == "int64"
    assert call("add", np.zeros(1), 0.1, backend=backend)[0] == 0.1


def test_torch_values(torch):
    weight = torch.ones(2, 3, dtype=torch.bfloat16, requires_grad=True)
    total = call("sum", weight.t(), 1, dtype=torch.float64)
    np.testing.assert_array_equal(total, np.full(3, 2.0), strict=True)
    assert call("empty", [1, 2, 3, 4], memory_format=torch.channels_last).strides[1] == 4


@backends
def test_out(backend):
    x = X.copy()
    assert call("add", x, x[::-1], out=x, backend=backend) is x
    assert x.tolist() == [[3, 5, 7], [3, 5, 7]]
    wrong = np.zeros((2, 3))
    refused("out is float64[2,3], but the result is float32[2,3]", "tanh", X, out=wrong)
    refused("out is read-only", "tanh", X, out=X)
    assert not wrong.any()


@backends
class TestSplitIntoBuffers:
    def test_chunks_are_broadcast_and_converted(self, backend):
        out = [np.zeros((2, 4), np.float64), np.zeros((2, 2), ">f4").T]
        result = call("split_with_sizes_copy.out", X, [1, 2], 1, out=out, backend=backend)
        assert [part.tolist() for part in out] == [[[0] * 4, [3] * 4], [[1, 2], [4, 5]]]
        assert all(a is b for a, b in zip(result, out, strict=True))

    @pytest.mark.parametrize(
        ("last", "message"),
        [
            (np.zeros((2, 3)), "does not broadcast into out[1]"),
            (np.zeros(2), "does not broadcast into out[1]"),
            (np.zeros((2, 2), np.int64), "cannot be cast to out[1]"),
            (np.ndarray((2, 2), float, np.zeros(3), 0, (8, 8)), "share memory"),
        ],
    )
    def test_nothing_is_written_when_one_does_not_fit(self, backend, last, message):
        call("split_with_sizes_copy.out", X, [2], out=[X.copy()], backend=backend)
        first = np.full((2, 4), 9.0)
        refused(message, "split_with_sizes_copy", X, [1, 2], 1, out=[first, last], backend=backend)
        assert (first == 9).all()

    def test_buffers_may_interleave_and_overlap_the_input(self, backend):
        x = X.copy()
        call("split_with_sizes_copy.out", x, [1, 2], 1, out=[x[:, 2:], x[:, :2]], backend=backend)
        assert x.tolist() == [[1, 2, 0], [4, 5, 3]]

    def test_buffers_may_not_overlap_each_other(self, backend):
        x = X.copy()
        out = [x[:, 1:2], x[:, :2]]
        refused("share memory", "split_with_sizes_copy", X, [1, 2], 1, out=out, backend=backend)


@backends
@pytest.mark.parametrize(
    ("shape", "memory_format", "strides"),
    [
        ([2, 3, 4, 5], "contiguous_format", (60, 20, 5, 1)),
        ([2, 3, 4, 5], "channels_last", (60, 1, 15, 3)),
        ([2, 3, 4, 5, 6], "channels_last_3d", (360, 1, 90, 18, 3)),
    ],
)
def test_memory_formats(backend, shape, memory_format, strides):
    options = {"memory_format": memory_format, "backend": backend}
    assert call("empty", shape, dtype="int8", **options).strides == strides
    x = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    copy = call("clone", x, **options)
    assert copy.strides == tuple(4 * step for step in strides)
    np.testing.assert_array_equal(copy, x)
    for dim in range(len(shape)):
        hollow = [0 if d == dim else n for d, n in enumerate(shape)]
        assert list(call("empty", hollow, **options).shape) == hollow


@backends
def test_being_empty_excuses_nothing(backend):
    options = {"backend": backend}
    refused("needs 4 dims", "empty", [0, 3], memory_format="channels_last", **options)
    refused("must be 0 or more", "empty", [0, -1], **options)
    refused("dim 2 is out of range", "_softmax", X[:0], 2, False, **options)
    refused("new leading dim", "broadcast_to", X[:0], [-1, 0, 3], **options)
