"""One plan with symbolic sizes gives, for each shape, what PyTorch does."""

import itertools
import math
import operator
import random

import numpy as np
import pytest
from small_models import module_of

import opforge
from opforge.core.sizes import NotGeneral, Symbols, as_float
from opforge.runner import shapes

ARITHMETIC = operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, max, min


def computed(seed, a, b):
    rng, numbers = random.Random(seed), [a, b, 1, 2, -3, 8]
    for _ in range(6):
        numbers.append(rng.choice(ARITHMETIC)(rng.choice(numbers), rng.choice(numbers)))
    return [*numbers, *(x < y for x, y in zip(numbers[-3:], numbers[-4:], strict=False))]


def test_whatever_meets_the_guards_gets_what_ints_give():
    served = 0
    for seed in range(300):
        symbols = Symbols({"a": 12, "b": 5})
        try:
            results = computed(seed, **symbols.dims)
        except ZeroDivisionError:
            continue
        for a, b in itertools.product((2, 5, 12, 13, 40), repeat=2):
            if values := symbols.values({"a": a, "b": b}):
                assert list(map(values, results)) == computed(seed, a, b)
                served += 1
    assert served > 2000


def test_exact_quotients_need_no_new_factor():
    symbols = Symbols({"a": 12, "b": 5})
    a, b = symbols.dims.values()
    assert (6 * a * (b + 1)) // (2 * b + 2) is 3 * a
    assert (4 * a + 3) % 4 == 3
    assert symbols.factors == ["a", "b"]


@pytest.mark.parametrize(
    "use",
    [
        *(range, float, np.zeros, np.array, lambda n: n / 2, lambda n: as_float(n) * 2.0),
        *(lambda n: n | 1, lambda n: 64 >> n, lambda n: 1 << n),
    ],
)
def test_a_size_never_passes_for_its_example(use):
    symbols = Symbols({"n": 3})
    with pytest.raises(NotGeneral):
        use(symbols.dims["n"])
    assert not symbols.is_general


def test_rounding_leaves_a_size_as_it_is():
    n = Symbols({"n": 3}).dims["n"]
    assert all(use(n) is n for use in (math.trunc, math.floor, math.ceil, round, operator.pos))


@pytest.fixture
def plans(monkeypatch):
    """The shapes of each plan that is made."""
    made, planned = [], shapes.Shapes._planned

    def noted(self, given):
        made.append(given)
        return planned(self, given)

    monkeypatch.setattr(shapes.Shapes, "_planned", noted)
    return made


def loaded(torch, tmp_path, module, x, dims):
    dynamic = dict.fromkeys(dims, torch.export.Dim.DYNAMIC)
    exported = torch.export.export(module, (x,), dynamic_shapes=[dynamic])
    torch.export.save(exported.run_decompositions(), tmp_path / "m.pt2")
    return opforge.program(tmp_path / "m.pt2")


@pytest.mark.filterwarnings("ignore")
def test_new_sizes_need_no_new_plan(torch, tmp_path, plans):
    def forward(self, x):
        batch, length, _ = x.shape
        y = self.linear(x + self.table.weight[:length]).relu()
        y = torch.cat([y, y[:, 1:] * length], 1) + torch.arange(2 * length - 1)[:, None]
        return y.reshape(batch, -1, 2, 8).transpose(1, 2).contiguous(), length // 2

    parts = {"linear": torch.nn.Linear(8, 16), "table": torch.nn.Embedding(200, 8)}
    module = module_of(torch, forward, **parts)
    net = loaded(torch, tmp_path, module, torch.randn(3, 7, 8), (0, 1))
    for batch, length in (5, 40), (2, 199), (4, 3), (5, 40):
        x = torch.randn(batch, length, 8)
        (got, half), (wanted, _) = net(x), module(x)
        np.testing.assert_allclose(got, wanted.detach(), rtol=1e-4, atol=1e-3)
        assert (type(half), half) == (int, length // 2)
    assert len(plans) == 1
    with pytest.raises(opforge.OpError, match=r"float32\[2,201,8\], but the model was exported"):
        net(torch.randn(2, 201, 8))
    assert str(net.program.inputs[0]) == "float32[3,7,8]"


@pytest.mark.filterwarnings("ignore")
def test_a_size_that_becomes_a_float_gets_plans_of_its_own(torch, tmp_path, plans):
    module = module_of(torch, lambda self, x: x * x.shape[0] ** -0.5)
    net = loaded(torch, tmp_path, module, torch.randn(4), (0,))
    for length in 9, 16:
        np.testing.assert_allclose(net(np.ones(length, np.float32)), length**-0.5, rtol=1e-6)
    assert len(plans) == 4  # symbolic sizes are tried once


def test_a_multiple_of_a_size_divides_with_no_new_factor():
    """Grouped heads split a stride so, and attention is only matched if that is seen through."""
    symbols = Symbols({"n": 5})
    n = symbols.dims["n"]
    assert [divmod(3 * n, 9 * n), divmod(12 * n, 9 * n)] == [(0, 3 * n), (1, 3 * n)]
    assert divmod(576, 576 * n) == (0, 576) and symbols.factors == ["n"]
    assert all(symbols.values({"n": other}) for other in (2, 9, 1000))
