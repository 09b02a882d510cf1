"""Inputs that an exported graph would mix up: keywords, and one example given twice."""

import collections
import dataclasses

import numpy as np
import pytest
from small_models import module_of

import opforge
from opforge.cli.main import main

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

Both = collections.namedtuple("Both", ["a", "b"])
HOW_TO_EXPORT = r"export it with a separate tensor for each input, such as \(x, x.clone\(\)\)"


@dataclasses.dataclass
class Batch:
    a: object
    b: object
    unset: object = None


@pytest.fixture
def exported(torch, tmp_path):
    def export(forward, *args, decomposed=True, **options):
        program = torch.export.export(module_of(torch, forward), args, **options)
        torch.export.save(
            program.run_decompositions() if decomposed else program, tmp_path / "m.pt2"
        )
        return str(tmp_path / "m.pt2")

    return export


def floats(*values):
    return np.array(values, np.float32)


def test_several_keywords_must_be_named(torch, exported, capsys):
    keywords = {"b": torch.ones(1), "a": torch.zeros(1)}
    path = exported(lambda _, x, a, b: x * (a - b), torch.ones(1), kwargs=keywords)
    net, x, a, b = opforge.program(path, backend="reference"), floats(2), floats(5), floats(1)
    assert net(x, a=a, b=b).tolist() == [8]
    for args, kwargs in ((x, a, b), {}), ((x, b), {"a": a}):
        with pytest.raises(opforge.OpError, match="give b, a by name"):
            net(*args, **kwargs)
    for command in ["run"], ["check"], ["lower", "--to", "tosa"]:
        assert main([*command, path, "@[2.0]", "@[5.0]", "@[1.0]"]) == 2
        assert "give b, a by name" in capsys.readouterr().err
    assert main(["run", path, "@[2.0]", "a=@[5.0]", "b=@[1.0]", "--save", path + ".npy"]) == 0
    assert np.load(path + ".npy").tolist() == [8]


def test_one_keyword_may_come_by_position(torch, exported):
    path = exported(lambda _, a, b: a - b, torch.ones(1), kwargs={"b": torch.ones(1)})
    assert opforge.program(path, backend="reference")(floats(5), floats(1)).tolist() == [4]


@pytest.mark.parametrize("options", [{}, {"strict": True}, {"decomposed": False}])
def test_inputs_with_one_example_must_not_differ(torch, exported, options):
    x = torch.ones(2)
    path = exported(lambda _, a, b, c: a - 2 * b + c, x, x.clone(), x, **options)
    net, a = opforge.program(path, backend="reference"), floats(1, np.nan)
    np.testing.assert_array_equal(net(a, floats(10, 10), torch.tensor(a)), [-18, np.nan])
    with pytest.raises(opforge.OpError, match=f"a and c differ, .*{HOW_TO_EXPORT}"):
        net(a, a, floats(1, 2))


@pytest.mark.parametrize("kind", [Both, Batch, dict])
def test_one_example_is_found_inside_containers(torch, exported, kind):
    if kind is Both:
        torch.utils._pytree._register_namedtuple(Both, serialized_type_name="inputstest.Both")
    elif kind is Batch:
        torch.export.register_dataclass(Batch, serialized_type_name="inputstest.Batch")
    x, field = torch.ones(1), dict.get if kind is dict else getattr
    path = exported(lambda _, both: field(both, "a") - field(both, "b"), kind(a=x, b=x))
    with pytest.raises(opforge.OpError, match="both_a and both_b differ"):
        opforge.program(path, backend="reference")(kind(a=floats(1), b=floats(2)))


def test_an_input_that_is_merely_unused_may_be_anything(torch, exported):
    x = torch.ones(1)
    path = exported(lambda _, a, b, c, d: -a, x, x.view(1), *[torch.ones(1)] * 2)
    net = opforge.program(path, backend="reference")
    assert net(floats(1), floats(2), floats(3), floats(4)).tolist() == [-1]


def test_written_inputs_with_one_example_must_be_one_tensor(torch, exported):
    def forward(self, a, b):
        a.add_(1)
        return b * 2

    x, a = torch.ones(1), floats(1)
    net = opforge.program(exported(forward, x, x, decomposed=False), backend="reference")
    with pytest.raises(opforge.OpError, match="a and b are separate tensors"):
        net(a, a.copy())
    assert (net(a, a).tolist(), a.tolist()) == ([4], [2])


def test_commands_refuse_inputs_that_differ_and_take_the_examples(torch, exported, capsys):
    x = torch.ones(2)
    path = exported(lambda _, a, b: a - 2 * b, x, x)
    for command in "run", "check":
        for words in ["@1.0,2", "@1.0,3"], ["a=@1.0,2"], ["2", "2"]:
            assert main([command, path, *words]) == 2
            assert "a and b differ" in capsys.readouterr().err
    assert main(["run", path]) == main(["run", path, "@1.0,2", "@1.0,2"]) == 0
    assert main(["lower", path, "--to", "tosa"]) == 0
    assert "its graph uses only b" in capsys.readouterr().err
