"""Matrix products, convolution and remap on storage buffers, under the validation layers."""

import ml_dtypes
import numpy as np
import pytest
import registries
import test_remap
from conftest import missing

import opforge
from opforge.checker.verdict.verify import verify
from opforge.core.errors import Unsupported
from opforge.runner.backends import get_backend
from opforge.runner.backends.vulkan import host as vulkan
from opforge.runner.backends.vulkan.buffers.kernels import Kernels
from opforge.runner.backends.vulkan.buffers.launchers.matmul import Path

CATALOG = opforge.load()
RNG = np.random.default_rng(0)
VIEWS = """
ops:
  test::turned_product:
    args: "a: Real[B, K, M], b: Real[B, N, K], bias: Real[M, 1] | None = None"
    rules: |
      out = new([B, M, N], a.dtype)
      left = permute(a, [0, 2, 1])
      right = permute(b, [0, 2, 1])
      place = positions([N])
    matmul: out = max(DOT(left, right) + default(bias, 0), 0) + place
"""
both_widths = pytest.mark.parametrize("bits", [16, 32])


@pytest.fixture(scope="module", autouse=True)
def validated():
    status = vulkan.status()
    if status.missing or not status.validation_layers:
        missing("Vulkan with a shader compiler and the validation layers")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPFORGE_VULKAN_VALIDATE", "1")
        patch.delenv("OPFORGE_VULKAN_INDEX", raising=False)
        yield


@pytest.fixture
def device():
    return vulkan.open_device()


@pytest.fixture
def dispatches(monkeypatch):
    """Each one's shader variant, options, index width and bound tensors."""
    seen, dispatch = [], Kernels.dispatch

    def watched(self, shader, tensors, rows, groups, options=(), index_bits=32, **rest):
        variant = shader.source.stem.partition(".")[2]
        seen.append(
            {"variant": variant, "options": list(options), "bits": index_bits}
            | {"elements": [bound.tensor.numel for bound in tensors]}
        )
        dispatch(self, shader, tensors, rows, groups, options, index_bits, **rest)

    monkeypatch.setattr(Kernels, "dispatch", watched)
    return seen


def column(dispatches, key):
    return [each[key] for each in dispatches]


def paths(dispatches):
    return [options[0] for options in column(dispatches, "options")]


def drawn(*shape, dtype=np.float32):
    """Integers take their whole range, so that products wrap."""
    if np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        return RNG.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    return RNG.standard_normal(shape).astype(dtype)


def small(*shape):
    """Whole numbers, whose sums are exact in any order: one lost term shows."""
    return RNG.integers(1, 4, shape).astype(np.float32) * RNG.choice(np.float32([-1, 1]), shape)


def check(name, *args, **kwargs):
    comparison = verify(*CATALOG.resolve(name, args, kwargs), get_backend("vulkan")).comparison
    assert comparison.problem is None


def check_exactly(name, *args):
    got, expected = (opforge.call(name, *args, backend=b) for b in ("vulkan", "reference"))
    np.testing.assert_array_equal(got, expected, strict=True)


def convolution(image, weight, stride=1, padding=0, dilation=1, transposed=False, make=small):
    groups = 2 if transposed else image[1] // weight[1]
    bias = make(weight[1] * groups if transposed else weight[0])
    geometry = [np.ravel(each).tolist() for each in (stride, padding, dilation)]
    return "convolution", make(*image), make(*weight), bias, *geometry, transposed, [0], groups


@pytest.mark.parametrize(
    ("batch", "m", "k", "n", "expected"),
    [
        (3, 33, 70, 65, [Path.TILES]),
        (16, 129, 17, 130, [Path.TILES]),  # enough work for tall tiles
        (1, 1, 300, 131, [Path.DOTS]),
        (2, 131, 300, 1, [Path.DOTS]),
        (500, 5, 3, 7, [Path.DOTS]),
        (1, 20, 2000, 20, [Path.TILES, Path.TOTALS]),
        (1, 1, 70_001, 1, [Path.DOTS, Path.TOTALS]),
    ],
)
def test_each_path_of_a_product(dispatches, batch, m, k, n, expected):
    check_exactly("bmm", small(batch, m, k), small(batch, k, n))
    assert paths(dispatches) == expected


@pytest.mark.parametrize(
    "dtype", ["uint8", "int8", "int16", "int32", "int64", "float16", ml_dtypes.bfloat16, "float64"]
)
def test_products_in_every_dtype(device, dtype):
    if not getattr(device.features, str(dtype), True) and np.dtype(dtype).itemsize == 8:
        pytest.skip(f"{device.name} has no {dtype}")
    a, b = drawn(21, 70, dtype=dtype), drawn(70, 19, dtype=dtype)
    check("addmm", drawn(19, dtype=dtype), a, b, beta=2, alpha=3)


def test_a_dtype_that_the_device_lacks_is_emulated(device):
    with device.restricted(float64=False):
        check("mm", drawn(2, 9, dtype="float64"), drawn(9, 2, dtype="float64"))


def test_16_bit_floats_accumulate_in_float32():
    ones = np.ones((1, 4096), np.float16)  # a float16 sum of ones stops at 2048
    assert opforge.call("mm", ones, ones.T, backend="vulkan").item() == 4096


@pytest.mark.parametrize("size", [1, 20])
def test_a_product_of_no_terms(size):
    check_exactly("addmm", small(size), small(size, 0), small(0, size))
    check_exactly("mm", small(size, 0), small(0, size))


def test_an_empty_result_dispatches_nothing(dispatches):
    check_exactly("mm", small(0, 3), small(3, 4))
    check_exactly(*convolution([0, 2, 5], [2, 2, 3]))
    assert not dispatches


def test_long_sums_are_blocked():
    a, b = np.full((20, 30_000), 0.1, np.float32), np.ones((30_000, 20), np.float32)
    product = opforge.call("mm", a, b, backend="vulkan")
    np.testing.assert_allclose(product, 3000, rtol=2e-6)  # one running sum misses by 1e-4


@pytest.mark.parametrize(("m", "n"), [(37, 70), (1, 70), (70, 1)])
def test_a_formula_on_factors_in_the_other_layout(tmp_path_factory, m, n):
    mine = registries.load(tmp_path_factory.mktemp("views"), VIEWS)
    a, b, bias = small(2, 50, m), small(2, n, 50), small(m, 1)
    expected = np.maximum(a.swapaxes(1, 2) @ b.swapaxes(1, 2) + bias, 0) + np.arange(n)
    got = mine.call("test::turned_product", a, b, bias, backend="vulkan")
    np.testing.assert_array_equal(got, expected)


def test_sums_longer_than_the_loop_cap():
    check_exactly("mm", small(12, 70_000), small(70_000, 12))
    check_exactly("bmm", small(70, 1, 5000), small(70, 5000, 32))
    image, weight = small(70_004), small(70_000)
    tensors, geometry = (image[None, None], weight[None, None]), ([1], [0], [1], False, [0], 1)
    got = opforge.call("convolution", *tensors, None, *geometry, backend="vulkan")
    np.testing.assert_array_equal(got[0, 0], np.correlate(image, weight))
    check_exactly(*convolution([1, 70_000, 1, 3], [2, 70_000, 1, 1]))


def test_a_loop_cap_too_low_for_any_sum_is_named(device):
    with device.restricted(loop_iterations=100), pytest.raises(Unsupported, match="loop cap"):
        check_exactly("mm", small(2, 2), small(2, 2))


LESSER_DEVICES = {
    "binding size": {"binding_range": 16384},
    "workgroup count": {"workgroup_count": (2, 2, 1)},
    "loop cap": {"loop_iterations": 2000},
}
SPLIT_CALLS = {
    "tiles": ("addmm", small(150), small(70, 90), small(90, 150)),
    "row": ("addmm", small(1, 1), small(1, 200), small(200, 300)),
    "column": ("addmm", small(300, 1), small(300, 600), small(600, 1)),
    "general": convolution([2, 6, 41, 37], [10, 3, 3, 4], [2, 1], [3, 2], [1, 2]),
    "transposed": convolution([1, 8, 35, 33], [8, 3, 3, 4], [2, 3], [1, 4], [2, 1], True),
    "depthwise": convolution([2, 3, 45, 40], [6, 1, 7, 5], 1, 2),
    "pointwise": convolution([3, 40, 20, 24], [7, 40, 1, 1]),
}


@pytest.mark.parametrize("call", SPLIT_CALLS.values(), ids=SPLIT_CALLS)
@pytest.mark.parametrize("limits", LESSER_DEVICES.values(), ids=LESSER_DEVICES)
def test_work_past_a_limit_is_split(device, dispatches, call, limits):
    with device.restricted(**limits):
        check_exactly(*call)
    assert len(dispatches) > 1


def test_a_factor_larger_than_128_mib(device, dispatches):
    matrix = np.resize(small(1009), (4200, 8192))
    vector = small(8192, 1)
    with device.restricted(binding_range=2**27):
        got = opforge.call("mm", matrix, vector, backend="vulkan")
    np.testing.assert_array_equal(got, matrix @ vector)
    assert len(dispatches) > 1


CONVOLUTIONS = {
    "1-D": ("", convolution([2, 4, 19], [6, 2, 3], 2, 1, 2)),
    "3-D": ("", convolution([1, 3, 5, 6, 7], [5, 3, 2, 3, 2], [1, 2, 1], [1, 0, 2], [2, 1, 1])),
    "3-D by channel": ("", convolution([1, 3, 5, 6, 7], [3, 1, 3, 3, 3], 1, 1)),
    "transposed": ("", convolution([2, 4, 5, 6], [4, 3, 3, 2], [2, 3], 1, [1, 2], True)),
    "strided 1x1": ("", convolution([1, 5, 7, 7], [6, 5, 1, 1], 2)),
    "depthwise": ("depthwise", convolution([2, 5, 9, 11], [5, 1, 3, 3], 1, 1)),
    "depthwise, stride 2": ("depthwise", convolution([1, 3, 17, 9], [6, 1, 5, 5], 2, 2)),
    "depthwise, dilated": ("depthwise", convolution([1, 3, 17, 9], [3, 1, 3, 2], 1, 1, 2)),
    "depthwise, 1-D": ("depthwise", convolution([2, 3, 17], [3, 1, 4], 3, 2)),
    "pointwise": ("pointwise", convolution([2, 70, 5, 7], [9, 70, 1, 1])),
    "pointwise, wide": ("pointwise", convolution([1, 6, 2, 3, 4], [66, 3, 1, 1, 1])),
    "pointwise, transposed": ("pointwise", convolution([1, 6, 9], [6, 5, 1], transposed=True)),
}


@both_widths
@pytest.mark.parametrize(("variant", "call"), CONVOLUTIONS.values(), ids=CONVOLUTIONS)
def test_each_convolution_shader(device, monkeypatch, dispatches, variant, call, bits):
    monkeypatch.setenv("OPFORGE_VULKAN_INDEX", str(bits))
    check_exactly(*call)
    assert column(dispatches, "variant") == [variant]
    assert column(dispatches, "bits") == [bits if device.features.int16 else 32]


@pytest.mark.parametrize("dtype", ["int8", "float16"])
@pytest.mark.parametrize("weight", [[4, 4, 2, 2], [4, 1, 3, 3], [4, 4, 1, 1]], ids=str)
def test_narrow_convolutions(dtype, weight):
    check(*convolution([1, 4, 6, 6], weight, make=lambda *shape: drawn(*shape, dtype=dtype)))


@pytest.mark.parametrize(
    ("image", "weight", "bits"),
    [
        ([1, 32, 56, 56], [32, 1, 3, 3], 16),  # more than 65,536 results, with small coordinates
        ([1, 1, 65_538], [1, 1, 3], 16),
        ([1, 1, 65_539], [1, 1, 3], 32),
        ([1, 65_536, 2], [65_536, 1, 2], 16),
        ([1, 65_537, 2], [65_537, 1, 2], 32),
        ([1, 1, 262_144], [2, 1, 1], 16),  # four pixels to an invocation
        ([1, 1, 262_145], [2, 1, 1], 32),
        ([1, 2, 65_537], [2, 2, 2], 16),
        ([1, 2, 65_538], [2, 2, 2], 32),
    ],
    ids=str,
)
def test_16_bit_positions_only_where_they_fit(device, dispatches, image, weight, bits):
    check_exactly(*convolution(image, weight))
    assert column(dispatches, "bits") == [bits if device.features.int16 else 32]


def test_steps_past_32_bits():
    image, weight, far = small(1, 2, 3), small(2, 2, 1), 2**40
    rest = [1], False, [0], 1
    got = opforge.call("convolution", image, weight, None, [far], [far], *rest, backend="vulkan")
    expected = np.zeros((1, 2, 3), np.float32)
    expected[0, :, 1] = weight[:, :, 0] @ image[0, :, 0]
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("transposed", [False, True])
def test_an_infinite_weight_meets_padding_but_not_gaps(transposed):
    call = convolution([1, 2, 4], [2, 2, 3], 2, 1, transposed=transposed)
    call[2][0, 0, 0] = np.inf
    check_exactly(*call)


def check_remap(arguments):
    ours, theirs = (
        arguments | {name: arguments[name].copy() for name in ("values", "row_util")} for _ in "ab"
    )
    opforge.call(test_remap.OP, backend="vulkan", **ours)
    opforge.call(test_remap.OP, backend="cpu", **theirs)
    np.testing.assert_array_equal(ours["values"], theirs["values"])
    np.testing.assert_array_equal(ours["row_util"].view("u4"), theirs["row_util"].view("u4"))


def jagged(rows, dtype=np.int64, with_full=False, lengths=(0, 1, 40, 600)):
    rng = np.random.default_rng(5)
    return test_remap.random_call(rng, dtype, 4, 11, [rows, rows // 3], lengths, with_full)


dense_and_sparse = pytest.mark.parametrize("rows", [900, 60_000])


@dense_and_sparse
@pytest.mark.parametrize(("dtype", "with_full"), [(np.int32, True), (np.int64, False)])
@pytest.mark.parametrize("update", [True, False])
def test_remap_has_the_bits_of_the_cpu(rows, dtype, with_full, update):
    check_remap(jagged(rows, dtype, with_full) | {"update_util": update})


@dense_and_sparse
@pytest.mark.parametrize("limits", list(LESSER_DEVICES.values())[:2], ids=list(LESSER_DEVICES)[:2])
def test_remap_past_a_limit(device, dispatches, rows, limits):
    arguments = jagged(rows, with_full=rows > 1000)
    check_remap(arguments)
    unsplit = len(dispatches)
    with device.restricted(**limits):
        check_remap(arguments)
    assert len(dispatches) > 2 * unsplit


def test_remap_adds_as_the_cpu_does_to_any_float():
    rows = 60_000
    counts = RNG.integers(0, 9, rows)
    any_bits = RNG.integers(2**32, size=rows, dtype=np.uint32)
    near = RNG.integers(100 << 23, 156 << 23, rows, np.uint32) | any_bits & 2**31
    ties = near & ~np.uint32(2**19 - 1)
    cancelling = (-counts.astype(np.float32)).view(np.uint32) + any_bits % 3 - 1
    specials = np.uint32([0, 1, 0x7FFFFF, 0x7F7FFFFF, 0x7F800000, 0x7F800001, 0x7FC01234])
    edges = RNG.choice(specials, rows) | any_bits & 2**31
    util = np.choose(np.arange(rows) % 5, [any_bits, near, ties, cancelling, edges])
    check_remap(test_remap.one_feature(np.repeat(np.arange(rows), counts), util.view(np.float32)))


def test_remap_moves_only_the_used_rows_of_a_huge_table(dispatches):
    rows, used = 100_000_000, [0, 54_321_987, 99_999_999]
    address, util = np.zeros(rows, np.int64), np.zeros(rows, np.float32)
    address[used] = 7, 8, 9
    arguments = test_remap.one_feature([*used, used[1]], util, address_lookup=address)
    opforge.call(test_remap.OP, backend="vulkan", **arguments)
    assert arguments["values"].tolist() == [7, 8, 9, 8]
    assert util[used].tolist() == [1, 2, 1]
    assert max(map(max, column(dispatches, "elements"))) == 4


TWICE = """
def main(tables: i32[11], lengths: i64[11], offsets: i64[11], values: i64[{count}],
         address: i64[{rows}], util: f32[{rows}], edges: i64[5]):
    other = clone(values)
    fbgemm.remap_indices_update_utils(0, tables, lengths, offsets, other, address, util, edges)
    fbgemm.remap_indices_update_utils(0, tables, lengths, offsets, values, address, util, edges)
    return other
"""


@pytest.mark.parametrize("binding_range", [2**27, 2**17])
def test_remap_of_tables_that_stay_on_the_device(device, tmp_path, binding_range):
    arrays = [value for value in jagged(60_000).values() if isinstance(value, np.ndarray)]
    path = tmp_path / "twice.ops"
    path.write_text(TWICE.format(count=arrays[3].size, rows=arrays[4].size))
    effects = {}
    for backend in ("vulkan", "cpu"):
        inputs = [array.copy() for array in arrays]
        with device.restricted(binding_range=binding_range):
            result = opforge.program(path, backend=backend)(*inputs)
        effects[backend] = [array.tobytes() for array in (result, *inputs)]
    assert effects["vulkan"] == effects["cpu"]


@pytest.mark.slow
def test_a_sample_under_gpu_assisted_validation(monkeypatch):
    monkeypatch.setenv("OPFORGE_VULKAN_VALIDATE", "gpu")
    check_exactly("addmm", small(19), small(21, 35), small(35, 19))
    check_exactly("mm", small(1, 3001), small(3001, 3))
    for name in ("transposed", "depthwise, stride 2", "pointwise"):
        check_exactly(*CONVOLUTIONS[name][1])
    check_remap(jagged(60_000, lengths=[0, 7]))
    assert vulkan.open_device().validation == "gpu"
