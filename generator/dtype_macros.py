"""Prints the table of dtypes as C and GLSL macros. `make generate` runs this module.

The macros go between two marks in hand-written headers, not into generated/, because users and
exports take opforge.h as one file that includes no other.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from itertools import combinations
from pathlib import Path

from opforge.core import dtypes
from opforge.core.dtypes import CODES, DTYPES, ITEM_SIZE, macro
from opforge.core.paths import TEMPLATES

_BETWEEN_MARKS = re.compile(r"(?<=Do not edit\. \*/\n).*?(?=/\* End of the generated)", re.DOTALL)
_SETS = ("UNSIGNED", "SIGNED", "FLOATS", "NARROW_FLOATS", "COMPLEX", "FLOAT8", "NOT_IN_NUMPY")


def _set(names: Iterable[str]) -> str:
    return f"{sum(1 << CODES[name] for name in names):#x}"


def _list(name: str, rows: Iterable[Iterable[object]]) -> str:
    """An X-macro."""
    calls = (f"    X({', '.join(map(str, row))})" for row in rows)
    return " \\\n".join([f"#define {name}(X)", *calls])


def _shared() -> Iterator[str]:
    yield from (f"#define {macro(name)} {code}" for name, code in CODES.items())
    yield f"#define OF_DTYPE_COUNT {len(DTYPES)}"
    yield "\n/* Sets of dtypes, a bit each, for OF_IS_IN. */"
    for name in _SETS:
        yield f"#define OF_SET_{name} {_set(getattr(dtypes, name))}"
    yield "\n/* Two bits for each dtype but the complex ones: log2 of its size in bytes. */"
    logs = sum(ITEM_SIZE[name].bit_length() - 1 << 2 * CODES[name] for name in dtypes.CONVERTIBLE)
    yield f"#define OF_LOG_SIZES {logs:#x}u"
    yield "\n/* X(dtype, name, C type of its bits, largest value). Arithmetic is in float32. */"
    for title, names in (("NARROW_FLOAT", dtypes.NARROW_FLOATS), ("FLOAT8", dtypes.FLOAT8)):
        rows = ((macro(name), name, DTYPES[name].c_type, DTYPES[name].largest) for name in names)
        yield _list(f"OF_EACH_{title}", rows)


def _c_only() -> Iterator[str]:
    yield "\n/* X(dtype, C type, unsigned C type) */"
    types = {macro(name): DTYPES[name].c_type for name in dtypes.INTEGERS}
    yield _list("OF_EACH_INTEGER", ((m, c, f"u{c.removeprefix('u')}") for m, c in types.items()))
    yield "\n/* X(a, b, result), where two of one category do not promote to the later one, b. */"
    pairs = (pair for names in (dtypes.INTEGERS, dtypes.FLOATS) for pair in combinations(names, 2))
    promoted = ((a, b, dtypes.promote_pair(a, b)) for a, b in pairs)
    yield _list("OF_EACH_PROMOTION", (map(macro, row) for row in promoted if row[2] != row[1]))
    yield "\n/* X(name, size in bytes, ScalarType of PyTorch and ExecuTorch), by of_dtype. */"
    rows = ((name, ITEM_SIZE[name], each.scalar_type) for name, each in DTYPES.items())
    yield _list("OF_EACH_DTYPE", rows)


def headers() -> dict[Path, str]:
    """What each header should hold."""
    macros = {
        TEMPLATES / "c" / "runtime" / "opforge.h": [*_shared(), *_c_only()],
        TEMPLATES / "glsl" / "dtypes.glsl": [*_shared()],
    }
    texts = {}
    for path, lines in macros.items():
        before, after = _BETWEEN_MARKS.split(path.read_text(encoding="utf-8"))
        texts[path] = before + "\n".join(lines) + "\n" + after
    return texts


if __name__ == "__main__":
    for header, text in headers().items():
        header.write_text(text, encoding="utf-8")
