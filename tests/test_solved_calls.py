"""Calls that are solved from an entry's rules and subscripts, with no hint."""

import textwrap
from pathlib import Path

import numpy as np
import pytest

from opforge.checker.cases.recipe import Scale
from opforge.checker.cases.sequence import invalid_call
from opforge.checker.cases.valid import generate_valid
from opforge.core.errors import BadInput
from opforge.runner.catalog import load_catalog

EXAMPLES = Path(__file__).parents[1] / "examples"
REGISTRY = """
ops:
  acme::paged:
    args: "cache: Float[NB, page], table: Index[B, M], lens: Index[B]"
    rules: |
      assert page > 0, "a page is empty"
      out = new([B], cache.dtype)
    indexed: out[b] = SUM(cache[table[b, s // page], s % page] for s in range(lens[b]))
  acme::crop:
    args: "x: Float[N, W], rois: Float[K, 2]"
    rules: |
      assert W > 0, "a row is empty"
      out = new([K], x.dtype)
    indexed: out[k] = x[int(rois[k, 0]), clamp(int(rois[k, 1]), 0, W - 1)]
  acme::blocks:
    args: "values: Float[Z, C], cols: Index[Z], ptr: Index[P], x: Float[K]"
    rules: |
      assert C > 0 and K % C == 0 and P > 0, "the blocks do not fit"
      assert ascending(ptr.data) and ptr.data[0] == 0 and ptr.data[-1] == Z, "bad offsets"
      out = new([P - 1], x.dtype)
    indexed: |
      out[m] = SUM(values[z, c] * x[cols[z] * C + c]
                   for z in range(ptr[m], ptr[m + 1]) for c in range(C))
  acme::segments:
    args: "x: Float[L], lengths: Index[B]"
    rules: |
      assert all(n >= 0 for n in lengths.data), "a length is negative"
      assert sum(lengths.data) == L, "the lengths do not add up"
      out = new([B], x.dtype)
  acme::shuffle:
    args: "x: Float[N], order: Index[N]"
    rules: |
      assert distinct(order.data), "a position comes twice"
      out = new([N], x.dtype)
    indexed: out[i] = x[order[i]]
  acme::packed:
    args: "w: u8[E, W], s: Float[E, G], ids: Index[L], dim: Pos, bits: Pos"
    rules: |
      assert bits in [2, 4, 8] and W == (dim * bits + 7) // 8 and G == (dim + 31) // 32, "no fit"
      out = new([L, dim], s.dtype)
    indexed: out[l, d] = w[ids[l], d * bits // 8] * s[ids[l], d // 32] if ids[l] >= 0 else 0
  acme::no_rule:
    args: "x: Float[N], w: Float[M]"
    rules: out = new([N], x.dtype)
    indexed: out[i] = x[i] * w[9 * i + 300]
  acme::no_names:
    args: "a: Float, b: Float"
    rules: |
      assert a.rank == 3 and b.rank == 1, "the ranks are wrong"
      assert b.shape[0] == 3 * a.shape[1] + 100, "the sizes are wrong"
      out = new(b.shape, b.dtype)
    map: out = b
"""


@pytest.fixture(scope="module")
def catalog(tmp_path_factory):
    path = tmp_path_factory.mktemp("solved") / "ops.yaml"
    path.write_text(REGISTRY)
    return load_catalog(path)


def calls(op, count=24):
    """Valid, and with no empty tensor."""
    made = [generate_valid(op, np.random.default_rng(n), scale=Scale.VECTOR) for n in range(count)]
    for call in made:
        op.plan(call)
        assert all(np.size(value) for value in call.values())
    return made


def test_sizes_meet_equations_and_divisibility():
    examples = load_catalog(EXAMPLES / "kernels.yaml")
    linear = calls(examples.op("acme::int4_linear"))
    assert sum(c["group"] > 1 and c["scales"].shape[1] > 1 for c in linear) >= 6
    heads = [(c["q"].shape, c["k"].shape) for c in calls(examples.op("acme::causal_attention"))]
    assert any(q[1] > k[1] > 1 for q, k in heads)
    assert {q[2] == k[2] for q, k in heads} == {True, False}


def test_sizes_meet_floor_divisions_and_padding_is_tried(catalog):
    made = calls(catalog.op("acme::packed"))
    assert len({call["bits"] for call in made}) > 1
    assert any(call["dim"] > 32 for call in made)
    assert any(call["ids"].min() < 0 < call["ids"].max() for call in made)


def test_sizes_follow_from_subscripts_and_need_no_names(catalog):
    assert max(len(call["x"]) for call in calls(catalog.op("acme::no_rule"), 8)) > 6
    assert max(call["a"].shape[1] for call in calls(catalog.op("acme::no_names"), 8)) > 1


def test_offsets_span_their_values_with_empty_and_long_runs(catalog):
    made = calls(catalog.op("acme::blocks"))
    runs = np.concatenate([np.diff(call["ptr"]) for call in made])
    assert runs.min() == 0
    assert runs.max() > 8
    last = [(c["cols"].max() + 1) * c["values"].shape[1] == len(c["x"]) for c in made]
    assert sum(last) > len(made) / 2


def test_lengths_add_up_and_vary(catalog):
    made = calls(catalog.op("acme::segments"))
    assert sum(len(np.unique(call["lengths"])) > 2 for call in made) >= 4


def test_a_permutation_is_shuffled(catalog):
    orders = [call["order"] for call in calls(catalog.op("acme::shuffle"))]
    assert all(sorted(order) == list(range(len(order))) for order in orders)
    assert sum((np.diff(order) < 0).any() for order in orders) > len(orders) / 2


def test_a_length_and_the_table_that_it_reads_both_reach_their_ends(catalog):
    made = calls(catalog.op("acme::paged"))
    assert sum(c["lens"].max() == c["table"].shape[1] * c["cache"].shape[1] for c in made) >= 4
    assert sum(c["table"].max() == len(c["cache"]) - 1 for c in made) >= 12


def test_each_column_of_floats_has_its_own_range(catalog):
    made = calls(catalog.op("acme::crop"))
    assert sum(int(c["rois"][:, 0].max()) == len(c["x"]) - 1 for c in made) >= 8
    assert any(c["rois"][:, 1].max() >= len(c["x"]) for c in made)


def test_invalid_calls_have_stray_subscripts(catalog):
    refused = [invalid_call(catalog.op("acme::paged"), 0, index) for index in range(60)]
    assert {"dim 0 of cache", "dim 1 of table"} <= {
        call.refusal.partition(", but ")[2][:14] for call in refused if call
    }


def entry(tmp_path, text):
    path = tmp_path / "ops.yaml"
    path.write_text(f"ops:\n  acme::thing:\n{textwrap.indent(textwrap.dedent(text), '    ')}")
    return load_catalog(path).op("acme::thing")


MAGIC = """
    args: "x: Float[N], code: Index[N]"
    rules: |
      assert N == 3 and code.data[0] * code.data[1] == 91 and code.data[2] == 5, "wrong code"
      out = new([N], x.dtype)
    map: out = x
"""


@pytest.mark.parametrize("sample", ["code = from_list([7, 13, 5])", "calls.py:make"])
def test_a_sample_gives_some_arguments_and_the_types_give_the_rest(tmp_path, sample):
    source = "import numpy as np\ndef make(rng):\n    return {'code': np.array([7, 13, 5])}\n"
    (tmp_path / "calls.py").write_text(source)
    for call in calls(entry(tmp_path, f"{MAGIC}    sample: {sample}\n"), 3):
        assert call["code"].tolist() == [7, 13, 5]
        assert call["x"].shape == (3,)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return 1 / 0", r"ZeroDivisionError.*calls.py:2"),
        ("return [1]", "must return a dict"),
        ("return {'cod': 1}", "no argument 'cod'.*'code'"),
    ],
)
def test_a_sample_function_that_fails_is_located(tmp_path, body, cause):
    (tmp_path / "calls.py").write_text(f"def make(rng):\n    {body}\n")
    with pytest.raises(BadInput, match=rf"ops.yaml:9:.*{cause}"):
        calls(entry(tmp_path, f"{MAGIC}    sample: calls.py:make\n"), 1)


def test_a_fault_of_the_formula_is_not_blamed_on_the_hint(tmp_path):
    text = """
        args: "x: Float[N]"
        rules: out = new([N + 2, N + 3], x.dtype)
        map: out = x
        sample: x = tensor([size() + 2])
    """
    with pytest.raises(BadInput, match=r"ops.yaml:6:.*mend its body.*broadcast") as caught:
        calls(entry(tmp_path, text), 1)
    assert "sample" not in str(caught.value).partition("ops.yaml")[2]


def test_stated_work_keeps_calls_small():
    op = load_catalog(EXAMPLES / "detection.yaml").op("acme::nms")
    made = [generate_valid(op, np.random.default_rng(n), scale=Scale.LARGE) for n in range(4)]
    assert all(100 < len(call["scores"]) < 5000 for call in made)
