"""The table of dtypes, against NumPy, PyTorch and the headers that are printed from it."""

import itertools

import numpy as np
import pytest

import opforge
from opforge.core import dtypes
from opforge.core.arrays import NUMPY_DTYPES, finfo
from opforge.generator.dtype_macros import headers


def test_the_c_and_glsl_macros_are_current():
    stale = [path.name for path, text in headers().items() if path.read_text() != text]
    assert not stale, "run `make generate`"


def test_the_public_numbers_stay_and_fit_four_bits():
    released = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"
    assert list(dtypes.NAMES[:12]) == [*released.split(), "complex64", "complex128"]
    assert dtypes.NAMES[12:14] == ("float8_e4m3fn", "float8_e5m2")
    assert len(dtypes.NAMES) <= 16


@pytest.mark.parametrize("name", dtypes.NAMES)
def test_a_row_agrees_with_numpy(name):
    row, dtype = dtypes.DTYPES[name], NUMPY_DTYPES[name]
    assert (dtype.name, 8 * dtype.itemsize) == (name, row.bits)
    if dtypes.is_float(name):
        assert (row.digits, row.largest) == (finfo(dtype).nmant + 1, float(finfo(dtype).max))
    elif name in dtypes.INTEGERS:
        assert row.limits == (np.iinfo(dtype).min, np.iinfo(dtype).max)


@pytest.mark.slow
def test_the_table_agrees_with_pytorch():
    torch = pytest.importorskip("torch")
    from torch._export.serde.serialize import _TORCH_TO_SERIALIZE_DTYPE

    for name, row in dtypes.DTYPES.items():
        schema = torch._C.parse_schema(f"a::f(ScalarType t={name}) -> ()")
        assert schema.arguments[0].default_value == row.scalar_type_code
        assert _TORCH_TO_SERIALIZE_DTYPE[getattr(torch, name)] == row.pt2_code
        if name not in dtypes.FLOAT8:  # which have no storage class
            assert getattr(torch, f"{row.scalar_type}Storage")._dtype is getattr(torch, name)
    for a, b in itertools.product(dtypes.ALL, repeat=2):
        promoted = torch.promote_types(getattr(torch, a), getattr(torch, b))
        assert promoted is getattr(torch, dtypes.promote_pair(a, b))


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_c_promotes_and_converts_every_pair_as_python_does(backend):
    for a, b in itertools.product(dtypes.ALL, repeat=2):
        parts = [np.array([0, 1, 100], NUMPY_DTYPES[name]) for name in (a, b)]
        promoted = NUMPY_DTYPES[dtypes.promote_pair(a, b)]
        expected = np.concatenate([part.astype(promoted) for part in parts])
        got = opforge.call("cat", parts, backend=backend)
        np.testing.assert_array_equal(got, expected, strict=True)
