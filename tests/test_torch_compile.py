"""`torch.compile(model, backend="opforge")`, beside eager PyTorch."""

import copy
import ctypes
import gc
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import opforge

ROOT = Path(__file__).parents[1]


@pytest.fixture
def compiled(torch):
    """Through the entry point in pyproject.toml, which a checkout need not have installed."""
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    backend = EntryPoint("opforge", points["torch_dynamo_backends"]["opforge"], "").load()
    torch.manual_seed(0)
    yield lambda model, **options: torch.compile(model, backend=backend, fullgraph=True, **options)
    torch._dynamo.reset()


@pytest.fixture
def programs(torch, monkeypatch):
    """Those that are prepared. None may fall back on PyTorch as it runs."""
    from opforge.runner.dynamo import segment

    seen, prepare = [], segment.Runnable
    monkeypatch.setattr(segment, "Runnable", lambda g, *more: seen.append(g) or prepare(g, *more))
    monkeypatch.setattr(segment, "module_of", None)
    return seen


def layers(torch):
    nn = torch.nn
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 16))


def test_every_change_of_a_weight_is_seen(torch, compiled, programs):
    model, x = layers(torch), torch.randn(3, 8)
    fast, weight = compiled(model), model[0].weight
    pointer = np.ctypeslib.as_array((ctypes.c_float * 256).from_address(weight.data_ptr()))

    def through_numpy():
        array = weight.detach().numpy()
        for place in range(10):  # for longer than it takes a weight to settle
            array[5, 3] += place == 9
            fast(x)

    changes = [
        lambda: np.negative(pointer, out=pointer),
        lambda: weight.mul_(2),
        lambda: weight.data[7, 1].add_(5),
        lambda: model.load_state_dict(layers(torch).state_dict()),
        lambda: setattr(weight, "data", torch.randn(32, 8)),
        through_numpy,
    ]
    with torch.no_grad():
        for change in changes:
            for _ in range(130):
                fast(x)
            assert len(programs[-1].constants) == 4
            change()
            torch.testing.assert_close(fast(x), model(x))


@pytest.mark.parametrize("is_early", [True, False])
def test_one_element_is_seen_to_change_through_any_array(torch, compiled, is_early):
    def by_address(bias):
        return np.ctypeslib.as_array((ctypes.c_float * len(bias)).from_address(bias.data_ptr()))

    for name, share in [
        ("weight", torch.Tensor.numpy),
        ("weight", torch.from_dlpack),
        ("weight", lambda weight: torch.from_dlpack(weight.detach())),
        ("bias", by_address),
    ]:
        model, x = torch.nn.Linear(64, 32).requires_grad_(False), torch.randn(3, 64)
        fast = compiled(model)
        if not is_early:
            fast(x)
        array = share(getattr(model, name))
        fast(x)
        array.reshape(-1)[5] += 1
        torch.testing.assert_close(fast(x), model(x))


def test_frozen_weights_are_constants_in_training_unless_shared(torch, compiled, programs):
    model = layers(torch).requires_grad_(False)
    shared = torch.from_dlpack(model[0].bias)
    compiled(model)(torch.randn(3, 8, requires_grad=True))
    assert len(programs[0].constants) == 3
    assert [each.shape for each in programs[0].inputs].count([*shared.shape]) == 1


def test_reading_a_weight_keeps_its_program_and_modules_do_not_mix(torch, compiled, programs):
    models, x = [layers(torch), layers(torch)], torch.randn(3, 8)
    with torch.no_grad():
        for model in models * 2:
            torch.testing.assert_close(compiled(model)(x), model(x))
            model[0].weight.data_ptr()
    assert [len(program.constants) for program in programs] == [4, 4]


def test_a_checkpoints_weights_are_constants_and_numpys_are_not(
    torch, compiled, programs, tmp_path
):
    from safetensors.torch import load_file

    model, x, array = layers(torch), torch.randn(3, 8), np.ones(16, np.float32)
    save_file({k: v.numpy() for k, v in model.state_dict().items()}, tmp_path / "weights")
    model.load_state_dict(load_file(tmp_path / "weights"), assign=True)
    model[2].bias.data = torch.from_numpy(array)
    gc.collect()
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(compiled(model)(x), model(x))
            array[3] = 9
    assert [len(program.constants) for program in programs] == [3]


def test_a_view_into_a_file_is_moved_only_if_nobody_holds_its_base(torch, tmp_path):
    from opforge.runner.dynamo.weights import contents_of

    np.ones(4, np.float32).tofile(path := str(tmp_path / "floats"))
    lone, base = torch.from_file(path, size=4).view(2, 2), torch.from_file(path, size=4)
    held = base.view(2, 2)
    assert contents_of(lone) and contents_of(held) is None
    base[0] = 5
    assert held[0, 0] == 5


def test_dynamic_shapes_buffers_layouts_and_aliases(torch, compiled, programs):
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(()))

        def forward(self, x):
            self.total += x.shape[0]
            y = x.t() * self.total
            return y, y[1:], x[0], x.shape[1] * 2

    model = Counter()
    twin, fast = copy.deepcopy(model), compiled(model, dynamic=True)
    for shape in [(3, 4), (5, 2), (6, 7)]:
        x = torch.randn(shape)
        results = fast(x)
        torch.testing.assert_close(results, twin(x), check_stride=True)
        assert results[1].data_ptr() == results[0][1].data_ptr()
        assert results[2].data_ptr() == x.data_ptr()
    assert model.total == 14 and len(programs) == 1


def test_other_ops_stay_with_pytorch_and_one_line_names_them(torch, compiled, programs, caplog):
    @torch.library.custom_op("trial::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    twice.register_fake(torch.empty_like)

    def function(x):
        return twice(x * x) + twice(x.t() * x) * torch.rand(4)

    x, results = torch.randn(4, 4), []
    for each in (function, compiled(function)):
        torch.manual_seed(1)
        results.append(each(x))
    torch.testing.assert_close(*results)
    lines = [record.message for record in caplog.records if record.name == "opforge"]
    assert lines == ["opforge leaves these ops to PyTorch: aten::rand (1), trial::twice (2)"]
    assert len(programs) == 2


def test_invalid_data_raises_pytorchs_own_error(torch, compiled):
    fast = compiled(torch.nn.Embedding(4, 2).requires_grad_(False))
    with pytest.raises(IndexError, match="out of range"):
        fast(torch.tensor([4]))
    with pytest.raises(Exception, match="no option 'registy'; did you mean 'registry'") as caught:
        compiled(lambda x: x + 1, options={"registy": "x"})(torch.ones(1))
    assert isinstance(caught.value.inner_exception, opforge.BadInput)


@pytest.mark.slow
def test_training_follows_eager(torch, compiled, programs):
    nn = torch.nn
    model = nn.Sequential(layers(torch), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 4))
    twin, x, target = copy.deepcopy(model), torch.randn(6, 8), torch.randint(4, (6,))
    for net, run in ((model, compiled(model)), (twin, twin)):
        torch.manual_seed(2)
        optimiser = torch.optim.SGD(net.parameters(), 0.1)
        for _ in range(5):
            optimiser.zero_grad()
            nn.functional.cross_entropy(run(x), target).backward()
            optimiser.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert 2 <= len(programs) <= 4
