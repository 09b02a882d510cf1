"""Random programs give the same results as written, folded, and on every backend."""

import random
from dataclasses import replace

import numpy as np
import pytest

from opforge import OpError
from opforge.checker.verdict.model.results import compare_results, effects, random_input
from opforge.runner.backends.cpu.prepared import LEAST_ELEMENTS, PreparedProgram
from opforge.runner.catalog import load_catalog
from opforge.runner.frontends.ops_file import parse_program
from opforge.runner.passes.fold import fold
from opforge.testing import working_backend

CATALOG = load_catalog()


def expression(rng, values):
    """A call that may well be invalid. Many are drawn so that a fold applies, or nearly does."""
    x, tensor = rng.choice(list(values.items()))
    shape, rank = tensor.shape, tensor.rank
    alike = [name for name, other in values.items() if other.shape == shape]
    y = rng.choice(rng.choice([alike, list(values)]))
    dim = rng.randrange(-rank, rank) if rank else 0
    size = shape[dim] if rank else 1
    cut = rng.randint(0, size)
    grown = [rng.choice([n, -1, n if n != 1 else rng.choice([0, 1, 3])]) for n in shape]
    order = rng.choice([list(range(rank)), rng.sample(range(rank), rank)])
    hollow = [0 if d == dim % max(rank, 1) else n for d, n in enumerate(shape)]
    ones = [rng.choice([1, n]) for n in shape]
    return rng.choice(
        [
            f"{rng.choice(['broadcast_to', 'expand_copy'])}({x}, {grown})",
            f"broadcast_to({x}, {[rng.choice([1, 2]), *grown]})",
            f"expand_copy(broadcast_to({x}, {grown}), {[1, *[-1] * rank]})",
            f"broadcast_to(full({ones}, {rng.randint(-4, 4) / 2}), {shape})",
            f"expand_copy(full_like({x}, 3), {grown})",
            f"broadcast_to(scalar_tensor(2), {shape})",
            f"permute_copy({x}, {order})",
            f"view_copy({x}, {rng.choice([shape, shape[::-1], [tensor.numel]])})",
            f"slice_copy({x}, {dim}, {rng.choice([None, 0, cut])}, None, {rng.choice([1, 1, 2])})",
            f"_to_copy({x}, dtype={rng.choice(['f32', 'f32', 'f16'])})",
            f"cat([{rng.choice([x, f'{x}, {y}', f'empty({hollow}), {x}'])}], {dim})",
            f"split_with_sizes_copy({x}, {[cut, size - cut]}, {dim})[{rng.randrange(2)}]",
            f"split_with_sizes_copy.out({x}, {[size]}, {dim}, out=[{y}])[0]",
            f"{rng.choice(['add', 'sub', 'mul'])}({x}, {rng.choice([y, 0.5])})",
            f"where(ge({x}, 0), {x}, {y})",
            f"{rng.choice(['tanh', 'gelu', 'hardtanh', 'clone'])}({x})",
            f"sum({x}, [{dim}], {rng.random() < 0.5})",
            f"_softmax({x}, {dim}, False)",
            f"mm({x}, permute_copy({y}, [1, 0]))",
        ]
    )


def random_program(seed):
    rng = random.Random(seed)
    shapes = [[rng.choice([1, 1, 2, 3, 5]) for _ in range(rng.randint(1, 3))] for _ in range(2)]
    shapes.append(rng.choice([shapes[0], [0, 3], []]))
    inputs = ", ".join(f"x{i}: f32{shape}" for i, shape in enumerate(shapes))
    lines, names = [f"def main({inputs}):"], [f"x{i}" for i in range(len(shapes))]

    def parse(body, returned):
        return parse_program("\n".join([*body, f"    return {', '.join(returned)}"]), "r", CATALOG)

    values = dict(zip(names, parse(lines, names).outputs, strict=True))
    while len(lines) <= 14:
        name = f"v{len(lines)}"
        longer = [*lines, f"    {name} = {expression(rng, values)}"]
        try:
            outputs = parse(longer, [*values, name]).outputs
        except OpError:
            continue
        if outputs[-1].rank <= 5 and outputs[-1].numel <= 500:
            lines, values = longer, dict(zip([*values, name], outputs, strict=True))
    returned = [*list(values)[-2:], *rng.choices(list(values), k=3)]
    return parse(lines, returned), "\n".join([*lines, f"    return {', '.join(returned)}"])


def assert_right(backend, seed, variants):
    program, text = random_program(seed)
    inputs = random_input(program, np.random.default_rng(seed))
    for variant in variants(program):
        results = effects(variant, backend, inputs)
        assert compare_results(program, inputs, results).problem is None, text
        for i, result in enumerate(results):
            assert not any(np.shares_memory(result, other) for other in [*inputs, *results[:i]])


def test_folding_changes_no_bit_and_reaches_a_fixed_point():
    backend, folds = working_backend("reference"), set()
    for seed in range(150):
        program, text = random_program(seed)
        folded, changes = fold(program, CATALOG)
        folds |= {change.rule.line for change in changes if change.rule}
        assert fold(folded, CATALOG)[1] == [], text
        inputs = random_input(program, np.random.default_rng(seed))
        before, after = (effects(each, backend, inputs) for each in (program, folded))
        assert [(a.shape, a.tobytes()) for a in before] == [(a.shape, a.tobytes()) for a in after]
    assert len(folds) == 12  # every fold of the ops that are drawn


@pytest.mark.parametrize("name", ["cpu", "tosa", "stablehlo", "vulkan"])
@pytest.mark.parametrize("seed", range(20))
def test_every_backend_agrees_with_the_reference(name, seed):
    assert_right(working_backend(name), seed, lambda p: (p, fold(p, CATALOG)[0]))


def assert_prepared_as_plain(seed, least):
    """The first input is a constant in every other program. Only a sum may round differently."""
    backend, (program, text) = working_backend("cpu"), random_program(seed)
    inputs = random_input(program, np.random.default_rng(seed))
    if seed % 2 and program.inputs[0] not in program.written_inputs():
        constants = {program.inputs[0]: inputs.pop(0)}
        program = replace(program, inputs=program.inputs[1:], constants=constants)
    prepared, outcomes = PreparedProgram(program, backend, least), []
    for run in (lambda arrays: backend.run_program(program, arrays), prepared, prepared):
        used = [array.copy() for array in inputs]
        results = run(used)
        for i, result in enumerate(results):
            others = [*used, *program.constants.values(), *results[:i]]
            assert not any(np.shares_memory(result, other) for other in others), text
        written = program.written_inputs()
        outcomes.append(
            results + [a for t, a in zip(program.inputs, used, strict=True) if t in written]
        )
    plain, first, second = ([(a.shape, a.dtype, a.tobytes()) for a in each] for each in outcomes)
    assert first == second, text
    if any(step.op.schema.family in ("reduce", "matmul") for step in program.steps):
        assert compare_results(program, inputs, outcomes[1]).problem is None, text
    else:
        assert first == plain, text


@pytest.mark.parametrize("seed", range(20))
def test_a_prepared_program_runs_as_a_plain_one(seed):
    assert_prepared_as_plain(seed, LEAST_ELEMENTS)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20, 36))
def test_so_does_one_with_every_step_fused_that_can_be(seed):
    assert_prepared_as_plain(seed, 0)
