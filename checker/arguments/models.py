"""A model's inputs, which decide its dynamic dims."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from opforge.core.arrays import Array, describe
from opforge.core.errors import OpError
from opforge.runner.frontends.pt2.pickles import NotAllowed
from opforge.runner.frontends.pt2.sizes import INTEGER

from .calls import Args
from .programs import Note, assign, drawn_inputs, read_input
from .values import quoted

if TYPE_CHECKING:
    from opforge.runner.frontends.pt2.model import Model, Specialised


def specialise(
    model: Model, args: Args | None, seed: int, note: Note
) -> tuple[Specialised, list[Array]]:
    """An input with no word is the archive's example if that fits, and otherwise random."""
    forms, title = model.sizes.forms, str(model.path)
    given = assign(title, list(forms), args, model.exported.named_only())
    shapes: dict[str, tuple[int, ...]] = {}
    arrays: dict[str, Array] = {}
    for name, word in given.items():
        if forms[name].dtype == INTEGER:
            if not re.fullmatch(r"-?[0-9]{1,18}", str(word)):
                raise OpError(f"{title}: {name} is {quoted(str(word))}, but must be an integer")
            shapes[name] = (int(word),)
            continue
        array, is_random = read_input(title, name, forms[name].dtype, word)
        if array.dtype.name != forms[name].dtype:
            wanted = model.sizes.pattern(name)
            raise OpError(f"{title}: {name} is {describe(array)}, but must be {wanted}")
        shapes[name] = array.shape
        arrays |= {} if is_random else {name: array}

    specialised = model.program(shapes)
    program = specialised.listed
    arrays |= specialised.state
    examples = _examples(model, note) if forms.keys() - given.keys() else {}
    for tensor in program.inputs:
        example = None if tensor.name in given else examples.get(tensor.name)
        if example is not None and describe(example) == str(tensor):
            arrays[tensor.name] = example
    if len(arrays) < len(program.inputs):
        drawn = zip(program.inputs, drawn_inputs(program, seed), strict=True)
        arrays = {tensor.name: array for tensor, array in drawn} | arrays
    for merged in model.merged:
        if given.keys().isdisjoint([merged.used, *merged.dropped]):
            arrays |= dict.fromkeys(merged.dropped, arrays[merged.used])
    model.require_merged_alike(program, arrays)
    return specialised, [arrays[tensor.name] for tensor in program.inputs]


def _examples(model: Model, note: Note) -> dict[str, Array]:
    try:
        return model.examples()
    except NotAllowed as error:
        note(
            f"its example inputs are not plain tensors (they need {error}), so random ones are used"
        )
        return {}
