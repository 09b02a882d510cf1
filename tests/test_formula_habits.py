"""Formulas as a newcomer writes them."""

import numpy as np
import pytest
from registries import write

import opforge
from opforge.cli.main import main

REGISTRY = """\
defs: |
  def relu(x):
      "Mine, in place of the shorthand."
      leak = x / 4
      return max(x, leak)
ops:
  acme::mixed:
    args: "x: Float[*_, D], weight: Float[D], counts: Index"
    rules: |
      centred = new(x.shape, x.dtype)
      band = new(x.shape, x.dtype)
      total = new(x.shape[:-1], x.dtype)
      assert sum(counts.data) == count_nonzero(counts)  # whose C headers must not clash
    reduce:
      over: [-1]
      do: |
        total = SUM(weight * x)
        leak = 100
        band = where((x > 0) & ~(x > 2), x ** 3, relu(relu(x))) + leak
        x = x - MEAN(x)
        centred = clamp(x, -9, 9) + SUM(x)
  acme::quantize:
    args: "x: Float, scale: float"
    rules: out = new(x.shape, i8)
    map: out = round(x / scale)
    reference: refs.py:quantize
"""


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    folder = tmp_path_factory.mktemp("habits")
    write(folder, "def quantize(x, scale):\n    return (x / scale).round()\n", "refs.py")
    return write(folder, REGISTRY)


def test_defs_shorthands_and_names_assigned_again(registry):
    x = np.float16([[-16, 2, 2], [1, 1, 4]])
    weight = np.float32([1, 4097, -4096])  # which float16 would round
    centred, band, total = opforge.load(registry).call("mixed", x, weight, np.int32([1]))
    assert centred.tolist() == [[-9, 6, 6], [-1, -1, 2]]
    assert band.tolist() == [[99, 108, 108], [101, 101, 104]]
    assert total.tolist() == [-14, np.float16(4098 - 16384)]


def test_only_rounding_excuses_the_other_side_of_a_step(registry, capsys):
    run = ["run", "quantize", "@0.35,0.6", "0.1", "--registry"]  # 3.4999999 in float64
    assert main([*run, str(registry)]) == 0
    assert "[4, 6]" in capsys.readouterr().out
    wrong = write(registry.parent, REGISTRY.replace("round(", "floor(0.4 + "), "wrong.yaml")
    assert main([*run[:2], "@0.355", *run[3:], str(wrong)]) == 1


@pytest.mark.parametrize("rows", [2, 40])
def test_a_converted_value_for_each_row(rows):
    x = np.arange(3 * rows * 70, dtype=np.float32).reshape(3, rows, 70)
    scales = np.arange(2 * rows, dtype=np.int8).reshape(-1, 1)
    for scale in scales[:rows], scales[::-2]:
        assert np.array_equal(opforge.call("mul.Tensor", x, scale), x * scale)
