"""Bodies that use what the rules define after reading data, and `distinct`."""

import numpy as np
import pytest
from every_backend import each_backend

import opforge
from opforge.runner.catalog import load_catalog

backend = each_backend()

REGISTRY = """
ops:
  acme::write_at_:
    args: "rows: Mut[Float[S, D]], new_rows: Float[T, D], at: Index[1]"
    rules: |
      first = at.data[0]
      assert 0 <= first <= S - T, "row {first} is too far"
      window = slice(rows, 0, first, T, 1)
      return rows
    copy: {from: new_rows, to: window}
    reference: references.py:write_at_
  acme::scaled:
    args: "x: Float[N], counts: Index[_]"
    rules: |
      out = new([N], x.dtype)
      assert all(n >= 0 for n in counts.data), "a count is negative"
      factor = 2 * N
    map: out = x * factor
    reference: references.py:scaled
  acme::no_repeats:
    args: "ids: Integer"
    rules: |
      out = new(ids.shape, ids.dtype)
      assert distinct(ids.data), "an id comes twice"
    copy: {from: ids, to: out}
    reference: references.py:no_repeats
"""
REFERENCES = """
def write_at_(rows, new_rows, at):
    rows[at[0] : at[0] + len(new_rows)] = new_rows

def scaled(x, counts):
    return x * 2 * len(x)

def no_repeats(ids):
    return ids
"""


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "ops.yaml"
    path.write_text(REGISTRY)
    path.with_name("references.py").write_text(REFERENCES)
    return path


def test_a_view_starts_where_the_data_says(registry, backend):
    ops = opforge.load(registry)
    for first in (2, 0):
        rows, wanted = np.zeros((2, 4, 2), np.float32)
        wanted[first : first + 2] = new = np.float32([[1, 2], [3, 4]])
        ops.call("acme::write_at_", rows, new, np.array([first]), backend=backend)
        assert rows.tolist() == wanted.tolist()
    with pytest.raises(opforge.OpError, match="row 3 is too far"):
        ops.call("acme::write_at_", rows, new, np.array([3]), backend=backend)
    assert rows.tolist() == wanted.tolist()


def test_a_name_that_needs_no_data_is_planned_without_it(registry):
    assert not load_catalog(registry).op("acme::scaled").schema.shapes_read_data
    ops, x = opforge.load(registry), np.float32([1, 2])
    assert ops.call("acme::scaled", x, np.array([1])).tolist() == [4, 8]
    with pytest.raises(opforge.OpError, match="a count is negative"):
        ops.call("acme::scaled", x, np.array([-1]))


@pytest.mark.parametrize("name", ["reference", "cpu"])
def test_distinct_finds_a_repeat_anywhere_in_the_range(registry, name):
    ops = opforge.load(registry)
    ids = np.array([5, -(2**63), 2**63 - 1, 65_541, 0, 65_535, 65_536, -1, 2**40])
    assert ops.call("acme::no_repeats", ids, backend=name).tolist() == ids.tolist()
    for repeated in ids:
        with pytest.raises(opforge.OpError, match="an id comes twice"):
            ops.call("acme::no_repeats", np.append(ids, repeated), backend=name)
