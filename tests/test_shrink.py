import numpy as np
import pytest

from opforge.checker.shrink.calls import elements, shrink
from opforge.checker.verdict.trial import refusal_of
from opforge.core.binding import bind
from opforge.runner.catalog import load_catalog

CATALOG = load_catalog()


def data(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def shrunk(name, args, fails, **kwargs):
    op = CATALOG.op(name)
    arguments = bind(op.schema, args, kwargs)
    validity = refusal_of(op, arguments) is None

    def still_fails(call):
        assert (refusal_of(op, call) is None) == validity
        return fails(call)

    return shrink(op, arguments, still_fails, seconds=600)


@pytest.mark.parametrize(
    ("name", "args", "fails", "most"),
    [
        ("mm", [data(33, 70), data(70, 33)], lambda a: a["self"].shape[1] > 2, 6),
        ("add.Tensor", [data(9, 1, 9), data(5, 9)], lambda a: a["other"].size > 2, 5),
        ("view_copy", [data(6, 35), [14, 15]], lambda a: a["self"].size > 1, 2),
        (
            "split_with_sizes_copy",
            [data(5, 60), [7, 23, 30], 1],
            lambda a: len(a["split_sizes"]) > 1,
            2,
        ),
        ("cat", [[data(4, n) for n in (3, 9, 4)], -1], lambda a: len(a["tensors"]) > 1, 2),
        ("embedding", [data(50, 8), np.arange(20, 50)], lambda a: a["indices"].any(), 3),
        (
            "convolution",
            [data(2, 6, 20, 17), data(8, 3, 3, 5), data(8), [2], [1], [1], False, [0], 2],
            lambda a: a["groups"] > 1,
            8,
        ),
    ],
)
def test_sizes_that_belong_together_shrink_together(name, args, fails, most):
    smallest = shrunk(name, args, fails)
    assert fails(smallest) and elements(smallest) <= most


def test_the_value_that_matters_is_kept_and_the_rest_made_plain():
    x = data(30, 7, 50).transpose(2, 0, 1)
    x[31, 17, 3] = np.nan
    smallest = shrunk("add.Tensor", [x, data(30, 7)], lambda a: np.isnan(a["self"]).any(), alpha=3)
    assert repr(list(smallest.values())) == repr([np.array(v, "f4") for v in (np.nan, 0)] + [1])


def test_dims_are_renumbered_as_the_rank_falls():
    smallest = shrunk(
        "permute_copy", [data(3, 4, 5, 6), [3, 1, 0, 2]], lambda a: a["dims"] != sorted(a["dims"])
    )
    assert (smallest["self"].shape, smallest["dims"]) == ((1, 1), [1, 0])


def test_a_layout_that_matters_is_kept():
    smallest = shrunk("neg", [data(9, 40)[:, ::-2]], lambda a: not a["self"].flags.c_contiguous)
    assert smallest["self"].shape == (2,) and not smallest["self"].flags.c_contiguous


def test_an_invalid_call_stays_invalid():
    assert elements(shrunk("mm", [data(9, 30), data(31, 8)], lambda a: True)) <= 3


def test_with_no_time_the_call_is_returned_as_it_was():
    op = CATALOG.op("neg")
    arguments = {"self": data(9)}
    assert shrink(op, arguments, lambda _: True, seconds=-1) is arguments
