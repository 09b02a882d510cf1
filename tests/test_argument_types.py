"""Arguments beyond plain tensors and numbers, and results whose shapes depend on data."""

import numpy as np
import pytest
from registries import load, write

import opforge
from opforge.checker.verdict.model.results import random_input
from opforge.runner.frontends.ops_file import read_program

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


def entry(args, formula):
    rules = "out = new(x.shape, x.dtype)"
    return f"ops:\n  t::op:\n    args: '{args}'\n    rules: {rules}\n    map: out = {formula}\n"


def test_a_list_of_bools_may_have_a_default(tmp_path):
    mine = load(tmp_path, entry("x: Float, on: bool[2] = [False, True]", "x + on[0] + 2 * on[1]"))
    for _ in range(2):
        assert mine.call("op", np.float32([10]), backend="portable").tolist() == [12]
    with pytest.raises(opforge.BadInput, match=r"needs one such as \[True, False\]"):
        load(tmp_path, entry("x: Float, on: bool[2] = [0, 1]", "x"))


def test_nan_may_stand_in_for_a_tensor(tmp_path):
    mine = load(tmp_path, entry("x: Float, w: Float | None = None", "x * default(w, inf / inf)"))
    assert np.isnan(mine.call("op", np.float32([1]), backend="portable")).all()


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


@pytest.mark.parametrize("family", ["map: out = self + 1", "copy: {from: self, to: out}"])
def test_a_kernel_takes_only_the_parts_of_a_complex_tensor(tmp_path, family):
    entry = f"args: 'self: Complex'\n    rules: out = new(self.shape, f32)\n    {family}"
    catalog = load(tmp_path, f"ops:\n  acme::careless:\n    {entry}")
    with pytest.raises(opforge.OpError, match=r"complex64\[2\]: use its parts"):
        catalog.call("careless", np.ones(2, np.complex64))


def test_windows_sized_by_data_are_planned_afresh(tmp_path):
    catalog = load(
        tmp_path,
        """
        ops:
          acme::ahead:
            args: "self: Float, k: i64[1]"
            rules: out = new(self.shape, self.dtype)
            window: {axes: 1, start: o, count: "k.data[0]", weight: "1.0", do: out = SUM(self)}
        """,
    )
    for taps in 1, 1, 500:
        got = catalog.call("ahead", np.ones(600, np.float32), np.array([taps]))
        np.testing.assert_array_equal(got, np.minimum(np.arange(600, 0, -1), taps))


def test_the_checks_do_not_visit_the_repeats_of_a_broadcast():
    catalog, zeros = opforge.load(), np.broadcast_to(np.int64(0), [2**40])
    for name, args in ("nonzero", [zeros]), ("embedding", [np.ones((3, 0)), zeros]):
        op, arguments = catalog.resolve(name, args, {})
        assert op.plan(arguments).outputs[0].numel == 0


def test_a_seed_fixes_a_programs_steps_and_its_indices_are_drawn_in_range(tmp_path):
    text = "def main(i: i64[30], j: i64[30]):\n    return index(rand([2, 3]), [i, j]), rand([2])\n"
    path = write(tmp_path, text, "a.ops")
    first, again, other = (read_program(path, opforge.load(), seed) for seed in (1, 1, 2))
    seeds = [[s.arguments.get("seed") for s in each.steps] for each in (first, again, other)]
    assert seeds[0] == seeds[1] != seeds[2]
    assert seeds[0][0] != seeds[0][2]
    i, j = random_input(first, np.random.default_rng(0))
    assert (i.min(), i.max(), j.min(), j.max()) == (-2, 1, -3, 2)


def test_batch_norm_of_a_flat_channel_with_no_eps_is_its_bias():
    x, bias = np.ones((3, 2), np.float32), np.array([5, 7], np.float32)
    out, _, rstd = opforge.call("_native_batch_norm_legit.no_stats", x, None, bias, True, 0.1, 0)
    assert (out.tolist(), rstd.tolist()) == ([[5, 7]] * 3, [0, 0])
