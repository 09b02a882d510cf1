"""A cache that a program copies, changes and copies back is changed where it lies."""

import numpy as np
import pytest
from test_engine import on_threads, program_of

import opforge
from opforge.runner.backends.cpu.prepared import PreparedProgram

STEP = """
def main(k: f32[2, 300, 16], v: f32[2, 300, 16], at: i64[{count}], x: f32[2, {count}, 16],
         mask: f32[{count}, 300], late: i64[1]):
    keys = index_put(k, [None, at], x)
    values = index_put(v, [None, at], neg(x))
    scores = add(bmm(x, permute_copy(keys, [0, 2, 1])), mask)
    y = index_select(bmm(_softmax(scores, -1, False), values), 0, late)
    copy_(k, keys)
    copy_(v, values)
    return y
"""


def step_of(count, hidden=-np.inf, start=70):
    program, (k, v, _, x, _, _) = program_of(STEP.format(count=count))
    at = np.arange(start, start + count)
    mask = np.where(np.arange(300) <= at[:, None], 0, hidden).astype(np.float32)
    return program, [k, v, at, x, mask, np.array([1])]


def assert_as_its_steps(program, inputs, is_in_place=True):
    prepared, copies = PreparedProgram(program, on_threads(2), least=0), [x.copy() for x in inputs]
    wanted = opforge.testing.working_backend("reference").run_program(program, copies)
    for got, right in zip([*prepared(inputs), *inputs], [*wanted, *copies], strict=True):
        np.testing.assert_allclose(got, right, atol=2e-5)
    assert any(node.title == "copy_" for node in prepared.nodes) != is_in_place


@pytest.mark.parametrize("count", [2, 40])
@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min])
def test_a_step_reads_and_writes_only_what_is_filled(count, hidden):
    program, inputs = step_of(count, hidden)
    assert_as_its_steps(program, inputs)
    prepared = PreparedProgram(program, on_threads(1), least=0)
    (wanted,) = prepared(inputs)
    inputs[0][:, 128:] = inputs[1][:, 128:] = np.nan
    np.testing.assert_array_equal(prepared(inputs)[0], wanted)


@pytest.mark.parametrize("count", [2, 40])
def test_a_row_that_a_finite_mask_hides_whole_weighs_every_key(count):
    program, inputs = step_of(count, np.finfo(np.float32).min)
    inputs[4][1] = np.finfo(np.float32).min
    assert_as_its_steps(program, inputs)


@pytest.mark.parametrize(("place", "op"), [(2, "index_put"), (5, "index_select")])
def test_a_refusal_leaves_the_caches_as_they_were(place, op):
    program, inputs = step_of(2)
    inputs[place][-1] = 300
    before = [x.copy() for x in inputs]
    with pytest.raises(opforge.OpError, match=f"{op}: .*300"):
        PreparedProgram(program, on_threads(1), least=0)(inputs)
    assert all(map(np.array_equal, inputs, before))


@pytest.mark.parametrize(
    ("lines", "is_in_place"),
    [
        ("n = slice_scatter(slice_scatter(c, x, 0, 1, 3), neg(x), 0, 2, 4); y = neg(n)", True),
        ("y = neg(c); n = slice_scatter(c, x, 0, 1, 3)", True),
        ("n = slice_scatter(c, x, 0, 1, 3); y = sub(n, c)", False),
        ("n = slice_scatter(c, slice_copy(c, 0, 0, 2), 0, 1, 3); y = neg(n)", True),
        ("m = slice_scatter(c, x, 0, 1, 3); n = slice_scatter(m, x, 0, 2, 4); y = neg(m)", False),
        ("n = slice_scatter(c, x, 0, 1, 3); y = n", False),
    ],
)
def test_old_contents_that_are_still_needed_are_kept(lines, is_in_place):
    body = "\n    ".join([*lines.split("; "), "copy_(c, n)", "return y"])
    text = f"def main(c: f32[6, 4], x: f32[2, 4]):\n    {body}\n"
    assert_as_its_steps(*program_of(text), is_in_place)
