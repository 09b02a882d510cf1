"""Ops that are steps of other ops: single calls and programs."""

import threading
from pathlib import Path

import composed_references as right
import numpy as np
import pytest
from registries import load, write

import opforge
from opforge import testing
from opforge.core.errors import OpError, SourceError, Unsupported
from opforge.runner.backends import get_backend
from opforge.runner.backends.cpu import composed
from opforge.runner.frontends.ops_file import parse_program

REGISTRY = Path(__file__).with_name("composed_ops.yaml")
BACKENDS = ("cpu", "portable", "vulkan", "stablehlo", "tosa")
LARGE = composed.FUSED_FROM
# Each way that a call can take: `cpu` fuses a large one.
WAYS = [*((backend, 4) for backend in BACKENDS), ("cpu", LARGE)]


@pytest.fixture(scope="module")
def ops():
    return opforge.load(REGISTRY)


def data(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(np.float32)


def caller(ops, backend):
    testing.working_backend(backend)
    return lambda *args, **kwargs: ops.call(*args, backend=backend, **kwargs)


def assert_close(got, expected):
    assert got.shape == expected.shape
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("backend", "rows"), WAYS)
def test_choices_optional_tensors_and_nested_ops(ops, backend, rows):
    call, x, bias = caller(ops, backend), data(rows, 3), data(3)
    assert_close(call("nested", x), right.nested(x))
    assert_close(call("gated", x, bias, False, 0.5), right.gated(x, bias, False, 0.5))
    assert_close(call("gated", x, bias, False, 4), right.gated(x, bias, False, 4))


@pytest.mark.parametrize(("backend", "rows"), WAYS)
def test_views_several_results_and_lists(ops, backend, rows):
    call, x = caller(ops, backend), data(rows, 3)
    assert_close(call("masked_halves", x[::-1]), right.masked_halves(x[::-1]))
    values, places = call("extreme", x, False)
    assert (values == x.min(axis=1)).all() and (places == x.argmin(axis=1)).all()
    assert places.dtype == np.int32
    parts = call("scaled_parts", [x[:, 0], x[0]], 2.0)
    assert [part.tolist() for part in parts] == [(2 * x[:, 0]).tolist(), (2 * x[0]).tolist()]


@pytest.mark.parametrize("backend", BACKENDS)
def test_assigning_to_mut_arguments_reads_their_old_values(ops, backend):
    a, b = np.float32([1, 2]), np.float32([3, 4])
    assert caller(ops, backend)("swap_", a, b) is a
    assert (a.tolist(), b.tolist()) == ([3, 4], [1, 2])


@pytest.mark.parametrize(("backend", "size"), [way for way in WAYS if way[0] != "tosa"])
def test_lists_and_optional_tensors_can_be_written(ops, backend, size):
    call, params, steps = caller(ops, backend), [data(size), data(2, 2)], np.zeros(1, np.int64)
    expected = [param / 4 for param in params]
    call("descend_", params, params, steps, 0.5)  # each is its own gradient
    call("descend_", params, params, None, 0.5)
    assert steps == 1 and all(map(np.array_equal, params, expected))


@pytest.mark.parametrize(("backend", "size"), WAYS)
def test_the_ops_own_shape_may_depend_on_data(ops, backend, size):
    x = data(size + 1)
    for count in size, size + 1:
        assert_close(caller(ops, backend)("head", x, np.int64([count])), -x[:count])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_step_that_reads_what_it_writes_sees_the_old_values(tmp_path, backend):
    entry = """
    ops:
      acme::turn_:
        args: "x: Mut[Float[N, N]], y: Float[N, N]"
        rules: out = new(x.shape, x.dtype)
        compose: |
          copy_(x, permute(x, [1, 0]))
          out = sub(x, y)
    """
    mine, x = load(tmp_path, entry), np.float32([[1, 2], [3, 4]])
    assert caller(mine, backend)("turn_", x, x).tolist() == [[0, 1], [-1, 0]]
    program = write(tmp_path, "def main(x: f32[2, 2]):\n    return turn_(x, x)\n", "p.ops")
    assert mine.program(program, backend=backend)(x).tolist() == [[0, -1], [1, 0]]
    assert x.tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(("backend", "count"), WAYS)
def test_a_late_refusal_leaves_every_argument_as_it_was(ops, backend, count):
    call, keys, values = caller(ops, backend), np.zeros(4, np.float32), np.zeros(2, np.float32)
    at, x = np.ones(count, np.int32), np.ones(count, np.float32)
    call("put_both_", keys, values, at, x)
    at[-1] = 3  # which is inside keys, while -3 is outside values
    with pytest.raises(OpError, match=r"^put_both_: index_put_: an index holds -3"):
        call("put_both_", keys, values, at, x)
    assert (keys.tolist(), values.tolist()) == ([0, count, 0, 0], [0, count])


@pytest.mark.parametrize(("backend", "rows"), WAYS)
def test_its_own_rules_on_data_and_its_steps_both_hold(ops, backend, rows):
    call, table, ids = caller(ops, backend), data(20, 2), np.ones((rows, 2), np.int32)
    assert_close(out := call("bag", table, ids), right.bag(table, ids))
    before = out.copy()
    for wrong, cause in (13, "ids holds 13"), (20, "embedding: indices holds 20"):
        ids[-1, -1] = wrong
        with pytest.raises(OpError, match=f"^bag: {cause}"):
            call("bag", 2 * table, ids, out=out)
        assert (out == before).all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_program_keeps_those_rules(ops, backend, tmp_path):
    text = "def main(table: f32[20, 2], ids: i32[1, 2]):\n    return bag(table, neg(ids))\n"
    testing.working_backend(backend)
    run, table = ops.program(write(tmp_path, text, "p.ops"), backend=backend), data(20, 2)
    assert_close(run(table, np.int32([[-1, -2]])), table[1:2] + table[2:3])
    for wrong, cause in (13, "ids holds 13"), (20, "embedding: indices holds 20"):
        with pytest.raises(OpError, match=f"p.ops:2:12: bag: {cause}"):
            run(table, np.int32([[0, -wrong]]))


@pytest.mark.parametrize("backend", ["cpu", "vulkan"])
def test_a_program_fuses_its_steps_with_their_neighbours(ops, backend):
    text = "def main(x: f32[64, 64]):\n    return neg(gated(neg(x)))\n"
    lines = get_backend(backend).explain(parse_program(text, "p.ops", ops))
    (kernel,) = (line for line in lines if line.startswith("one kernel does"))
    assert [kernel.count(name) for name in ("neg(", "sigmoid(", "twice(", "mul.")] == [2, 1, 1, 1]


def test_a_large_call_is_prepared_once_for_each_form(ops, monkeypatch):
    ops.call("nested", x := data(LARGE, 5))
    prepared, add = [], composed.ComposedCalls.add_program
    monkeypatch.setattr(
        composed.ComposedCalls, "add_program", lambda *args: (prepared.append(1), add(*args))
    )
    assert_close(ops.call("nested", x + 1), right.nested(x + 1))
    assert not prepared
    assert_close(ops.call("nested", np.asfortranarray(x)), right.nested(x))
    assert len(prepared) == 1


def test_a_number_for_a_tensor_is_part_of_that_form(tmp_path):
    entry = """
    ops:
      acme::times:
        args: "x: Float, by: Float"
        rules: out = new(x.shape, x.dtype)
        compose: out = neg(mul(x, by))
    """
    mine, x = load(tmp_path, entry), data(LARGE)
    for by in 2.0, 4.0:
        assert (mine.call("times", x, by) == -by * x).all()


def test_threads_may_make_the_same_large_call(ops):
    inputs = [data(LARGE, 5) + shift for shift in range(4)]
    expected, agreed = [ops.call("nested", x) for x in inputs], []

    def work(x, out):
        agreed.append(all((ops.call("nested", x) == out).all() for _ in range(20)))

    threads = [threading.Thread(target=work, args=p) for p in zip(inputs, expected, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert agreed == [True] * 4


@pytest.mark.parametrize("backend", BACKENDS)
def test_steps_beside_own_serve_only_the_backends_that_lack_it(tmp_path, backend):
    write(tmp_path, REGISTRY.with_name("composed_shift.c.j2").read_text(), "shift.c.j2")
    entry = """
    ops:
      acme::shift:
        args: "x: Float"
        rules: out = new(x.shape, x.dtype)
        own: shift(out, x)
        template: shift.c.j2
        compose: out = add(x, 2)  # so that it shows which of the two ran
    """
    result = caller(load(tmp_path, entry), backend)("shift", np.float32([0]))
    assert result.tolist() == [1 if backend in ("cpu", "portable") else 2]


def test_a_backend_lacks_it_if_it_lacks_a_step(ops):
    assert "for its step mean.dim" in get_backend("vulkan-texture").lacks(ops.op("nested"))
    with pytest.raises(Unsupported, match="nested cannot run on vulkan-texture"):
        ops.call("nested", data(2, 2), backend="vulkan-texture")


def test_an_edit_of_a_callee_shows_in_its_caller(tmp_path):
    entry = """
    ops:
      acme::outer: {args: "x: Float", rules: "out = new(x.shape, x.dtype)", compose: out = inner(x)}
      acme::inner: {args: "x: Float", rules: "out = new(x.shape, x.dtype)", map: out = x * FACTOR}
    """
    loaded = [load(tmp_path, entry.replace("FACTOR", factor)) for factor in "23"]
    assert [each.call("outer", np.float32([1]))[0] for each in loaded * 2] == [2, 3, 2, 3]


def test_a_random_step_takes_the_ops_seed(tmp_path):
    entry = """
    ops:
      acme::noisy:
        args: "x: f32, *, seed: Seed"
        rules: out = new(x.shape, x.dtype)
        compose: out = add(x, rand(x.shape, seed=seed))
    """
    mine, x = load(tmp_path, entry), np.zeros(8, np.float32)
    assert (mine.call("noisy", x, seed=5) == mine.call("rand", [8], seed=5)).all()
    run = mine.program(write(tmp_path, "def main(x: f32[8]):\n    return noisy(x)\n", "p.ops"))
    assert (run(x) != run(x)).all()


@pytest.mark.parametrize("backend", ["cpu", "portable", "stablehlo"])
def test_a_result_of_the_wrong_shape_is_the_entrys_mistake(tmp_path, backend):
    entry = """
    ops:
      acme::turn:
        args: "x: Float[M, N]"
        rules: out = new([N, M], x.dtype)
        compose: out = neg(x)
    """
    call = caller(load(tmp_path, entry), backend)
    call("turn", data(2, 2))
    cause = r"my_ops.yaml:5:14: acme::turn: the steps give out as float32\[2,3\], but the rules"
    with pytest.raises(SourceError, match=cause):
        call("turn", data(2, 3))


def test_a_step_whose_shape_depends_on_data_is_one_too(tmp_path):
    entry = """
    ops:
      acme::count:
        args: "x: Index[N]"
        rules: out = new([1], i64)
        compose: out = sum(nonzero(x), [0])
    """
    with pytest.raises(SourceError, match="the shape that nonzero gives depends on data"):
        load(tmp_path, entry).call("count", np.int32([1, 0]))


def test_a_product_of_two_float16_factors_may_overflow_in_trilinear():
    big, zero = np.full(1, 300, np.float16), np.zeros(1, np.float16)
    assert opforge.call("_trilinear", big, big, zero, [], [], [], [], 0).tolist() == [0]
