"""How each kind of value is written in the printed Python and C."""

from __future__ import annotations

from typing import NamedTuple

from opforge.core.schema import Kind


class Spelling(NamedTuple):
    python_type: str
    python_empty: str  # what stands in for None
    c_type: str
    c_empty: str
    c_member: str  # of `of_value`


SPELLINGS = {
    Kind.BOOL: Spelling("bool", "False", "bool ", "false", "flag"),
    Kind.INT: Spelling("int", "0", "int64_t ", "0", "integer"),
    Kind.FLOAT: Spelling("float", "0.0", "double ", "0.0", "real"),
    Kind.SCALAR: Spelling("float", "rt.scalar(0)", "of_scalar ", "of_int_scalar(0)", "scalar"),
    Kind.STR: Spelling("str", "''", "const char *", '""', "text"),
    Kind.DTYPE: Spelling("str", "'bool'", "of_dtype ", "OF_BOOL", "dtype"),
    Kind.INTS: Spelling("list[int]", "list[int]()", "of_ints ", "OF_NO_INTS", "ints"),
    Kind.FLOATS: Spelling("list[float]", "list[float]()", "of_floats ", "OF_NO_FLOATS", "floats"),
    Kind.TENSOR: Spelling("rt.Tensor", "rt.ABSENT", "const of_tensor *", "&of_no_tensor", "tensor"),
    Kind.TENSORS: Spelling(
        "list[rt.Tensor]", "list[rt.Tensor]()", "of_tensors ", "OF_NO_TENSORS", "tensors"
    ),
}
