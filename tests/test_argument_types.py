"""Arguments beyond plain tensors and numbers, and results whose shapes depend on data."""

import numpy as np
import pytest
from registries import write

import opforge

IMAGE = np.arange(4, dtype=np.float32).reshape(1, 1, 2, 2)


def twice(*args, **kwargs):
    """The first call is bound in Python, and the second by the dispatcher."""
    first, second = (opforge.call(*args, **kwargs) for _ in range(2))
    np.testing.assert_equal(first, second)
    return second


def test_an_index_list_may_hold_none_and_no_other_list():
    got = twice("index.Tensor", IMAGE[0, 0], [None, np.array([-1])])
    assert got.tolist() == [[1], [3]]
    twice("cat", [IMAGE, IMAGE])
    with pytest.raises(opforge.OpError, match=r"tensors\[1\] is None"):
        opforge.call("cat", [IMAGE, None])


def test_a_list_of_floats_takes_integers_too():
    for factors in [1.0, 2.0], (1, 2):
        assert twice("upsample_nearest2d.vec", IMAGE, None, factors).shape == (1, 1, 2, 4)
    with pytest.raises(opforge.OpError, match="scale_factors has 1 entries"):
        opforge.call("upsample_nearest2d.vec", IMAGE, None, [2.0])


def test_a_list_of_bools_has_its_full_length():
    args = IMAGE, IMAGE, IMAGE[..., 1:, 1:], None, 1, 0, 1, False, 0, 1
    gradients = twice("convolution_backward", *args, [False, True, True])
    assert [g.reshape(-1).tolist() for g in gradients] == [[], [14], [6]]
    for mask, cause in ([True], "must have 3"), ([1, 1, 1], "True or False"):
        with pytest.raises(opforge.OpError, match=cause):
            opforge.call("convolution_backward", *args, mask)


def test_complex_tensors_are_only_for_the_ops_that_say_so():
    floats = np.arange(9, dtype=np.float32)
    for z in floats[:8].view(np.complex64)[::-2], floats[1:].view(np.complex64):
        np.testing.assert_array_equal(twice("_conj_physical", z), z.conj())
        np.testing.assert_array_equal(twice("view_as_real_copy", z), np.stack([z.real, z.imag], 1))
    twice("_to_copy", floats, dtype=floats.dtype)
    for args, kwargs in ((z,), {}), ((floats,), {"dtype": z.dtype}):
        with pytest.raises(opforge.OpError, match="complex64"):
            opforge.call("_to_copy", *args, **kwargs)


def test_a_shape_from_data_fits_out_but_no_program(tmp_path):
    out = np.zeros((3, 4), np.int64)
    assert opforge.call("nonzero", IMAGE, out=out) is out
    np.testing.assert_array_equal(out, np.argwhere(IMAGE))
    path = write(tmp_path, "def main(x: f32[3]):\n    return nonzero(x)\n", "a.ops")
    with pytest.raises(opforge.Unsupported, match=r"a\.ops:2:.*depends on data"):
        opforge.program(path)
