"""The dtypes by name, and PyTorch's rules for mixing them. `rules.c` is the C twin."""

from __future__ import annotations

# The order is that of `of_dtype` in opforge.h.
ITEM_SIZE = {
    "bool": 1,
    "uint8": 1,
    "int8": 1,
    "int16": 2,
    "int32": 4,
    "int64": 8,
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
    "complex64": 8,
    "complex128": 16,
}
ALL = tuple(ITEM_SIZE)[:10]
# Only stored and viewed, never computed in: each with the dtype of its two parts.
PART_OF = {"complex64": "float32", "complex128": "float64"}
COMPLEX = tuple(PART_OF)
INTEGERS = ALL[1:6]
FLOATS = ALL[6:]
SHORT_NAMES = dict(
    zip(("bool", "u8", "i8", "i16", "i32", "i64", "f16", "bf16", "f32", "f64"), ALL, strict=True)
)
NAMES_IN_RULES = SHORT_NAMES | {"c64": "complex64", "c128": "complex128"}
SHORT_NAME_OF = {name: short for short, name in NAMES_IN_RULES.items()}
LARGEST_FLOAT = {
    "float16": 65504.0,
    "bfloat16": 3.3895313892515355e38,
    "float32": 3.4028234663852886e38,
    "float64": 1.7976931348623157e308,
}


def category(dtype: str) -> int:
    """0 for bool, 1 for integers, 2 for floats."""
    return 2 if dtype in FLOATS else int(dtype != "bool")


def is_float(dtype: str) -> bool:
    return dtype in FLOATS


def integer_range(dtype: str) -> tuple[int, int]:
    """The lowest and the highest value."""
    half = 1 << (8 * ITEM_SIZE[dtype] - 1)
    return (0, 255) if dtype == "uint8" else (-half, half - 1)


def promote_pair(a: str, b: str) -> str:
    if {a, b} == {"uint8", "int8"}:
        return "int16"
    if {a, b} == {"float16", "bfloat16"}:
        return "float32"
    return max(a, b, key=ALL.index)


def can_cast(source: str, target: str) -> bool:
    return category(source) <= category(target)
