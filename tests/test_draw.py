import textwrap

import numpy as np
import pytest

from opforge.generator import dtypes
from opforge.generator.errors import BadInput
from opforge.runner.arrays import NUMPY_DTYPES
from opforge.runner.catalog import load_catalog
from opforge.runner.checking import contents, layouts
from opforge.runner.checking.chance import Chance
from opforge.runner.checking.check import DEFAULT_COUNT, valid_call
from opforge.runner.checking.draw import draw_valid, fit_indices, random_array, tensors_in
from opforge.runner.checking.invalid import draw_invalid

CATALOG = load_catalog()
rng = np.random.default_rng


def fingerprint(arguments):
    return [
        [(t.dtype, t.shape, t.strides, t.tobytes()) for t in tensors_in(value)] or repr(value)
        for value in arguments.values()
    ]


def calls_of(op, count=DEFAULT_COUNT):
    return [valid_call(op, 0, index) for index in range(count)]


def refusals_of(name):
    op = CATALOG.op(name)
    return "\n".join(draw_invalid(op, rng(turn), turn).refusal for turn in range(DEFAULT_COUNT))


@pytest.fixture
def own_op(tmp_path):
    def make(args, rules="", sample=None):
        body = textwrap.indent(f"{rules}\nout = new(x.shape, x.dtype)".strip(), " " * 6)
        hint = f"    sample: |\n{textwrap.indent(sample, ' ' * 6)}\n" if sample else ""
        registry = tmp_path / "ops.yaml"
        registry.write_text(
            f'ops:\n  acme::thing:\n    args: "{args}"\n    rules: |\n{body}\n'
            f"    map: out = x\n{hint}"
        )
        return load_catalog(registry).op("acme::thing")

    return make


@pytest.mark.parametrize("name", CATALOG.names)
def test_every_op_gets_repeatable_valid_calls(name):
    op = CATALOG.op(name)
    for seed in range(5):
        arguments = draw_valid(op, rng(seed))
        op.plan(arguments)
        assert list(arguments) == [param.name for param in op.schema.params]
        assert fingerprint(arguments) == fingerprint(draw_valid(op, rng(seed)))


@pytest.mark.parametrize("name", CATALOG.names)
def test_plain_calls_are_everyday_ones(name):
    arguments = draw_valid(CATALOG.op(name), rng(0), plain=True)
    for tensor in tensors_in(list(arguments.values())):
        assert 0 < tensor.size <= 2000
        assert tensor.flags.c_contiguous and tensor.flags.aligned
        assert tensor.dtype == np.float32 or not contents.is_float(tensor)
        assert np.isfinite(tensor).all()


def test_seeds_differ():
    op = CATALOG.op("add.Tensor")
    assert fingerprint(valid_call(op, 0, 1)) != fingerprint(valid_call(op, 1, 1))


def test_an_op_without_hints_meets_the_edges():
    calls = calls_of(CATALOG.op("add.Tensor"), 3 * DEFAULT_COUNT)
    pairs = [pair for call in calls if len(pair := tensors_in(list(call.values()))) == 2]
    tensors = [tensor for pair in pairs for tensor in pair]
    edges = {
        "0-d": lambda t: t.ndim == 0,
        "empty": lambda t: t.size == 0,
        "a vector's tail": lambda t: t.shape[-1:] in [(17,), (33,)],
        "threads": lambda t: t.size >= 100_000,
        "transposed": lambda t: t.flags.f_contiguous and not t.flags.c_contiguous,
        "sliced": lambda t: t.size > 1 and min(t.strides) > t.itemsize,
        "reversed": lambda t: t.size > 1 and min(t.strides) < 0,
        "stride 0": lambda t: t.size > 1 and 0 in t.strides,
        "unaligned": lambda t: not t.flags.aligned,
        "NaN": lambda t: t.dtype == np.float32 and np.isnan(t).any(),
        "infinity": lambda t: t.dtype == np.float32 and np.isinf(t).any(),
        "-0": lambda t: t.dtype == np.float32 and np.signbit(t[t == 0]).any(),
        "integer limit": lambda t: t.dtype.kind == "i" and (t == np.iinfo(t.dtype).min).any(),
    }
    assert [name for name, holds in edges.items() if not any(map(holds, tensors))] == []
    assert len(pairs) < len(calls)  # a Python number stood for a tensor
    assert sum(a.shape != b.shape for a, b in pairs) > len(pairs) / 5
    assert 0 < sum(a.dtype != b.dtype for a, b in pairs) < len(pairs) / 2


@pytest.mark.parametrize("name", ["mul.Tensor", "mm", "convolution", "_softmax", "gather"])
def test_a_default_run_meets_every_dtype(name):
    op = CATALOG.op(name)
    first = op.schema.params[0]
    seen = {t.dtype.name for call in calls_of(op) for t in tensors_in(call[first.name])}
    assert seen == set(first.dtypes)


def test_dims_are_drawn_from_both_ends():
    assert {-2, -1, 0, 1} <= {call["dim"] for call in calls_of(CATALOG.op("_softmax"))}


def test_written_arguments_never_overlap_themselves():
    for call in calls_of(CATALOG.op("split_with_sizes_copy.out")):
        for buffer in call["out"]:
            noise = random_array(rng(0), buffer.shape, buffer.dtype)
            buffer[...] = noise
            assert buffer.tobytes() == noise.tobytes()


@pytest.mark.parametrize("layout", layouts.WRITABLE_LAYOUTS)
@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (2, 3, 4)])
def test_layouts_keep_the_values(layout, shape):
    for name in dtypes.ALL:
        array = random_array(rng(0), shape, NUMPY_DTYPES[name])
        moved = layouts.LAYOUTS[layout](Chance(rng(1)), array)
        assert isinstance(moved, np.ndarray)
        assert (moved.dtype, moved.shape, moved.tobytes()) == (array.dtype, shape, array.tobytes())


def test_indices_are_fitted_to_their_table():
    op, arguments = CATALOG.resolve("embedding", [np.zeros((3, 2)), np.full(99, 7, np.int32)], {})
    fit_indices(op, arguments, ["weight", "indices"], rng(0))
    assert set(arguments["indices"]) == {0, 1, 2}
    assert arguments["indices"].dtype == np.int32
    assert not arguments["weight"].any()


@pytest.mark.parametrize(
    ("name", "causes"),
    [
        ("embedding", ["indices holds"]),
        ("add.Tensor", ["do not broadcast", "does not fit", "is a float"]),
        ("split_with_sizes_copy.out", ["add up to", "does not broadcast", "cannot be cast"]),
        ("gelu", ["approximate", "int"]),
        ("view_copy", ["cannot hold", "-1 or more"]),
    ],
)
def test_invalid_calls_reach_the_rules(name, causes):
    refusals = refusals_of(name)
    assert [cause for cause in causes if cause not in refusals] == []


def test_equal_shapes_need_no_hint(own_op):
    op = own_op("x: Float, y: Float", 'assert x.shape == y.shape, "{x=} differs from {y=}"')
    shapes = {np.shape(call["x"]) for call in calls_of(op)}
    assert len(shapes) > DEFAULT_COUNT / 2


def test_hints_run_in_order_and_bind_pattern_names(own_op):
    hint = (
        "a, b = [n + 11 for n in range(5) if n % 2][:2]\n"
        "x = uniform(replace([a, 0], 1, b), 2, 3)\n"
        "k = x.numel + y.rank if 0 < x.rank <= 2 and is_float(x.dtype) else -1"
    )
    op = own_op("x: Float[M, K], y: Float[K, _, M], k: int", sample=hint)
    for call in calls_of(op, 20):
        assert call["x"].shape == (12, 14)
        assert call["x"].min() >= 2 and call["x"].max() <= 3
        assert call["y"].shape[::2] == (14, 12)
        assert call["k"] == 12 * 14 + 3


@pytest.mark.parametrize(
    ("hint", "cause"),
    [
        ("x = tensr([2])", "did you mean 'tensor'"),
        ("x = tensor([1 // 0])", "by zero"),
        ("x = tensor(3)", "list of integers"),
        ("x = __import__('os')", "unknown name"),
        ("y = x.__class__", "cannot use"),
        ("import os", "name = expression"),
        ("x = 'text'", "none of 600 drawn calls"),
    ],
)
def test_a_wrong_hint_names_the_op(own_op, hint, cause):
    with pytest.raises(BadInput, match=f"acme::thing.*{cause}"):
        draw_valid(own_op("x: Float", sample=hint), rng(0))


def test_rules_that_no_draw_meets_ask_for_a_hint(own_op):
    op = own_op("x: Float", 'assert x.shape == [1234, 1], "{x=} is not 1234x1"')
    with pytest.raises(BadInput, match=r"give it a `sample` hint.*is not 1234x1"):
        draw_valid(op, rng(0))
