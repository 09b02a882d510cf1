"""The table of dtypes, and PyTorch's rules for mixing them.

Tensors and plans hold a dtype by its name. `make generate` prints the table as C and GLSL macros.
Exported PyTorch packages copy this file, so it imports only the standard library.
"""

from __future__ import annotations

from functools import cache
from typing import Literal, NamedTuple


class DType(NamedTuple):
    name: str  # as NumPy and PyTorch spell it
    short: str  # as rules and the command line do
    kind: Literal["bool", "unsigned", "signed", "float", "complex", "float8"]
    bits: int
    c_type: str  # holds an element, or its bits where C has no such type, or one complex part
    mlir_type: str | None
    safetensors_type: str | None
    scalar_type: str  # in the ScalarType enum of PyTorch and ExecuTorch
    scalar_type_code: int
    pt2_code: int  # a .pt2 file has an enum of its own
    digits: int = 0  # of a float's significand, in bits
    largest: float = 0.0  # finite float
    computed_in: str | None = None  # a storage dtype is widened to this one for arithmetic
    part: str | None = None  # of a complex dtype, which is only stored and viewed
    in_numpy: bool = True  # or else it comes from ml_dtypes
    saturates: bool = False  # it has no infinity, and whatever is too large becomes `largest`

    @property
    def limits(self) -> tuple[float, float]:
        """The lowest and the highest finite value."""
        return (-self.largest, self.largest) if self.largest else integer_range(self.name)

    def holds(self, other: DType) -> bool:
        """Whether it has every value of another dtype of its category."""
        (low, high), (other_low, other_high) = self.limits, other.limits
        return low <= other_low and high >= other_high and self.digits >= other.digits


# A row's position is its `of_dtype`, which is public, so a new row goes last. Promotion votes and
# Vulkan's specialization constants keep that number in four bits: there is room for 16 rows.
# fmt: off
_TABLE = (
    DType("bool",       "bool", "bool",     8,  "uint8_t",  "i1",   "BOOL", "Bool",         11, 12),
    DType("uint8",      "u8",   "unsigned", 8,  "uint8_t",  "ui8",  "U8",   "Byte",          0,  1),
    DType("int8",       "i8",   "signed",   8,  "int8_t",   "i8",   "I8",   "Char",          1,  2),
    DType("int16",      "i16",  "signed",   16, "int16_t",  "i16",  "I16",  "Short",         2,  3),
    DType("int32",      "i32",  "signed",   32, "int32_t",  "i32",  "I32",  "Int",           3,  4),
    DType("int64",      "i64",  "signed",   64, "int64_t",  "i64",  "I64",  "Long",          4,  5),
    DType("float16",    "f16",  "float",    16, "uint16_t", "f16",  "F16",  "Half",          5,  6,
          digits=11, largest=65504.0, computed_in="float32"),
    DType("bfloat16",   "bf16", "float",    16, "uint16_t", "bf16", "BF16", "BFloat16",      15, 13,
          digits=8, largest=3.3895313892515355e38, computed_in="float32", in_numpy=False),
    DType("float32",    "f32",  "float",    32, "float",    "f32",  "F32",  "Float",         6,  7,
          digits=24, largest=3.4028234663852886e38),
    DType("float64",    "f64",  "float",    64, "double",   "f64",  "F64",  "Double",        7,  8,
          digits=53, largest=1.7976931348623157e308),
    DType("complex64",  "c64",  "complex",  64, "float",    None,   None,   "ComplexFloat",  9,  10,
          part="float32"),
    DType("complex128", "c128", "complex", 128, "double",   None,   None,   "ComplexDouble", 10, 11,
          part="float64"),
    DType("float8_e4m3fn", "f8e4m3", "float8", 8, "uint8_t", "f8E4M3FN", "F8_E4M3", "Float8_e4m3fn",
          24, 29, digits=4, largest=448.0, computed_in="float32", in_numpy=False, saturates=True),
    DType("float8_e5m2",   "f8e5m2", "float8", 8, "uint8_t", "f8E5M2",   "F8_E5M2", "Float8_e5m2",
          23, 30, digits=3, largest=57344.0, computed_in="float32", in_numpy=False),
)
# fmt: on


def _of_kind(*kinds: str) -> tuple[str, ...]:
    return tuple(dtype.name for dtype in _TABLE if dtype.kind in kinds)


DTYPES = {dtype.name: dtype for dtype in _TABLE}
NAMES = tuple(DTYPES)  # by `of_dtype`
CODES = {name: code for code, name in enumerate(NAMES)}
ITEM_SIZE = {dtype.name: dtype.bits // 8 for dtype in _TABLE}

ALL = _of_kind("bool", "unsigned", "signed", "float")  # what any tensor argument may be
UNSIGNED = _of_kind("unsigned")
SIGNED = _of_kind("signed")
INTEGERS = _of_kind("unsigned", "signed")
FLOATS = _of_kind("float")
NARROW_FLOATS = tuple(name for name in FLOATS if DTYPES[name].computed_in)
# Only parameters whose types name these take them, so they are not among the sets above.
COMPLEX = _of_kind("complex")
FLOAT8 = _of_kind("float8")
CONVERTIBLE = ALL + FLOAT8  # each of which can be cast to any other
PART_OF = {dtype.name: dtype.part for dtype in _TABLE if dtype.part}
NOT_IN_NUMPY = tuple(dtype.name for dtype in _TABLE if not dtype.in_numpy)

NAMES_IN_RULES = {dtype.short: dtype.name for dtype in _TABLE}
SHORT_NAMES = {short: name for short, name in NAMES_IN_RULES.items() if name in CONVERTIBLE}
SHORT_NAME_OF = {dtype.name: dtype.short for dtype in _TABLE}


def macro(dtype: str) -> str:
    """Its name in C and GLSL."""
    return f"OF_{dtype.upper()}"


def category(dtype: str) -> int:
    """0 for bool, 1 for integers, 2 for floats."""
    return 2 if is_float(dtype) else int(dtype != "bool")


def is_float(dtype: str) -> bool:
    return dtype in FLOATS or dtype in FLOAT8


def is_float8(dtype: str) -> bool:
    return dtype in FLOAT8


def compute_dtype(dtype: str) -> str:
    """The dtype in which a kernel does arithmetic on this one."""
    return DTYPES[dtype].computed_in or dtype


def integer_range(dtype: str) -> tuple[int, int]:
    """The lowest and the highest value, of bool too."""
    count = 2 if dtype == "bool" else 1 << DTYPES[dtype].bits
    return (-count // 2, count // 2 - 1) if dtype in SIGNED else (0, count - 1)


@cache
def promote_pair(a: str, b: str) -> str:
    """The one of the higher category, or within a category the narrowest dtype that holds both."""
    if category(a) != category(b):
        return max(a, b, key=category)
    peers = (DTYPES[name] for name in ALL if category(name) == category(a))
    holders = (each for each in peers if each.holds(DTYPES[a]) and each.holds(DTYPES[b]))
    return min(holders, key=lambda dtype: dtype.bits).name


def can_cast(source: str, target: str) -> bool:
    return category(source) <= category(target)
