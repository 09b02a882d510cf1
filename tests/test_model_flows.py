"""Models with branches, loops, numbers from `item()` and sizes from data, beside eager PyTorch."""

import copy
import functools
import signal
import warnings

import numpy as np
import pytest
from lowerings import installed
from small_models import module_of

import opforge
from opforge.cli.main import main
from opforge.core.graph import Graph
from opforge.runner.backends.cpu.prepared import PreparedProgram
from opforge.runner.backends.mlir.tools import TOOLS
from opforge.testing import working_backend

STORE = """
ops:
  flowtest::store:
    args: "slot: Mut[Float], x: Float"
    rules: |
      assert slot.shape == x.shape, "{slot=} and {x=} differ in shape"
      return slot
    copy: {from: x, to: slot}
"""


def models(torch):
    """Each one's forward, and the inputs of some calls."""
    from torch._higher_order_ops import map as map_rows
    from torch._higher_order_ops import scan, while_loop

    def bounded(position, end):
        at = position.item()
        torch._check(at >= 0)
        torch._check(at < end)
        return at

    def branch(self, x):
        return torch.cond(x.sum() > 0, lambda t: self.fc(t), lambda t: t * t, (x,))

    def uneven(self, x):
        return torch.cond(x.sum() > 0, lambda t: t[:1] + 1, lambda t: t * t, (x,)).sum(1)

    def nested(self, x, n):
        def turn(i, t):
            return i + 1, branch(self, t) - 1

        return while_loop(lambda i, t: i < n, turn, (torch.tensor(0), x))

    def picking(self, x, n):
        def turn(i, t):
            return i + 1, t - t[t > 0].sum() * 0.1

        return while_loop(lambda i, t: i < n, turn, (torch.tensor(0), x))

    def rows(self, x):
        last, stacked = scan(lambda c, row: (self.fc(c) + row, c * 2), torch.zeros(4), x)
        return last, map_rows(lambda row, y: row + y, stacked, last)

    def cached(self, row, position):
        at = bounded(position, 14)
        self.cache.narrow(0, at, 1).copy_(row * self.cache[at + 1])
        self.cache[at + 2] = row[0]
        return self.cache.sum(0), torch.arange(at, at + 3), torch.full((2,), at * 2), at + 1

    def growing(self, row, position):
        at = bounded(position, 16)
        self.cache[at : at + 1] = row
        return (self.cache[: at + 1] * row).sum(0)

    def tail(self, position):
        return self.cache[position.item() :].sum(0)

    def masked(self, x):
        kept = x[x > 0]
        return kept * 2, kept.shape[0], x.nonzero(), torch.masked_select(x, x < 0)

    def experts(self, x):
        out, chosen = torch.zeros_like(x), x.argmax(1)
        for expert in range(3):
            (tokens,) = torch.where(chosen == expert)
            out = out.index_add(0, tokens, self.fc(x[tokens]) * expert)
        return out

    def repeated(self, x, counts):
        return x.repeat_interleave(counts, 0) + 1

    def filled(self, n):
        return torch.ones(bounded(n, 2**60)).cumsum(0)

    def noisy(self, n):
        def turn(i, t):
            return i + 1, torch.cat([t[4:], torch.rand(4)])

        return while_loop(lambda i, t: i < n, turn, (torch.tensor(0), torch.zeros(8)))[1]

    def missing(self, x):
        kept = torch.linalg.pinv(x)[x.t() > 0]
        return torch.cond(x.sum() > 0, lambda t: torch.special.airy_ai(t), torch.neg, (kept,))

    def bits(self, x):
        halves = x.view(torch.int16)
        return (
            (x.view(torch.int32) >> 23) & 255,
            halves.view(torch.float32),
            (x > 0).view(torch.int8),
        )

    xs = [(torch.rand(3, 4) + shift,) for shift in (-0.5, -2, 1)]
    turns = [(torch.rand(3, 4) - 0.3, torch.tensor(n)) for n in (3, 0, 4)]
    places = [(torch.rand(1, 4), torch.tensor([at])) for at in (2, 0, 13, 5)]
    counts = [(xs[0][0], torch.tensor(each)) for each in ([1, 2, 3], [0, 0, 0], [4, 0, 1])]
    calls = dict.fromkeys([bits, uneven, rows, masked, experts, missing], xs)
    calls |= {nested: turns, picking: turns, cached: places, growing: places, repeated: counts}
    calls[tail] = [(torch.tensor(at),) for at in (3, 14, -2, 20)]
    calls |= {forward: [(torch.tensor(2),)] for forward in (filled, noisy)}
    return {forward.__name__: (forward, each) for forward, each in calls.items()}


def arrays(results):
    listed = results if isinstance(results, tuple | list) else [results]
    return [each.numpy().copy() if hasattr(each, "numpy") else each for each in listed]


def assert_same(got, expected):
    for ours, theirs in zip(arrays(got), expected, strict=True):
        assert type(ours) is type(theirs)
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)


@pytest.fixture(scope="module")
def saved(torch, tmp_path_factory):
    """`saved(name)` gives the path, and each call's inputs and results."""
    folder = tmp_path_factory.mktemp("flows")
    torch.manual_seed(0)
    table = models(torch)

    @functools.cache
    def export(name):
        forward, calls = table[name]
        module = module_of(torch, forward, fc=torch.nn.Linear(4, 4), cache=torch.rand(16, 4))
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            exported = torch.export.export(copy.deepcopy(module), calls[0])
            torch.export.save(exported, folder / f"{name}_plain.pt2")
            torch.export.save(exported.run_decompositions(), folder / f"{name}.pt2")
            return folder / f"{name}.pt2", [(arrays(c), arrays(module(*c))) for c in calls]

    return export


def assert_runs(path, calls, **options):
    model = opforge.program(path, **options)
    for inputs, expected in calls:
        assert_same(model(*inputs), expected)
    return model


slow = functools.partial(pytest.param, marks=pytest.mark.slow)
QUICK = ["nested", "cached", "growing", "masked", "repeated", "bits", "tail"]
NAMES = [*QUICK, *map(slow, ["uneven", "picking", "rows", "experts"])]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_it_gives_what_pytorch_does(saved, name, backend):
    assert_runs(*saved(name), backend=backend, fold=backend == "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nested", "growing"])
@pytest.mark.parametrize("backend", ["vulkan", "stablehlo", "tosa"])
def test_other_backends_run_it_too(saved, name, backend):
    assert_runs(*saved(name), backend=working_backend(backend).name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nested", "rows", "cached", "masked"])
def test_pytorch_decomposes_the_graphs_inside_too(saved, decomposed_here, name):
    path, calls = saved(name)
    assert_runs(path.with_stem(f"{name}_plain"), calls, backend="reference")


@pytest.fixture
def preparations(monkeypatch):
    made, original = [], PreparedProgram.__init__
    monkeypatch.setattr(
        PreparedProgram, "__init__", lambda *a, **k: made.append(a[1]) or original(*a, **k)
    )
    return made


def test_a_position_needs_no_new_preparation(saved, preparations):
    path, calls = saved("cached")
    model = assert_runs(path, calls)
    assert isinstance(model.program, Graph)
    assert len(preparations) == 1
    before = model.state["b_cache"].copy()
    with pytest.raises(opforge.OpError, match="assertion fails"):
        model(calls[0][0][0], np.array([14]))
    assert (model.state["b_cache"] == before).all()


def test_one_plan_serves_a_length_that_keeps_growing(saved, preparations):
    model, row = opforge.program(saved("growing")[0]), np.float32([[1, 2, 3, 4]])
    for at in range(16):
        assert_same(model(row, np.array([at])), [row[0] ** 2 * (at + 1)])
    assert len(preparations) <= 6


def test_what_stays_prepared_is_bounded(saved):
    model = opforge.program(saved("filled")[0], backend="reference")
    kept = model.program.first_rest().kept
    kept.most_bytes = 200_000
    for n in range(1, 60):
        assert model(np.array(n))[-1] == n
    assert 1 < len(kept) < 20
    assert kept.bytes <= kept.most_bytes


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_size_from_data_is_checked_against_memory(saved, backend):
    with pytest.raises(opforge.OpError, match="the limit is the available memory"):
        opforge.program(saved("filled")[0], backend=backend)(np.array(2**45))
    path, calls = saved("repeated")
    with pytest.raises(opforge.OpError, match="the limit is the available memory"):
        opforge.program(path, backend=backend)(calls[0][0][0], np.array([2**45, 1, 1]))


def test_an_endless_loop_stops_on_an_interrupt(saved):
    path, calls = saved("nested")
    model = opforge.program(path)
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
    try:
        with pytest.raises(KeyboardInterrupt):
            model(calls[0][0][0], np.array(2**62))
    finally:
        signal.signal(signal.SIGVTALRM, before)
    assert_same(model(*calls[0][0]), calls[0][1])


@pytest.mark.slow
def test_each_turn_draws_new_numbers(saved):
    path = saved("noisy")[0]
    first, again = (opforge.program(path, backend="reference", seed=1) for _ in range(2))
    drawn = first(np.array(2))
    assert (again(np.array(2)) == drawn).all()
    assert len({*drawn, *first(np.array(2))}) == 16
    with pytest.raises(opforge.Unsupported, match="each turn of its loop would draw alike"):
        opforge.lower(path, to="stablehlo")


def test_run_finds_a_part_that_goes_wrong_in_a_later_turn(saved, monkeypatch, tmp_path):
    path, calls = saved("nested")
    report = opforge.run(path, calls[0][0], save=tmp_path / "out.npz")
    assert report.ok
    assert_same(list(report.results.values()), calls[0][1])
    assert opforge.run(path, calls[0][0], expect=tmp_path / "out.npz").ok
    assert not opforge.run(path, calls[2][0], expect=tmp_path / "out.npz").ok

    original, floats = PreparedProgram.__call__, []

    def spoiled(self, inputs, **options):
        made = original(self, inputs, **options)
        floats.extend(each for each in made if each.dtype == np.float32)
        return [each * 1.01 if len(floats) == 4 and each is floats[3] else each for each in made]

    monkeypatch.setattr(PreparedProgram, "__call__", spoiled)
    assert opforge.run(path, calls[0][0]).message.startswith("in turn 2, ")


def test_the_commands_see_the_steps_after_a_size_from_data(saved, capsys, tmp_path):
    path = saved("masked")[0]
    report = opforge.check(path)
    assert report.ok
    checked = {place.op for place, _ in report.checks[0].pinned.steps}
    assert checked >= {"aten::index.Tensor", "aten::mul.Tensor", "aten::nonzero"}
    assert {op["name"] for op in opforge.survey(path).ops} == checked
    assert {*opforge.export(needed_by=path, to="c", output=tmp_path).ops} == checked
    assert main(["lower", str(path), "--to", "stablehlo"]) == 3
    assert "gives a shape that depends on data" in capsys.readouterr().err


@pytest.mark.slow
def test_what_is_missing_is_listed_at_once_under_the_users_names(saved, decomposed_here):
    with pytest.raises(opforge.Unsupported) as refusal:
        opforge.program(saved("missing")[0])
    assert "linalg_pinv" in str(refusal.value)
    assert "special_airy_ai" in str(refusal.value)


@pytest.mark.parametrize("name", ["nested", slow("rows")])
def test_stablehlo_gets_real_branches_and_loops(saved, name):
    path, calls = saved(name)
    text = opforge.lower(path, to="stablehlo").text
    assert "stablehlo.while" in text
    assert ("stablehlo.if" in text) == (name == "nested")
    with pytest.raises(opforge.Unsupported, match="only in an extension"):
        opforge.lower(path, to="tosa")
    installed("stablehlo")
    for inputs, expected in calls:
        assert_same(TOOLS.run("interpreter", text, inputs), expected)


def test_tosa_takes_a_range_from_the_models_assertions(saved):
    module = opforge.lower(saved("cached")[0], to="tosa")
    assert module.ranges == {"position": (0, 13)}
    assert "// Must be from 0 to 13: input position." in module.text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nested", "rows", "masked"])
def test_a_dynamic_dim_goes_with_them(torch, tmp_path, name):
    forward, calls = models(torch)[name]
    module, (x, *others) = module_of(torch, forward, fc=torch.nn.Linear(4, 4)), calls[0]
    dims = ({0: torch.export.Dim("rows")}, *(None for _ in others))
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        exported = torch.export.export(module, calls[0], dynamic_shapes=dims)
        torch.export.save(exported.run_decompositions(), tmp_path / "net.pt2")
        calls = [(torch.cat([x, -x, x])[:count], *others) for count in (3, 7, 1)]
        assert_runs(tmp_path / "net.pt2", [(arrays(c), arrays(module(*c))) for c in calls])


@pytest.mark.parametrize("form", [slow("plain"), "core"])
def test_a_custom_op_writes_views_of_buffers_that_share_a_storage(
    torch, decomposed_here, tmp_path, form
):
    if not hasattr(torch.ops.flowtest, "store"):

        @torch.library.custom_op("flowtest::store", mutates_args=["slot"])
        def store(slot: torch.Tensor, x: torch.Tensor) -> None:
            slot.copy_(x)

    def forward(self, x):
        torch.ops.flowtest.store(self.keys[1:3], x + self.values[2])
        torch.ops.flowtest.store(self.values.t()[1:3], self.keys.t()[:2] + 1)
        return self.keys + self.values

    def module():
        storage = torch.arange(32.0).view(2, 4, 4)
        return module_of(torch, forward, keys=storage[0], values=storage[1])

    x, eager = torch.rand(2, 4), module()
    with warnings.catch_warnings(action="ignore"):
        exported = torch.export.export(module(), (x,))
        exported = exported if form == "plain" else exported.run_decompositions()
        torch.export.save(exported, tmp_path / "net.pt2")
    (tmp_path / "store.yaml").write_text(STORE)
    model = opforge.load(tmp_path / "store.yaml").program(tmp_path / "net.pt2")
    for _ in range(2):
        assert_same(model(x), arrays(eager(x)))
