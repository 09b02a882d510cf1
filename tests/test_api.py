"""`opforge.call`, as the manual describes it."""

import inspect
import re
import sys
import tracemalloc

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
    "name",
    [
        *("aten::mul.Scalar", "mul.Scalar", "aten::mul", "mul", "mul.Tensor"),
        *("aten.mul.Tensor", "aten.mul", "torch.ops.aten.mul.Scalar", "torch.ops.aten.mul.default"),
    ],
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
    for array in (unaligned, record["value"], X.astype(">f4"), X.view(np.recarray)):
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
    call("copy_", weight.detach(), np.float32([1, 2, 3]))
    assert weight.tolist() == [[1, 2, 3]] * 2


@backends
def test_out(backend):
    x = X.copy()
    assert call("add", x, x[::-1], out=x, backend=backend) is x
    assert x.tolist() == [[3, 5, 7], [3, 5, 7]]
    wrong = np.zeros((2, 3))
    refused("out is float64[2,3], but the result is float32[2,3]", "tanh", X, out=wrong)
    refused("out is read-only", "tanh", X, out=X)
    assert not wrong.any()


def frames_of(*args, **kwargs):
    """The result, and the Python functions that the call entered once it had been made before."""
    call(*args, **kwargs)
    entered = []
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code.co_name))
    try:
        result = call(*args, **kwargs)
    finally:
        sys.setprofile(None)
    return result, entered


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        (("add.Tensor", X, X), {"alpha": np.float32(2)}),
        (("mul", X, 2), {}),
        (("mul", X, X), {"backend": "portable"}),
        (("sum", X, np.int64(1)), {}),
        (("sum", X, 1), {"dtype": "double"}),
        (("sum", X, (0,)), {"dtype": np.float64}),
        (("native_layer_norm", X, [3], None, None, 1), {}),
        (("rand", [5]), {"seed": 3}),
        (("tanh", X), {"seed": 3, "out": None}),
        (("tanh", X), {"out": np.zeros((3, 2), np.float32).T}),
        (("copy_", np.zeros((4, 2, 3))[::2], X), {}),
        (("split_with_sizes_copy", X, [1, 1]), {"out": (np.zeros((1, 3)), np.zeros((2, 3)))}),
    ],
)
def test_common_calls_run_no_python(args, kwargs):
    call(*args, **kwargs)  # a dtype's spelling is looked up once
    result, entered = frames_of(*args, **kwargs)
    assert entered == []
    got = [np.copy(each) for each in (result if isinstance(result, list | tuple) else [result])]
    expected = call(*args, **{**kwargs, "backend": "reference"})
    assert type(result) is type(expected)
    for ours, right in zip(got, expected if len(got) > 1 else [expected], strict=True):
        np.testing.assert_allclose(ours, right, 1e-6, 1e-7, strict=True)


def test_call_keeps_its_signature_and_docs():
    call("tanh", X)
    names = ["op", "args", "backend", "seed", "out", "kwargs"]
    assert list(inspect.signature(call).parameters) == names
    assert call.__doc__.startswith("Runs an op")


def test_the_short_way_refuses_what_the_long_way_does():
    for _ in range(2):
        call("sum", X, 1), call("copy_", X.copy(), X), call("rand", [1])
        refused("dim is True", "sum", X, True)
        refused("dim[0] is 1.0", "sum", X, [1.0])
        refused("what fits int64", "sum", X, np.uint64(2**63))
        refused("dtype is 'complex64'", "sum", X, 1, dtype="complex64")
        refused("self is read-only", "copy_", X, X.copy())
        refused("self is 1.0, but must be a tensor", "copy_", 1.0, 2.0)
        refused("share memory", "copy_", np.ndarray((2, 3), float, np.zeros(4), 0, (8, 8)), X)
        refused("out can only be self", "copy_", X.copy(), X, out=X.copy())
        refused("seed is 1.5", "rand", [1], seed=1.5)
        refused("seed is 'a'", "sum", X, 1, seed="a")
    assert len({call("rand", [4]).tobytes() for _ in range(5)}) == 5


def test_remembered_plans_are_told_apart():
    """Far more plans than are kept, which differ in one thing that the rules read."""
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    for _ in range(2):
        for n in range(300):
            assert call("full", [n, 2], 1.5).shape == (n, 2)
        for value, dtype in ((1, "int64"), (True, "bool"), (5e-324, "float32")):
            assert call("full", [2], value).dtype == dtype
        for other, dtype in ((1.0, "float32"), (np.ones(()), "float64"), (1, "int8")):
            assert call("add.Tensor", np.ones(2, np.int8), other).dtype == dtype
        for each in (x, np.asfortranarray(x), x[:, ::-1]):  # only some need scratch
            assert call("as_strided_copy", each, [24], [1]).tolist() == each.ravel().tolist()
        for form, step in (("contiguous_format", 12), ("channels_last", 1)):
            assert call("clone", x[None], memory_format=form).strides[1] == 4 * step
        for mask in (x > 3, x > 20):
            assert call("masked_select", x, mask).tolist() == x[mask].tolist()


def test_out_is_untouched_when_the_data_is_refused():
    out = np.full((2, 3), 9, np.float32)
    for _ in range(2):
        assert call("embedding", X, np.array([1, 1]), out=out.copy()).tolist() == [[3, 4, 5]] * 2
        refused("indices holds 2", "embedding", X, np.array([0, 2]), out=out)
    assert (out == 9).all()


def test_out_may_overlap_an_input_in_any_way():
    for _ in range(2):
        for shift in (0, 1, 40, 99, 100):
            memory = np.arange(200, dtype=np.float32)
            out = memory[shift : shift + 100]
            assert call("flip", memory[:100], [0], out=out) is out
            assert out.tolist() == list(range(99, -1, -1))
        both = np.zeros((2, 1), np.float32)
        refused("share memory", "var_mean", X, [1], out=(both[:, 0], both[:, 0]))
        assert call("nonzero", X[0], out=np.zeros((2, 1), np.int64)).tolist() == [[1], [2]]
        call("var_mean", X, [1])


def test_out_and_arguments_that_are_written():
    mean, var, spare = np.ones((3, 3), np.float32)
    batch = "_native_batch_norm_legit", X, None, None, mean, var, True, 0.1, 1e-5
    for _ in range(2):
        x = np.zeros((2, 3), np.float32)
        assert call("copy_", x, X, out=x) is x
        assert x.tolist() == X.tolist()
        refused("share memory", *batch, out=(x, mean, spare))
        call(*batch)


def test_out_needs_no_memory_of_its_own():
    x = np.ones(4000, np.float32)  # below the size that is pooled, which tracemalloc misses
    out = call("tanh", x)
    tracemalloc.start()
    call("tanh", x, out=out)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes / 2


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


def test_a_large_result_starts_on_a_page():
    """Just after the start of one, its stores would stall the loads of most NumPy inputs."""
    for count in (4096, 2_000_000):
        result = opforge.call("neg", np.ones(count, np.float32))
        assert result.ctypes.data % 4096 == 0 and (result == -1).all()
