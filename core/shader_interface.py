"""What the host must know of an op's shaders. The names are keys of `Plan.operands`."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class ShaderInterface:
    launcher: str  # the family, or the routine of an `own` op
    reads_data: bool = False  # whether any rule looks at tensor data
    arguments: tuple[str, ...] = ()  # a routine's, in order
    outputs: tuple[str, ...] = ()
    operands: tuple[str, ...] = ()
    uniforms: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    truths: tuple[str, ...] = ()  # the operands that are only ever tested
    rounds_numbers: bool = False  # to a 16-bit float, like any other operand
    unrounded: tuple[str, ...] = ()  # the operands and uniforms that are spared that
    integers: tuple[str, ...] = ()  # the operands and uniforms that stay integers
    reduces_integers: bool = False
    row_outputs: tuple[str, ...] = ()  # the outputs with one value for each reduced row
    reducers: int = 0
    searches: int = 0  # how many of the reducers give a position
    reducing_passes: int = 0
    loop_steps: int = 0  # the most that the formula's functions can loop, for one element
