"""The float8 dtypes: casts against PyTorch's, refusals, files and `_scaled_mm`."""

import numpy as np
import pytest
import registries
from every_backend import each_backend

import opforge
from opforge.cli.main import main
from opforge.core import dtypes
from opforge.core.arrays import NUMPY_DTYPES, converted
from opforge.core.errors import OpError
from opforge.core.tensor_files import TensorFile, load_tensor, save_tensors
from opforge.core.torch_tensors import as_array

backend = each_backend()
each_float8 = pytest.mark.parametrize("name", dtypes.FLOAT8)
E4M3, E5M2 = (NUMPY_DTYPES[name] for name in dtypes.FLOAT8)


def every_value(name):
    return np.arange(256, dtype=np.uint8).view(NUMPY_DTYPES[name])


def round_every_tie(name):
    """Each value and each midpoint, the one past the largest too, with their float32 neighbours."""
    values = every_value(name)[:128].astype(np.float32)
    values = values[np.isfinite(values)]
    values = np.append(values, 2 * values[-1] - values[-2])
    far = np.float32([1e-40, 1e-20, 1e6, 3e38])
    marks = np.concatenate([values, (values[1:] + values[:-1]) / 2, far])
    sizes = [np.nextafter(marks, np.float32(0)), marks, np.nextafter(marks, np.float32(np.inf))]
    sizes = np.concatenate([*sizes, np.float32([np.inf, np.nan])])
    return np.concatenate([sizes, -sizes])


def in_torch(torch, array):
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


def assert_cast_as_in_torch(torch, array, name, backend):
    got = opforge.call("_to_copy", array, dtype=name, backend=backend)
    expected = as_array(in_torch(torch, array).to(getattr(torch, name)))
    assert got.dtype == expected.dtype
    is_nan, bits = expected != expected, f"u{got.itemsize}"
    assert np.array_equal(got != got, is_nan)
    np.testing.assert_array_equal(got.view(bits)[~is_nan], expected.view(bits)[~is_nan])


@each_float8
def test_every_value_and_every_tie_is_pytorchs(name, backend, torch):
    assert_cast_as_in_torch(torch, every_value(name), "float32", backend)
    assert_cast_as_in_torch(torch, round_every_tie(name), name, backend)


@pytest.mark.slow
@each_float8
def test_casts_from_and_to_every_dtype_are_pytorchs(name, backend, torch):
    values = every_value(name)
    for other in dtypes.CONVERTIBLE:
        if backend == "tosa" and other in ("int64", "float64"):
            lost = (values, other) if other == "int64" else (values.astype(other), name)
            with pytest.raises(opforge.Unsupported, match=f"no {other}"):
                opforge.call("_to_copy", lost[0], dtype=lost[1], backend=backend)
            if other == "float64":  # widening loses nothing
                assert_cast_as_in_torch(torch, values, other, backend)
            continue
        sources, given = values, converted(round_every_tie(name), other)
        if other in dtypes.INTEGERS:  # PyTorch leaves the rest undefined
            sources = values[np.isfinite(values)]
        if other == "float64":  # which is rounded twice
            given = np.concatenate([given, given * (1 + 2.0**-40)])
        assert_cast_as_in_torch(torch, sources, other, backend)
        assert_cast_as_in_torch(torch, given, name, backend)


@each_float8
def test_the_reference_and_folded_constants_are_pytorchs(name, torch):
    ties = round_every_tie(name)
    assert_cast_as_in_torch(torch, ties, name, "reference")
    expected = in_torch(torch, ties).to(getattr(torch, name)).float()
    np.testing.assert_array_equal(converted(ties, name).astype(np.float32), expected)


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_strided_casts(backend):
    values = np.resize(every_value("float8_e4m3fn"), 1400)[::2]
    wide, narrow = np.zeros(2100, np.float32)[::3], np.zeros(1400, E4M3)[::-2]
    opforge.call("copy_", wide, values, backend=backend)
    np.testing.assert_array_equal(wide, values.astype(np.float32))
    opforge.call("copy_", narrow, wide, backend=backend)
    assert narrow.tobytes() == values.tobytes()


@each_float8
def test_arithmetic_says_to_cast(name):
    x, narrow = np.ones(3, np.float32), np.ones(3, NUMPY_DTYPES[name])
    for _ in range(2):  # the second call of an op is read in C
        with pytest.raises(OpError, match=f"other is {name}, .* cast with _to_copy"):
            opforge.call("add.Tensor", x, narrow)
        with pytest.raises(OpError, match=f"dtype is {name}, .* cast with _to_copy"):
            opforge.call("zeros", [2], dtype=name)
        with pytest.raises(OpError, match="float8 is never promoted"):
            opforge.call("cat", [x, narrow])
        opforge.call("add.Tensor", x, x)
        opforge.call("zeros", [2], dtype="float32")
        assert opforge.call("cat", [narrow, narrow]).dtype == narrow.dtype


def test_torch_tensors_go_in_and_come_out(torch):
    x = torch.randn(3, 5).to(torch.float8_e5m2)
    out = torch.empty(5, 3, dtype=x.dtype)
    opforge.call("t_copy", x, out=out)
    assert torch.equal(out.view(torch.uint8), x.T.view(torch.uint8))


def test_safetensors_files_are_pytorchs(torch, tmp_path):
    from safetensors.torch import load_file

    tensors = {name: every_value(name).reshape(16, 16).T for name in dtypes.FLOAT8}
    save_tensors(path := tmp_path / "w.safetensors", {"first": np.ones(3, np.float32), **tensors})
    for name, array in tensors.items():
        for loaded in (load_tensor(TensorFile(path, name)), as_array(load_file(path)[name])):
            assert (loaded.dtype, loaded.shape) == (array.dtype, array.shape)
            assert loaded.tobytes() == array.tobytes()


@pytest.mark.parametrize("word", ["f8e4m3@500", "f8e4m3@inf", "f8e5m2@1e6"])
def test_a_typed_value_must_fit(word, capsys):
    assert main(["run", "clone", word]) == 2
    assert "does not fit float8_e" in capsys.readouterr().err


def test_scaled_mm(backend):
    a, b = np.array([[1, 2], [3, 448]], E4M3), np.array([[1, -2], [0.5, 4]], E5M2)
    rows, columns = np.float32([[2], [1]]), np.float32([[1, 0.5]])
    bias = np.float32([0.25, 1])
    got = opforge.call("_scaled_mm", a, b, rows, columns, bias, None, "f32", backend=backend)
    assert got.tolist() == [[4.25, 7], [227.25, 894]]
    got = opforge.call("_scaled_mm", a, b, np.float32([2]), 0.5, backend=backend)
    assert got.dtype == E4M3 and got.tolist() == [[2, 6], [224, 448]]
    for out_dtype, expected in ((None, [2, 6]), ("f32", [2, 6]), (E4M3, [0.5, 1.5])):
        got = opforge.call("_scaled_mm", a, b, 2.0, 0.5, None, 4.0, out_dtype, backend=backend)
        assert got[0].tolist() == expected


@pytest.mark.parametrize("bad", [0.0, np.nan])
@pytest.mark.parametrize("name", ["scale_a", "scale_b", "scale_result"])
def test_scaled_mm_refuses_a_scale_of_zero_or_nan(name, bad, backend):
    scales = {"scale_a": np.float32([1]), "scale_b": np.float32([1]), name: np.float32([bad])}
    a = np.ones((2, 2), E4M3)
    with pytest.raises(OpError, match=f"{name} .* zero or NaN"):
        opforge.call("_scaled_mm", a, a, **scales, backend=backend)


USERS = """
    ops:
      acme::rescale:
        args: "x: Float8, scale: Float"
        rules: out = new(x.shape, f8e5m2)
        map: out = x * scale
      acme::peak:
        args: "x: Float8[M, N]"
        rules: out = new([M], f32)
        reduce: {over: -1, do: out = MAX(abs(x))}
      acme::doubled:
        args: "x: Any | Float8"
        rules: out = new(x.shape, promote(x))
        compose: out = add(x, x)
      acme::coarse:
        args: "x: Float"
        rules: out = new(x.shape, f32)
        compose: out = add(_to_copy(x, dtype=f8e5m2), x)
"""


@pytest.mark.slow
def test_a_users_op_computes_in_float32(backend, tmp_path):
    ops, x = registries.load(tmp_path, USERS), np.array([[448, -0.5, 1.125]], E4M3)
    got = ops.call("acme::rescale", x, np.float32([4, 1000, 1.01]), backend=backend)
    assert got.dtype == E5M2 and got.tolist() == [[1792, -512, 1.25]]
    assert ops.call("acme::peak", x, backend=backend).tolist() == [448]
    ops.call("acme::doubled", np.ones(2, np.float32), backend=backend)
    with pytest.raises(OpError, match="cast with _to_copy"):
        ops.call("acme::doubled", x, backend=backend)
    with pytest.raises(OpError, match="cast with _to_copy"):
        ops.call("acme::coarse", np.ones(2, np.float32), backend=backend)


def test_a_family_without_float8_says_so(tmp_path):
    entry = "{args: 'x: Float8[N]', rules: 'y = new([N], f32)', indexed: 'y[i] = x[i]'}"
    with pytest.raises(opforge.BadInput, match="indexed has no float8"):
        registries.load(tmp_path, f"ops: {{'acme::f': {entry}}}")
