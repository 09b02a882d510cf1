import functools
import re
import textwrap

import numpy as np
import pytest

from opforge.checker.cases import disputes, layouts
from opforge.checker.cases.contents import random_array, rounding_ties
from opforge.checker.cases.coverage import rules_of, unreached_rules
from opforge.checker.cases.rng import Rng
from opforge.checker.cases.sequence import invalid_call, valid_call
from opforge.checker.cases.valid import accepted_dtypes, fit_indices, generate_valid
from opforge.checker.runs.in_process import DEFAULT_COUNT, check_invalid, check_valid
from opforge.checker.tensors import is_float, tensors_in
from opforge.checker.verdict.verify import verify
from opforge.core import dtypes
from opforge.core.arrays import NUMPY_DTYPES, finfo
from opforge.core.errors import BadInput
from opforge.runner.backends import Backend, get_backend
from opforge.runner.catalog import load_catalog
from opforge.runner.references.domains import DOMAINS

CATALOG = load_catalog()
rng = np.random.default_rng


def fingerprint(arguments):
    return [
        [(t.dtype, t.shape, t.strides, t.tobytes()) for t in tensors_in(value)] or repr(value)
        for value in arguments.values()
    ]


@functools.cache
def calls_of(op, count=DEFAULT_COUNT):
    return [valid_call(op, 0, index) for index in range(count)]


def refusals_of(op, count=40):
    return [invalid_call(op, 0, turn).refusal for turn in range(count)]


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
    for seed in range(2):
        arguments = generate_valid(op, rng(seed))
        op.plan(arguments)
        assert list(arguments) == [param.name for param in op.schema.params]
        assert fingerprint(arguments) == fingerprint(generate_valid(op, rng(seed)))


@pytest.mark.parametrize("name", CATALOG.names)
def test_plain_calls_are_everyday_ones(name):
    arguments = generate_valid(CATALOG.op(name), rng(0), plain=True)
    for tensor in tensors_in(list(arguments.values())):
        assert 0 < tensor.size <= 2000
        assert tensor.flags.c_contiguous and tensor.flags.aligned
        assert tensor.dtype.name in ("float32", *dtypes.FLOAT8) or not is_float(tensor)
        assert np.isfinite(tensor).all()


def test_seeds_differ():
    op = CATALOG.op("add.Tensor")
    assert fingerprint(valid_call(op, 0, 1)) != fingerprint(valid_call(op, 1, 1))


def test_an_op_without_hints_meets_the_edges():
    calls = calls_of(CATALOG.op("add.Tensor"))
    pairs = [pair for call in calls if len(pair := tensors_in(list(call.values()))) == 2]
    tensors = [tensor for pair in pairs for tensor in pair]
    edges = {
        "0-d": lambda t: t.ndim == 0,
        "empty": lambda t: t.size == 0,
        "a vector's tail": lambda t: t.shape[-1:] in [(33,), (65,), (97,)],
        "threads": lambda t: t.size >= 100_000,
        "transposed": lambda t: t.ndim > 1 and 0 < t.strides[-2] < t.strides[-1],
        "sliced": lambda t: t.size > 1 and min(t.strides) > t.itemsize,
        "reversed": lambda t: t.size > 1 and min(t.strides) < 0,
        "stride 0": lambda t: t.size > 1 and 0 in t.strides,
        "unaligned": lambda t: not t.flags.aligned,
        "NaN": lambda t: t.dtype == np.float32 and np.isnan(t).any(),
        "infinity": lambda t: t.dtype == np.float32 and np.isinf(t).any(),
        "-0": lambda t: t.dtype == np.float32 and np.signbit(t[t == 0]).any(),
        "denormal": lambda t: t.dtype == np.float32 and ((t > 0) & (t < 1e-38)).any(),
        "large mean": lambda t: t.dtype == np.float32 and t.size and (abs(abs(t) - 1e3) < 9).all(),
        "integer limit": lambda t: t.dtype.kind == "i" and (t == np.iinfo(t.dtype).min).any(),
    }
    assert [name for name, holds in edges.items() if not any(map(holds, tensors))] == []
    assert len(pairs) < len(calls)  # a Python number stood for a tensor
    assert {t.ndim for t in tensors} >= set(range(7))
    assert sum(a.shape != b.shape for a, b in pairs) > len(pairs) / 5
    assert 0 < sum(a.dtype != b.dtype for a, b in pairs) < len(pairs) / 2


@pytest.mark.parametrize("name", ["var.dim", "native_layer_norm"])
def test_a_spread_is_taken_of_a_huge_constant(name):
    op = CATALOG.op(name)
    inputs = [np.asarray(call[op.schema.params[0].name], np.float64) for call in calls_of(op)]
    constants = [x.flat[0] for x in inputs if x.size > 1 and (x == x.flat[0]).all()]
    assert any(1e20 < abs(value) < np.inf for value in constants)


@pytest.mark.parametrize("name", ["add.Tensor", "mm", "_softmax", "view_as_real_copy"])
def test_a_default_run_meets_every_dtype(name):
    op = CATALOG.op(name)
    first = op.schema.params[0]
    seen = {t.dtype.name for call in calls_of(op) for t in tensors_in(call[first.name])}
    assert seen == set(first.dtypes)


@pytest.mark.parametrize("size", [0, 1, 256, 2048, 32768, 65536])
def test_each_size_is_met_inside_and_outside_and_reduced_and_kept(size):
    met = set()
    for call in calls_of(CATALOG.op("_softmax")):
        shape = np.shape(call["self"])
        for dim, n in enumerate(shape):
            if abs(n - size) <= (size > 1) and dim in (0, len(shape) - 1):
                met.add((dim == len(shape) - 1, dim == call["dim"] % len(shape)))
    assert len(met) == 4


def test_early_calls_need_few_builds():
    op = CATALOG.op("add.Tensor")
    builds = [op.plan(call).compute for call in calls_of(op)]
    assert (len(set(builds[:10])), len(set(builds))) == (2, 8)
    assert len(set(builds[:26])) <= 5


@pytest.mark.parametrize("name", ["div.Tensor_mode", "div.Scalar_mode"])
def test_the_lowest_integer_meets_minus_one_under_each_option(name):
    met = set()
    for call in calls_of(CATALOG.op(name)):
        a, b = np.asarray(call["self"]), np.asarray(call["other"])
        if a.dtype in (np.int32, np.int64) and ((a == np.iinfo(a.dtype).min) & (b == -1)).any():
            met |= {call["rounding_mode"], a.dtype.name}
    assert met == {None, "trunc", "floor", "int32", "int64"}


def test_a_dtype_filter_holds_for_every_call():
    op = CATALOG.op("bitwise_and.Tensor")
    assert set(accepted_dtypes(op)) == {"bool", *dtypes.INTEGERS}
    for index in range(30):
        tensors = tensors_in(list(valid_call(op, 0, index, "int16").values()))
        assert {tensor.dtype.name for tensor in tensors} <= {"int16"}
    with pytest.raises(BadInput, match="no call with float32; it takes bool, uint8"):
        valid_call(op, 0, 0, "float32")


def test_lists_take_holes_floats_and_bools_without_a_hint(own_op):
    op = own_op("x: Float, picks: list[Index | None], scales: list[float], wanted: bool[3]")
    calls = calls_of(op, 20)
    assert {x is None for call in calls for x in call["picks"]} == {False, True}
    assert {type(x) for call in calls for x in call["scales"]} == {float}
    assert {x for call in calls for x in call["wanted"]} == {False, True}
    assert unreached_rules(op, refusals_of(op, 12)) == []


def test_dims_are_drawn_from_both_ends():
    assert {-2, -1, 0, 1} <= {call["dim"] for call in calls_of(CATALOG.op("_softmax"))}


def test_written_arguments_never_overlap_themselves():
    for call in calls_of(CATALOG.op("split_with_sizes_copy.out"), 40):
        for buffer in call["out"]:
            noise = random_array(rng(0), buffer.shape, buffer.dtype)
            buffer[...] = noise
            assert buffer.tobytes() == noise.tobytes()


@pytest.mark.parametrize("layout", layouts.WRITABLE_LAYOUTS)
@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (2, 3, 4)])
def test_layouts_keep_the_values(layout, shape):
    for name in dtypes.ALL:
        array = random_array(rng(0), shape, NUMPY_DTYPES[name])
        moved = layouts.LAYOUTS[layout](Rng(rng(1)), array)
        assert isinstance(moved, np.ndarray)
        assert (moved.dtype, moved.shape, moved.tobytes()) == (array.dtype, shape, array.tobytes())


def test_indices_are_fitted_to_their_table():
    op, arguments = CATALOG.resolve("embedding", [np.zeros((3, 2)), np.full(99, 7, np.int32)], {})
    fit_indices(op, arguments, ["weight", "indices"], rng(0))
    assert set(arguments["indices"]) == {0, 1, 2}
    assert arguments["indices"].dtype == np.int32
    assert not arguments["weight"].any()


def test_each_index_of_a_list_is_fitted_to_its_own_dim():
    op, far = CATALOG.op("index.Tensor"), np.full(50, 99)
    arguments = {"self": np.ones((2, 3, 7)), "indices": [far, None, far]}
    fit_indices(op, arguments, ["indices"], rng(0))
    first, hole, last = arguments["indices"]
    assert (first.min(), first.max(), hole, last.min(), last.max()) == (0, 1, None, 0, 6)


@pytest.mark.parametrize(
    "name",
    [
        "embedding",
        "add.Tensor",
        "split_with_sizes_copy.out",
        "gelu",
        "view_copy",
        "native_layer_norm",
    ],
)
def test_invalid_calls_reach_every_rule(name):
    op = CATALOG.op(name)
    assert len(rules_of(op)) >= 2
    assert unreached_rules(op, refusals_of(op, 2 * len(rules_of(op)))) == []


def test_a_rule_that_nothing_reaches_is_given_as_written(own_op):
    op = own_op("x: Float", 'assert x.numel != 1234567, "{x=} is 100% unlucky"')
    assert unreached_rules(op, refusals_of(op, 6)) == ["{x=} is 100% unlucky"]
    assert unreached_rules(op, ["thing: x float32[1234567] is 100% unlucky"]) == [
        "x is {x}, but must have a float dtype"
    ]


def test_rules_with_like_messages_are_told_apart(own_op):
    rules = 'assert a > 0, "{a=} must be above 0"\nassert b > 0, "{b=} must be above 0"'
    op = own_op("x: Any, a: int, b: int", rules)
    assert unreached_rules(op, ["thing: a 0 must be above 0"]) == ["{b=} must be above 0"]


def test_the_rules_of_a_function_count_whatever_its_name(tmp_path):
    (tmp_path / "ops.yaml").write_text("""
defs: |
  def unfolded(x):
      assert x.rank == 2, "only a matrix unfolds"
      return x.shape
ops:
  acme::thing:
    args: "x: Any"
    rules: out = new(unfolded(x), x.dtype)
    map: out = x
""")
    op = load_catalog(tmp_path / "ops.yaml").op("thing")
    assert unreached_rules(op, []) == ["only a matrix unfolds"]


def test_a_missing_rule_is_found_where_the_reference_shows_it(tmp_path):
    (tmp_path / "refs.py").write_text("def largest(x): return x.max(1)\n")
    (tmp_path / "ops.yaml").write_text(
        "ops:\n  acme::largest:\n    args: 'x: Float[M, N]'\n    rules: out = new([M], x.dtype)\n"
        "    reduce: {over: '[1]', do: out = MAX(x)}\n    reference: refs.py:largest\n"
        "    sample: x = tensor([size() + 1, size() + 1])\n"
    )
    op = load_catalog(tmp_path / "ops.yaml").op("acme::largest")
    with pytest.raises(BadInput, match="zero-size array"):
        for index in range(DEFAULT_COUNT):
            verify(op, valid_call(op, 0, index), get_backend("reference"))


def test_every_domain_is_that_of_an_op():
    assert set(DOMAINS) <= set(CATALOG.names)


UNFOLD = "x: Any, dim: Dim[x], size: Nat, step: Pos"
FITS = 'assert size <= at_least_1d(x).shape[dim], "too long"'


@pytest.mark.parametrize(
    ("args", "rules", "problem"),
    [
        (UNFOLD, FITS, None),
        (UNFOLD, "", "accepted an invalid call.*movement.py.*0 <= size <= "),
        (UNFOLD, FITS.replace("<=", "<"), 'refused a valid call.*"thing: too long"'),
        (UNFOLD, FITS.replace(",", " or x.rank == 0,"), "accepted an invalid call"),
        (UNFOLD, "y = slice(at_least_1d(x), dim, 0, size, 1)", "no rule says what its domain"),
        (UNFOLD.replace("Pos", "Nat"), FITS, r"accepted an invalid call.*at_least\(1, step"),
        (UNFOLD.replace("Any", "Real"), FITS, "refused a valid call.*must not be bool"),
    ],
)
def test_the_last_call_is_one_that_the_domain_disputes(own_op, monkeypatch, args, rules, problem):
    op = own_op(args, rules)
    monkeypatch.setattr(disputes, "REGISTRY", op.registry)
    monkeypatch.setitem(DOMAINS, op.schema.name, DOMAINS["aten::unfold_copy"])
    found = [
        failure.message
        for check in (check_valid, check_invalid)
        for failure in check(op, Refusing(), count=1, first=DEFAULT_COUNT - 1).failures
    ]
    assert len(found) == bool(problem)
    assert problem is None or re.match(problem, found[0])


class Refusing(Backend):
    """Agrees with the rules, whatever they are, and builds nothing."""

    def __init__(self):
        super().__init__("rules")

    def run(self, op, arguments):
        op.plan(arguments)
        return np.array(arguments["x"])


def test_a_size_that_the_hint_keeps_short_is_stretched(own_op):
    op = own_op("x: Float[_, C], y: Float[C]", sample="x = tensor([size() + 4, 3])")
    assert max(np.size(call["y"]) for call in calls_of(op)) >= 67


def test_a_transposed_vector_has_gaps():
    assert layouts.transposed(Rng(rng(0)), np.arange(5)).strides > (8,)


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
    for call in (generate_valid(op, rng(seed)) for seed in range(20)):
        assert call["x"].shape == (12, 14)
        assert call["x"].min() >= 2 and call["x"].max() <= 3
        assert call["y"].shape[::2] == (14, 12)
        assert call["k"] == 12 * 14 + 3


def test_each_tuned_choice_comes_as_plain_float32_and_in_16_bits(own_op):
    hint = "x = tuned(x, tensor([3, 701]), laid_out(tensor([3, 703]), [1, 0]))"
    tensors = [call["x"] for call in calls_of(own_op("x: Real", sample=hint))]
    for shape, strides in {(3, 701): (2804, 4), (3, 703): (4, 12)}.items():
        first, second, third, _ = [x for x in tensors if np.shape(x) == shape]
        assert min(third.strides) > third.itemsize
        assert (first.dtype, first.strides) == (np.float32, strides)
        assert is_float(second) and second.itemsize == 2
        assert np.isfinite(first).all()


def test_a_pick_goes_both_ways_for_each_tuned_choice(own_op):
    op = own_op("x: Float", sample="x = tensor([pick(2, 3), tuned(4, 701, 702, 703, 704, 705)])")
    shapes = {np.shape(call["x"]) for call in calls_of(op)}
    assert shapes >= {(rows, size) for rows in (2, 3) for size in range(701, 706)}


def test_small_tensors_have_strides_past_16_bits():
    tensors = [np.asarray(call["self"]) for call in calls_of(CATALOG.op("amax"))]
    assert any(x.size < 2**15 < max(x.strides, default=0) // x.itemsize for x in tensors)


@pytest.mark.parametrize("name", dtypes.NARROW_FLOATS)
def test_ties_lie_on_both_sides_of_where_rounding_changes(name):
    dtype = NUMPY_DTYPES[name]
    with np.errstate(all="ignore"):
        values = rounding_ties(rng(0), name, [500, 3])
        below, _, above = np.abs(values.astype(dtype)).view("u2").T
    assert (above - below == 1).all()
    ends = np.array([finfo(dtype).smallest_subnormal, finfo(dtype).smallest_normal, np.inf], dtype)
    assert set(ends.view("u2")) <= set(above)


def test_only_the_picked_choice_is_worked_out(own_op):
    op = own_op("x: Float", sample="x = tensor([pick(2, 3), tuned(4, 1 // 0)])")
    assert {generate_valid(op, rng(seed))["x"].shape for seed in range(9)} == {(2, 4), (3, 4)}


def test_a_repeated_index_keeps_its_range():
    calls = calls_of(CATALOG.op("scatter_add"))
    assert any(np.shape(c["index"])[:1] == (60,) and c["index"].strides[1] == 0 for c in calls)


@pytest.mark.parametrize(
    ("hint", "cause"),
    [
        ("x = tensr([2])", "did you mean 'tensor'"),
        ("x = tensor([1 // 0])", "by zero"),
        ("x = tensor(3)", "list of integers"),
        ("x = __import__('os')", "unknown name"),
        ("y = x.__class__", "cannot use"),
        ("import os", "name = expression"),
        ("x = 'text'", "none of 600 generated calls"),
    ],
)
def test_a_wrong_hint_names_the_op(own_op, hint, cause):
    with pytest.raises(BadInput, match=f"acme::thing.*{cause}"):
        generate_valid(own_op("x: Float", sample=hint), rng(0))


def test_rules_that_no_draw_meets_ask_for_a_hint(own_op):
    op = own_op("x: Float", 'assert x.numel < 0, "{x=} is too large"')
    advice = r"give it a `sample` hint.*from_list.*file.py:function.*is too large"
    with pytest.raises(BadInput, match=advice):
        generate_valid(op, rng(0))
