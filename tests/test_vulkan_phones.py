"""What a phone's driver may lack: 64-bit types, a fifth storage buffer, and more."""

import re
import shutil
import subprocess

import numpy as np
import pytest
from conftest import missing
from vulkan_setup import (
    any_bits,
    call,
    check,
    counting,
    data,
    load_ops,
    minimal_device,
    validated_device,
)

import opforge
from opforge.core.errors import Unsupported
from opforge.runner.backends.vulkan.host.pipelines import Pipelines

DOUBLES = {
    "a + b": np.add,
    "a - b": np.subtract,
    "a * b": np.multiply,
    "a / b": np.divide,
    "round(a)": lambda a, b: np.round(a),
    "floor(a)": lambda a, b: np.floor(a),
    "(a < b) + 2 * (a == b) + 0.1": lambda a, b: (a < b) + 2 * (a == b) + 0.1,
}
LONGS = {
    "a + b": np.add,
    "a - b": np.subtract,
    "a * b": np.multiply,
    "a // b": np.floor_divide,
    "a % b": np.mod,
    "min(a, b) ^ (a >> (b & 63)) ^ (a << (b & 63))": lambda a, b: (
        np.minimum(a, b) ^ a >> (b & 63) ^ a << (b & 63)
    ),
}


@pytest.fixture(scope="module")
def phone():
    with minimal_device() as device:
        yield device


@pytest.fixture
def listings(monkeypatch):
    """Gives the disassembled SPIR-V of each pipeline that has been used."""
    if not shutil.which("spirv-dis"):
        missing("spirv-dis")
    codes, ready = {}, Pipelines.ready

    def noting(self, pipeline):
        codes[pipeline.code] = None
        ready(self, pipeline)

    def disassembled():
        runs = [subprocess.run(["spirv-dis"], input=c, capture_output=True) for c in codes]
        assert runs and not any(run.returncode for run in runs)
        codes.clear()
        return [run.stdout.decode() for run in runs]

    monkeypatch.setattr(Pipelines, "ready", noting)
    return disassembled


def pairs_of(edges, others):
    """Every pair of edges, and each other value with a random one and with a near one."""
    rng = np.random.default_rng(0)
    near = others.view(np.int64) ^ rng.integers(0, 1 << rng.integers(1, 58, others.size))
    near ^= rng.integers(0, 2, others.size) << 63
    first = [np.repeat(edges, edges.size), others, others]
    second = [np.tile(edges, edges.size), rng.permutation(others), near.view(others.dtype)]
    return np.concatenate(first), np.concatenate(second)


def results_of(formulas, a, b, folder):
    entry = {
        "args": "a: Real, b: Real" if a.dtype.kind == "f" else "a: Integer, b: Integer",
        "rules": "\n".join(f"y{i} = new(a.shape, a.dtype)" for i in range(len(formulas))),
        "map": "\n".join(f"y{i} = {text}" for i, text in enumerate(formulas)),
    }
    results = load_ops(folder, {"my::op": entry}).call("my::op", a, b, backend="vulkan")
    with np.errstate(all="ignore"):
        return [
            (text, got, formulas[text](a, b)) for text, got in zip(formulas, results, strict=True)
        ]


def test_float64_is_emulated_bit_for_bit(phone, tmp_path):
    info = np.finfo(np.float64)
    edges = [0, 0.5, 1, 1.5, 2.5, 3, 2**52 - 0.5, 2**53, 2.0**-53, info.max, info.tiny, 5e-324]
    edges = np.array([*edges, 1 + info.eps, 0.5 + info.eps / 2, np.inf, np.nan])
    bits = any_bits(1200, dtype="float64")
    modest = np.ldexp(data(1200, dtype="float64"), np.arange(1200) % 60 - 5)
    small = np.ldexp(data(600, dtype="float64"), -1015 - np.arange(600) % 50)
    a, b = pairs_of(np.concatenate([edges, -edges]), np.concatenate([bits, modest, small]))
    for text, got, want in results_of(DOUBLES, a, b, tmp_path):
        wrong = (got.view(np.int64) != want.view(np.int64)) & ~(np.isnan(got) & np.isnan(want))
        assert not wrong.any(), (text, a[wrong][0], b[wrong][0], got[wrong][0])


def test_int64_is_emulated_exactly(phone, tmp_path):
    edges = np.array([0, 1, 2, 3, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**53 + 1, 2**63 - 1])
    others = any_bits(3000, dtype="int64") >> np.arange(3000) % 60
    a, b = pairs_of(np.concatenate([edges, ~edges]), others)
    for text, got, want in results_of(LONGS, a, b, tmp_path):
        np.testing.assert_array_equal(got, want, text)


def test_ops_that_compute_in_64_bits(phone):
    large = np.array([[2**40 + 1, -(2**62), 7], [-1, 2**32, 2**31]])
    assert call("arange.start_step", 2**40, 2**40 + 6, 2).tolist() == [2**40 + n for n in (0, 2, 4)]
    check("arange.start_step", 0.1, 1e9, 1e7 + 0.3)
    assert call("cumsum", large, 1).tolist() == large.cumsum(1).tolist()
    assert call("amax", large, [1]).tolist() == [2**40 + 1, 2**32]


def test_a_float64_function_that_is_not_emulated_names_the_feature(phone):
    with pytest.raises(Unsupported, match=r"shader(Float|Int)64"):
        call("exp", data(3, dtype="float64"))


def test_a_product_and_a_convolution_bind_four_buffers_with_no_copies(phone):
    with counting(phone) as counts:
        check("addmm", data(19), data(21, 70), data(70, 19))
        check(
            "convolution", data(1, 3, 6, 6), data(5, 3, 3, 3), data(5), [1], [1], [1], False, [0], 1
        )
    assert counts["dispatches"] == 2


def test_more_tensors_share_a_binding(phone):
    check("native_layer_norm", data(5, 33), [33], data(33), data(33) + 1, 1e-5)
    check("max_pool2d_with_indices", data(1, 2, 9, 9, dtype="float16"), [3])


def test_a_map_is_cut_so_that_its_tensors_can_share_a_binding(phone, tmp_path):
    entry = {
        "args": "a: Float, b: Float, c: Float, d: Float, e: Float",
        "rules": "out = new(a.shape, a.dtype)",
        "map": "out = a + 2 * b + 4 * c + 8 * d + 16 * e",
    }
    parts = np.random.default_rng(0).integers(0, 99, (5, 3001)).astype(np.float32)
    with phone.restricted(binding_range=8192):
        got = load_ops(tmp_path, {"my::op": entry}).call("my::op", *parts, backend="vulkan")
    np.testing.assert_array_equal(got, 2.0 ** np.arange(5) @ parts)


def lengths_from_constants(listing):
    specialised = set(re.findall(r"(%\w+) = OpSpecConstant", listing))
    return specialised.intersection(re.findall(r"OpTypeArray %\w+ (%\w+)", listing))


def test_no_specialisation_constant_sizes_an_array(phone, listings):
    """MoltenVK before 1.3 would keep the default size."""
    image = data(1, 4, 8, 8)
    for weight, groups in [(data(4, 4, 3, 3), 1), (data(4, 1, 3, 3), 4), (data(4, 4, 1, 1), 1)]:
        for backend in ("vulkan", "vulkan-texture"):
            arguments = image, weight, data(4), [1], [0], [1], False, [0], groups
            opforge.call("convolution", *arguments, backend=backend)
    check("addmm", data(19), data(21, 70), data(70, 19))
    check("t_copy", data(96, 128, dtype="int64"))
    found = listings()
    assert len(found) >= 8 and not any(map(lengths_from_constants, found))
    sized = "%n = OpSpecConstant %uint 4\n%a = OpTypeArray %float %n"
    assert lengths_from_constants(sized)


def test_only_steps_whose_rounding_matters_are_precise(phone, listings):
    check("convolution", data(1, 3, 6, 6), data(5, 3, 3, 3), data(5), [1], [1], [1], False, [0], 1)
    check("mm", data(21, 70), data(70, 19))
    assert not any("NoContraction" in listing for listing in listings())
    check("mul.Tensor", data(3), data(3))
    assert all("NoContraction" in listing for listing in listings())


def test_rounding_to_even_takes_no_float_arithmetic(phone, listings):
    ties = np.array([0.5, -0.5, 1.5, 2.5, -3.5, 0.50000006, 2**23 - 0.5, 2**23 + 1], np.float32)
    assert call("round", ties).tobytes() == np.round(ties).tobytes()
    (listing,) = listings()
    assert not re.search("RoundingModeRTE|OpFAdd|OpFSub|RoundEven", listing)


def test_rounding_to_even_is_asked_for_where_it_is_offered(listings, monkeypatch):
    monkeypatch.setenv("OPFORGE_VULKAN_MINIMAL", "0")
    with validated_device() as device:
        if not device.features.float32_to_even:
            pytest.skip(f"{device.name} has no choice of rounding mode")
        check("mul.Tensor", data(3), data(3))
    assert all("RoundingModeRTE 32" in listing for listing in listings())
