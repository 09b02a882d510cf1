"""The texture backend, under the validation layers.

Most data is small whole numbers, whose sums are exact in any order. Every upload has NaN, or -1,
in its padding lanes and spare texels.
"""

import gc
import math
import re
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import registries
from conftest import missing

import opforge
from opforge.core.errors import OpError, Unsupported
from opforge.core.paths import GENERATED
from opforge.runner.backends.vulkan import host as vulkan
from opforge.runner.backends.vulkan.textures.layout import Layout

BACKEND = "vulkan-texture"
both_widths = pytest.mark.parametrize("bits", ["16", "32"])


@pytest.fixture(autouse=True)
def device(monkeypatch):
    monkeypatch.setenv("OPFORGE_VULKAN_VALIDATE", "1")
    monkeypatch.delenv("OPFORGE_VULKAN_INDEX", raising=False)
    if vulkan.status().missing:
        missing("Vulkan with a shader compiler and the validation layers")
    new_texels = Layout.new_texels
    monkeypatch.setattr(Layout, "new_texels", lambda layout: ~np.zeros_like(new_texels(layout)))
    return vulkan.open_device()


@pytest.fixture
def shaders(monkeypatch):
    """The name and index width of each shader that is asked for."""
    asked, pipeline = [], vulkan.Device.pipeline

    def noted(device, source, defines, constants):
        asked.append((source.stem.rpartition("texture_")[2], defines["OF_INDEX_BITS"]))
        return pipeline(device, source, defines, constants)

    monkeypatch.setattr(vulkan.Device, "pipeline", noted)
    return asked


def whole(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-9, 10, shape).astype(dtype)


def assert_same(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    wide = np.float64 if got.dtype == ml_dtypes.bfloat16 else got.dtype
    np.testing.assert_array_equal(got.astype(wide), expected.astype(wide))


def assert_right(op, *args):
    with np.errstate(invalid="ignore"):
        expected = opforge.call(op, *args, backend="reference")
    assert_same(opforge.call(op, *args, backend=BACKEND), expected)


def convolution(shape, kernel, stride=1, padding=0, dilation=1, groups=1, transposed=False, **kind):
    bias = whole(kernel[1] * groups if transposed else kernel[0], **kind)
    tensors = whole(*shape, **kind), whole(*kernel, **kind), bias
    return "convolution", *tensors, stride, padding, dilation, transposed, 0, groups


def counts(device):
    with device.batch() as batch:
        return np.array([batch.uploads, batch.dispatches, batch.downloads])


# Layout


@pytest.mark.parametrize("shape", [(), (9,), (3, 6), (2, 5, 7), (2, 8, 3, 5), (1, 3, 2, 2, 9)])
@pytest.mark.parametrize("limit", [8, 4096])
def test_an_element_lies_where_the_header_looks_for_it(shape, limit):
    layout = Layout.of(shape, 4, limit)
    assert max(layout.image_extent) <= limit
    offsets = np.arange(math.prod(shape), dtype=np.uint32).reshape(shape)
    texels = layout.pack(np.asfortranarray(offsets).reshape(shape)).reshape(-1, 4)
    outer, channel, inner = np.unravel_index(offsets, (layout.outer, layout.channels, layout.inner))
    index = (outer * -(-layout.channels // 4) + channel // 4) * layout.inner + inner
    assert np.array_equal(texels[index, channel % 4], offsets)
    back = np.empty_like(offsets)
    layout.unpack(texels.reshape(-1), back)
    assert np.array_equal(back, offsets)


def test_every_shader_takes_its_position_from_the_shared_header():
    files = [*(GENERATED / "texture").glob("*.comp"), *(vulkan.GLSL / "texture").glob("*.comp")]
    assert len(files) > 15
    for text in map(Path.read_text, files):
        assert '#include "indexing.glsl"' in text
        assert re.search(r"of_position \w+ = of_position_of\(index, ", text)
        assert "gl_" not in text


# Maps


@both_widths
@pytest.mark.parametrize(
    "other",
    [
        (2, 6, 3, 5),
        (1, 6, 1, 1),
        (2, 1, 3, 5),
        (6, 3, 5),
        (6, 1, 1),
        (3, 5),
        (5,),
        (),
        (2, 6, 1, 5),
    ],
    ids=str,
)
def test_broadcasting_along_every_dim(other, bits, monkeypatch, shaders):
    monkeypatch.setenv("OPFORGE_VULKAN_INDEX", bits)
    assert_right("add.Tensor", whole(2, 6, 3, 5), whole(*other))
    assert {width for _, width in shaders} == {int(bits)}


def test_any_rank_folds_onto_three_axes():
    assert_right("add.Tensor", whole(2, 5, 1, 3, 1, 2, 1, 3), whole(5, 2, 1, 3, 1, 2, 1))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int16, np.int64, ml_dtypes.bfloat16, float])
def test_every_size_of_element_keeps_its_bits(dtype):
    random = np.random.default_rng(0).integers(0, 2 if dtype is bool else 120, 480, np.uint8)
    a, b = random.view(dtype)[:60].reshape(2, 2, 5, 3)
    assert_right("where.self", whole(2, 5, 3) > 0, a, b[:, ::-1])


def test_a_coordinate_past_16_bits_widens_the_index(shaders):
    for columns, bits in ((65_536, 16), (65_537, 32)):
        assert_right("add.Tensor", whole(1, 5, columns), whole(1, 5, 1))
        assert shaders.pop()[1] == bits


def test_a_device_without_16_bit_integers_uses_32(device, shaders):
    with device.restricted(int16=False):
        assert_right("add.Tensor", whole(2, 5), whole(2, 5))
    assert shaders.pop()[1] == 32


def test_an_empty_tensor_dispatches_nothing(device):
    before = counts(device)
    assert_right("add.Tensor", whole(3, 0, 2), whole(2))
    assert_right(*convolution((0, 3, 5, 5), (3, 1, 3, 3), groups=3))
    assert np.array_equal(counts(device), before)


# Convolution

FORMS = [
    ("depthwise_tiled", convolution((2, 6, 9, 11), (6, 1, 3, 3), padding=1, groups=6)),
    ("depthwise_tiled", convolution((1, 3, 12, 13), (9, 1, 4, 5), [2, 2], [1, 2], groups=3)),
    ("depthwise_tiled", convolution((2, 5, 14), (5, 1, 3), padding=2, groups=5)),
    ("depthwise", convolution((2, 7, 9, 8), (7, 1, 3, 2), [3, 1], 2, [2, 3], groups=7)),
    ("depthwise", convolution((2, 5, 4, 5, 6), (10, 1, 2, 3, 2), padding=1, groups=5)),
    ("pointwise", convolution((2, 7, 5, 6), (9, 7, 1, 1))),
    ("pointwise", convolution((2, 9, 3, 4, 9), (6, 9, 1, 1, 1), [2, 1, 2], [0, 1, 1])),
    ("pointwise", convolution((3, 10, 1, 1), (5, 10, 1, 1))),
    ("general", convolution((2, 5, 6, 7), (6, 5, 3, 2), [1, 2], 1)),
    ("general", convolution((2, 9, 7), (6, 3, 3), dilation=2, groups=3)),
    ("general", convolution((2, 8, 3, 4), (8, 4, 3, 2), [2, 3], 1, groups=2, transposed=True)),
]


@pytest.mark.parametrize(("form", "call"), FORMS, ids=[form for form, _ in FORMS])
def test_each_form_of_convolution(form, call, shaders):
    assert_right(*call)
    assert shaders[-1] == (form, 16)


@pytest.mark.parametrize("case", [0, 3, 5, 8])
def test_convolution_on_refolded_images_in_32_bits(case, device, monkeypatch):
    monkeypatch.setenv("OPFORGE_VULKAN_INDEX", "32")
    with device.restricted(image_extent=8, workgroup_count=(2, 64, 1)):
        assert_right(*FORMS[case][1])
    with device.restricted(image_extent=6):
        assert_right(*convolution((1, 5, 7, 7), (5, 1, 3, 3), padding=1, groups=5))


@pytest.mark.parametrize("dtype", [np.float16, np.int8, np.int64])
def test_convolution_in_other_dtypes(dtype):
    assert_right(*convolution((1, 7, 3, 5), (5, 7, 1, 1), dtype=dtype))


@both_widths
def test_a_depthwise_convolution_with_more_than_65536_output_texels(bits, monkeypatch, shaders):
    monkeypatch.setenv("OPFORGE_VULKAN_INDEX", bits)
    assert_right(*convolution((1, 6, 190, 181), (6, 1, 3, 3), padding=1, groups=6))
    assert_right(*convolution((1, 6, 190, 181), (6, 1, 3, 3), padding=2, dilation=2, groups=6))
    assert shaders == [("depthwise_tiled", int(bits)), ("depthwise", int(bits))]


def test_a_row_past_16_bits_and_the_image_extent(shaders):
    assert_right(*convolution((1, 2, 70_000), (2, 1, 3), padding=1, groups=2))
    assert shaders == [("depthwise_tiled", 32)]


@pytest.mark.parametrize("case", [0, 4, 5, 9])
def test_an_infinity_reaches_only_the_outputs_that_read_it(case):
    op, x, *rest = FORMS[case][1]
    x = x.copy()
    x[0, -1].flat[3], x[1, 0].flat[-1] = np.inf, np.nan
    assert_right(op, x, *rest)


@pytest.mark.parametrize("kernel", [(1, 40_000, 1), (1, 1, 40_000), (1, 200, 200)], ids=str)
def test_a_long_sum_keeps_its_small_terms(kernel):
    tenths, ones = np.full(kernel, 0.1, np.float32), np.ones(kernel, np.float32)
    call = "convolution", tenths, ones, None, 1, 0, 1, False, 0, 1
    assert opforge.call(*call, backend=BACKEND).item() == pytest.approx(4000, rel=1e-5)


def test_a_step_that_is_never_taken_may_be_huge():
    assert_right(*convolution((1, 2, 3, 9), (2, 1, 1, 3), [2**40, 1], 0, [2**40, 1], groups=2))


@pytest.mark.slow
def test_a_sample_passes_gpu_assisted_validation(monkeypatch):
    monkeypatch.setenv("OPFORGE_VULKAN_VALIDATE", "gpu")
    assert_right("add.Tensor", whole(2, 6, 3, 5), whole(6, 3, 1))
    assert_right(*FORMS[3][1])
    assert_right(*FORMS[7][1])


# Limits


def test_a_tensor_too_large_for_any_image_names_the_limit(device):
    with device.restricted(image_extent=4, workgroup_count=(1, 1, 1)):
        assert_right("add.Tensor", whole(256), whole(256))
        assert_right("add.Tensor", whole(128, dtype=np.int64), whole(128, dtype=np.int64))
        for x in (whole(257), whole(129, dtype=np.int64)):
            with pytest.raises(Unsupported, match="maxImageDimension3D"):
                opforge.call("add.Tensor", x, x, backend=BACKEND)


@pytest.mark.parametrize(
    "call",
    [
        lambda n: convolution((1, 4 * n, 2), (1, 4 * n, 1)),
        lambda n: convolution((1, 1, n), (1, 1, n - 2)),
        lambda n: convolution((1, n - 4, 2), (2, n // 2 - 2, 2), groups=2),
    ],
    ids=["pointwise", "depthwise", "general"],
)
def test_a_long_sum_is_right_up_to_the_loop_cap_and_refused_past_it(call, device):
    assert_right(*call(65_000))
    with device.restricted(loop_iterations=65_535), pytest.raises(Unsupported, match="loop cap"):
        opforge.call(*call(65_600), backend=BACKEND)


def test_other_families_are_unsupported_but_still_checked():
    with pytest.raises(Unsupported, match="texture shaders"):
        opforge.call("mm", whole(2, 3), whole(3, 2), backend=BACKEND)
    with pytest.raises(OpError):
        opforge.call("mm", whole(2, 3), whole(2, 2), backend=BACKEND)


# Programs

BLOCK = """
def main(x: f32[1, 6, 9, 10], a: f32[10, 6, 1, 1], b: f32[10, 1, 3, 3], c: f32[6, 10, 1, 1]):
    wide = hardtanh(convolution(x, a, None, [1], [0], [1], False, [0], 1), 0, 6)
    mixed = convolution(wide, mul.Scalar(b, 2), None, [1], [1], [1], False, [0], 10)
    return add.Tensor(x, convolution(mixed, c, None, [1], [0], [1], False, [0], 1))
"""


@pytest.mark.parametrize("setting", ["STAGING=0", "STAGING=1"])
def test_a_programs_values_stay_on_the_device(setting, tmp_path, monkeypatch):
    monkeypatch.setenv(*f"OPFORGE_VULKAN_{setting}".split("="))
    (tmp_path / "block.ops").write_text(BLOCK)
    inputs = whole(1, 6, 9, 10), whole(10, 6, 1, 1), whole(10, 1, 3, 3), whole(6, 10, 1, 1)
    before = counts(vulkan.open_device())
    got = opforge.program(tmp_path / "block.ops", backend=BACKEND)(*inputs)
    uploads, _, downloads = counts(vulkan.open_device()) - before
    assert (uploads, downloads) == (4, 1)
    assert_same(got, opforge.program(tmp_path / "block.ops", backend="reference")(*inputs))


OWN_OPS = """
ops:
  acme::views:
    doc: Reads a tensor through views.
    args: "x: f32[4, 10, 3]"
    rules: |
      odd = slice(x, 1, 1, 5, 2)
      front = slice(x, 1, 0, 5, 1)
      turned = slice(permute(reshape(x, [3, 10, 4]), [2, 1, 0]), 1, 5, 5, 1)
      index = positions(odd.shape)
      total = new(odd.shape, f32, [2, 0, 1])
      sign = new(odd.shape, bool)
    map: |
      total = odd + 20 * front + 400 * turned + 8000 * index
      sign = odd > 0
  acme::divide:
    doc: Has a rule that reads data.
    args: "x: i32[N], by: i32[N]"
    rules: |
      out = new(x.shape, i32)
      assert all(1 <= v < 100 for v in by.data), "by holds {v}"
    map: out = x // by
"""


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    return registries.load(tmp_path_factory.mktemp("own"), OWN_OPS)


def test_a_users_op_may_read_views_and_make_two_results(own):
    x = whole(4, 10, 3)
    total, sign = own.call("acme::views", x, backend=BACKEND)
    views = x[:, 1::2] + 20 * x[:, :5] + 400 * x.reshape(3, 10, 4).T[:, 5:]
    assert_same(total, views + 8000 * np.arange(60, dtype=np.float32).reshape(4, 5, 3))
    assert_same(sign, x[:, 1::2] > 0)
    assert total.transpose(2, 0, 1).flags.c_contiguous


def test_a_rule_sees_data_that_was_made_on_the_device(own, tmp_path):
    (tmp_path / "less.ops").write_text(
        "def main(x: i32[5], by: i32[5]):\n    return acme.divide(x, sub.Tensor(by, 1))\n"
    )
    divide = own.program(tmp_path / "less.ops", backend=BACKEND)
    x, by = np.full(5, 60, np.int32), np.arange(2, 7, dtype=np.int32)
    assert divide(x, by).tolist() == [60, 30, 20, 15, 12]
    with pytest.raises(OpError, match=r"less\.ops:2:.*by holds 0"):
        divide(x, by - 1)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_10000_calls_leak_no_memory_or_handles(device):
    operands = [whole(1, 5, n) for n in range(1, 11)]

    def state_after(rounds):
        for x in operands * rounds:
            for backend in ("vulkan", BACKEND):
                opforge.call("add.Tensor", x, x, backend=backend)
        gc.collect()
        return device.usage(), sys.getallocatedblocks(), resident_bytes()

    before, after = state_after(30), state_after(500)
    assert after[0] == before[0]
    assert after[1] - before[1] < 500
    assert after[2] - before[2] < 1 << 20
