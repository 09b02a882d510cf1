"""The `vulkan` backend's map, copy, gather and reduce families, under the validation layers."""

import numpy as np
import pytest
from vulkan_setup import any_bits, call, check, counting, data, load_ops, validated_device

import opforge
from opforge.checker.verdict.compare import same_bits
from opforge.core import dtypes
from opforge.core.errors import OpError, Unsupported
from opforge.runner.backends import get_backend
from opforge.runner.backends.vulkan.backend import VulkanBackend
from opforge.runner.backends.vulkan.buffers.kernels import Access, Kernels


@pytest.fixture(scope="module", autouse=True)
def device():
    with validated_device() as device:
        yield device


@pytest.fixture
def dispatched(monkeypatch):
    """Each dispatch's tensors and options."""
    seen, dispatch = [], Kernels.dispatch

    def recording(self, shader, tensors, *args, **kwargs):
        seen.append(([bound.access for bound in tensors], list(kwargs.get("options", ()))))
        dispatch(self, shader, tensors, *args, **kwargs)

    monkeypatch.setattr(Kernels, "dispatch", recording)
    return seen


# Maps


@pytest.mark.parametrize("dtype", dtypes.ALL)
def test_a_long_map_is_wide_with_a_narrow_end(dispatched, dtype):
    check("add.Tensor", data(10_003, dtype=dtype), data(10_003, dtype=dtype)[::-1])
    assert [accesses for accesses, _ in dispatched] == [[Access.WIDE] * 3, [Access.SINGLE] * 3]


def test_wide_maps_broadcast_and_mix_dtypes(dispatched):
    check("where.self", data(100, 1, dtype="bool"), data(100, 96, dtype="int16"), data(96))
    assert dispatched[0][0] == [Access.WIDE, Access.SINGLE, Access.WIDE, Access.WIDE]
    check("arange.start_step", 5, 30_005, 3)
    assert dispatched[1][0] == [Access.WIDE, Access.STRIDED]


def test_a_map_of_rank_16():
    check("sub.Tensor", data(*[2, 1] * 8), data(*[1, 2] * 8))


def test_operands_round_through_the_promoted_dtype():
    counts, half = np.array([2049, 1], np.int32), np.array([-2048, 0.1], np.float16)
    assert call("add.Tensor", counts, half)[0] == 0
    assert call("eq.Scalar", half, 0.1).tolist() == [False, True]
    assert call("mul.Tensor", half * 0 + 0.5, np.array(100_000, np.float32))[0] == 49_984


@pytest.mark.parametrize("count", [20_000_000, 2**25 + 1001])
def test_a_large_add(count):
    """The second takes more than 128 MiB, which is all that some devices can bind."""
    a = np.arange(count, dtype=np.int32).view(np.float32)
    a.view(np.int32)[:] += 0x3F000000
    assert np.array_equal(call("add.Tensor", a, a[::-1]), a + a[::-1])


def test_names_that_glsl_keeps_for_itself(tmp_path):
    entry = {
        "args": "input: Float, VULKAN: Float, step: float, lane: bool",
        "rules": "out = new(input.shape, input.dtype)\nfilter = new(input.shape, bool)",
        "map": "at = input * step\nout = at + VULKAN if lane else at\nfilter = at > VULKAN",
    }
    a, b = np.array([[1, 2, 3], [4, 4, 4]], np.float32)
    out, larger = load_ops(tmp_path, {"my::op": entry}).call(
        "my::op", a, b, 2.0, True, backend="vulkan"
    )
    assert (out.tolist(), larger.tolist()) == ([6, 8, 10], [False, False, True])


# Movement


@pytest.mark.parametrize("dtype", ["uint8", "float16", "bfloat16", "float32", "float64"])
def test_movement_keeps_every_bit(dispatched, dtype):
    x, picks = any_bits(3, 200, 68, dtype=dtype), np.arange(400) * 7 % 600
    assert same_bits(call("clone", x), x)
    assert dispatched[-1][0] == [Access.WIDE] * 2
    assert same_bits(call("permute_copy", x, [2, 0, 1]), x.transpose(2, 0, 1))
    assert same_bits(call("permute_copy", x, [0, 2, 1]), x.transpose(0, 2, 1))
    assert dispatched[-1][1] == [1, True], "not through tiles"
    assert same_bits(call("slice_copy.Tensor", x, 2, 3, 67, 2), x[:, :, 3:67:2])
    assert same_bits(call("embedding", x.reshape(600, 68), picks), x.reshape(600, 68)[picks])
    assert dispatched[-1][0] == [Access.WIDE, Access.WIDE, Access.SINGLE]


@pytest.mark.parametrize("narrow_stores", [True, False])
@pytest.mark.parametrize("dtype", ["int8", "float16"])
def test_narrow_stores_leave_their_neighbours_alone(device, dtype, narrow_stores):
    parts = [any_bits(3001, width, dtype=dtype) for width in (1, 3, 2, 1)]
    with device.restricted(**{} if narrow_stores else {"storage8": False, "storage16": False}):
        assert same_bits(call("cat", parts, 1), np.concatenate(parts, 1))


def test_channels_last_results_and_strided_buffers():
    x = data(2, 40, 9, 30)
    result = check("clone", x, memory_format="channels_last")
    assert result.transpose(0, 2, 3, 1).flags.c_contiguous
    memory = np.zeros((2, 8), ">f8")
    out = [memory[:, 0:4:2], memory[:, 7:4:-1]]
    assert call("split_with_sizes_copy.out", np.arange(1.0, 6), [2, 3], out=out)[0] is out[0]
    assert memory.tolist() == [[1, 0, 2, 0, 0, 5, 4, 3]] * 2


# Reductions


@pytest.mark.parametrize(
    ("shape", "dims"),
    [
        ((70_000,), [0]),
        ((70_000, 3), [0]),
        ((3, 70_000), [1]),
        ((70_000, 3), [1]),
        ((700, 130), [0]),
        ((5, 6, 7, 8, 9, 2, 3, 2), [0, 2, 4, 6]),
        ((5, 6, 7, 8, 9, 2, 3, 2), [1, 3, 5, 7]),
        ((4, 0), [1]),
        ((), []),
    ],
)
def test_sums_count_every_element_once(shape, dims):
    x = data(*shape, dtype="int32")
    np.testing.assert_array_equal(call("sum.dim_IntList", x, dims), x.sum(tuple(dims)))
    check("mean.dim", data(*shape) + np.float32(1), dims)


def test_a_reduction_over_20_million():
    x = np.full(20_000_003, 0.1, np.float32)
    assert call("sum.dim_IntList", x, [0]) == pytest.approx(x.size * float(x[0]), rel=4e-6)
    flags = np.zeros(x.size, bool)
    assert not call("any.dim", flags, 0)
    flags[-1] = True
    assert call("any.dim", flags, 0)


@pytest.mark.parametrize("shape", [(3, 70_000), (70_000, 3), (40, 33)])
def test_formulas_with_several_passes(shape):
    x = data(*shape)
    x[1, 2] = np.nan
    check("_softmax", x, 0, False)
    check("_softmax", x, 1, False)
    check("native_layer_norm", x, shape[1:], data(shape[1]), None, 1e-5)


@pytest.mark.parametrize("length", [5, 9000])
def test_several_reducers_in_one_pass(tmp_path, length):
    entry = {
        "args": "x: Real[R, _]",
        "rules": "\n".join(f"{name} = new([R], x.dtype)" for name in ("low", "high", "odd")),
        "reduce": {"over": 1, "do": "low = MIN(x)\nhigh = MAX(x)\nodd = PROD(x * 2 + 1)"},
    }
    x = data(2, length, dtype="int8") * np.int8(5) + np.array([[-60], [60]], np.int8)
    got = load_ops(tmp_path, {"my::op": entry}).call("my::op", x, backend="vulkan")
    np.testing.assert_array_equal(got, [x.min(1), x.max(1), (x * 2 + 1).prod(1, np.int8)])


# Limits

CALLS = [
    ("add.Tensor", data(90, 101), data(101)),
    ("arange.start_step", 0, 9000),
    ("permute_copy", data(150, 131), [1, 0]),
    ("cat", [data(3, 5001, dtype="int8"), data(3, 7002, dtype="int8")], 1),
    ("embedding", data(500, 20), np.arange(700) * 13 % 500),
    ("embedding", data(3, 5000), np.array([2, 0, 2])),
    ("gather", data(7, 3000), 1, np.arange(5 * 900).reshape(5, 900) * 11 % 3000),
    ("gather", data(70, 300), 0, np.arange(90 * 200).reshape(90, 200) % 70),
    ("sum.dim_IntList", data(120, 110), [0]),
    ("sum.dim_IntList", data(120, 110), [1]),
    ("sum.dim_IntList", data(9, 40, 50), [0, 2]),
    ("_softmax", data(2, 9000), 1, False),
    ("native_layer_norm", data(3, 5000), [5000], data(5000), None, 1e-5),
]


@pytest.mark.parametrize("arguments", CALLS, ids=lambda arguments: arguments[0])
def test_work_past_the_binding_range_is_split(device, dispatched, arguments):
    with device.restricted(binding_range=16_384, binding_alignment=256):
        check(*arguments)
    assert len(dispatched) > 2


@pytest.mark.parametrize("arguments", CALLS, ids=lambda arguments: arguments[0])
def test_work_past_the_workgroup_count_is_folded(device, arguments):
    with device.restricted(workgroup_count=(3, 65_535, 1)):
        check(*arguments)


def test_a_low_loop_cap_means_more_parts_and_then_unsupported(device):
    x = data(300, 4000, dtype="int32")
    with device.restricted(loop_iterations=200):
        np.testing.assert_array_equal(call("sum.dim_IntList", x, [1]), x.sum(1))
    with device.restricted(loop_iterations=20), pytest.raises(Unsupported, match="loop cap"):
        call("sum.dim_IntList", x, [1])


def test_a_formula_that_loops_stays_under_the_cap(device, dispatched, tmp_path):
    entry = {"args": "a: Float", "rules": "out = new(a.shape, a.dtype)", "map": "out = a % 3"}
    catalog, a = load_ops(tmp_path, {"my::op": entry}), data(10_000) * np.float32(1e30)
    with device.restricted(loop_iterations=500):
        np.testing.assert_array_equal(catalog.call("my::op", a, backend="vulkan"), a % 3)
    assert dispatched == [([Access.SINGLE] * 2, [1])]
    with device.restricted(loop_iterations=100), pytest.raises(Unsupported, match="loop cap"):
        catalog.call("my::op", a, backend="vulkan")


@pytest.mark.parametrize("dtype", ["int64", "float64"])
def test_a_device_needs_no_64_bit_features(device, dtype):
    x = data(5, 4, dtype=dtype)
    with device.restricted(**{dtype: False}):
        check("mul.Tensor", x, x)
    with device.restricted(int64=False, float64=False, int16=False, storage8=False):
        check("cat", [x, data(5, 4, dtype="uint8")])
        check("embedding", x, np.array([4, 0]))
        check("mul.Tensor", data(4, dtype="float16"), np.array(3, dtype))


def test_empty_tensors_dispatch_nothing(device):
    empty = data(0, 3)
    with counting(device) as counts:
        check("add.Tensor", empty, data(3))
        check("permute_copy", empty, [1, 0])
        check("embedding", data(2, 3), np.zeros(0, np.int64))
        check("_softmax", empty, 0, False)
        assert call("empty.memory_format", [2, 3]).shape == (2, 3)
    assert counts == {"uploads": 0, "downloads": 0, "dispatches": 0}


def test_refusals_have_the_same_words_and_need_no_device(monkeypatch):
    monkeypatch.setenv("OPFORGE_VULKAN_DEVICE", "no such device")
    for arguments in [("add.Tensor", data(2), data(3)), ("embedding", data(2, 3), np.array([2]))]:
        with pytest.raises(OpError) as ours:
            call(*arguments)
        with pytest.raises(OpError) as theirs:
            opforge.call(*arguments, backend="reference")
        assert str(ours.value) == str(theirs.value)


def test_every_op_of_these_families_shows_a_shader():
    catalog = opforge.load()
    for op in map(catalog.op, catalog.names):
        if op.schema.family in ("map", "copy", "gather", "reduce", "window", "scatter"):
            assert get_backend("vulkan").lacks(op) is None
            assert "#version 450" in op.sources()["glsl"].read_text()


@pytest.mark.slow
def test_gpu_assisted_validation_sees_no_stray_access():
    with validated_device("gpu") as device:
        for arguments in CALLS[:5] + CALLS[-2:-1]:
            check(*arguments)
            with device.restricted(binding_range=16_384, workgroup_count=(3, 65_535, 1)):
                check(*arguments)


# Programs


def program(folder, text, backend="vulkan"):
    path = folder / "program.ops"
    path.write_text(text)
    return opforge.program(path, backend=backend)


def test_values_stay_on_the_device_until_their_last_use(device, tmp_path, monkeypatch):
    monkeypatch.setattr(VulkanBackend, "fuses", False)  # or the chain would have no values
    steps = "    y = tanh(add.Tensor(y, x))\n" * 20
    text = f"def main(x: f32[300, 700]):\n    y = x\n{steps}    return _softmax(y, 1, False), x\n"
    net, x = program(tmp_path, text), data(300, 700)
    blocks, buffer = set(), device.buffer

    def recording(size, is_lasting):
        made = buffer(size, is_lasting)
        blocks.update([made.block] * (size == x.nbytes))
        return made

    monkeypatch.setattr(device, "buffer", recording)
    with counting(device) as counts:
        y, same = net(x)
    assert counts == {"uploads": 1, "downloads": 1, "dispatches": 41}
    assert len(blocks) == 3
    assert np.array_equal(same, x) and not np.shares_memory(same, x)
    np.testing.assert_allclose(y, program(tmp_path, text, "reference")(x)[0], rtol=1e-5)


def test_rules_read_back_only_the_data_that_they_check(device, tmp_path):
    text = """def main(table: i32[5, 2], picks: i64[2], out: i32[2, 2]):
    split_with_sizes_copy.out(slice_copy.Tensor(table, 0, 0, 2), [2], out=[out])
    return embedding(add.Tensor(table, table), add.Tensor(picks, picks))
"""
    net, out = program(tmp_path, text), np.zeros((2, 2), np.int32)
    table = np.arange(10, dtype=np.int32).reshape(5, 2)
    with pytest.raises(OpError, match=r"program.ops:3.*indices holds 6, but weight int32\[5,2\]"):
        net(table, np.array([1, 3]), out)
    assert not out.any()
    with counting(device) as counts:
        assert net(table, np.array([2, 0]), out).tolist() == [[16, 18], [0, 2]]
    assert counts["downloads"] == 3  # the indices, the result and `out`
    assert out.tolist() == [[0, 1], [2, 3]]


def test_a_step_may_write_what_it_reads(tmp_path):
    text = """def main(y: f32[4]):
    rest = slice_copy.Tensor(y, 0, 0, 3)
    z = clone(y)
    split_with_sizes_copy.out(z, [1, 3], out=[z, rest])
    return z, rest
"""
    results = program(tmp_path, text)(np.arange(4, 8, dtype=np.float32))
    assert [each.tolist() for each in results] == [[4] * 4, [5, 6, 7]]
