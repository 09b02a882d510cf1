"""Random `indexed` and `scan` entries, each with the plain Python loops that say what it means.

    python tests/nest_entries.py BACKEND FIRST_SEED COUNT [COMPILER_FLAG...]

Values are small multiples of a quarter, so no comparison or subscript depends on rounding."""

import itertools
import math
import os
import random
import re
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np

import opforge
from opforge.runner.backends import get_backend
from opforge.runner.backends.cpu.backend import NativeBackend
from opforge.runner.catalog import load_catalog

ARGS = (
    "x: Float[A, B], y: Float[B, C], z: Float[C], pick: Index[A], ends: Index[P], "
    "q: u8[A, B], mask: Bool[B], shift: int, group: Pos, bias: Float[B] | None"
)
SHAPES = {"x": "AB", "y": "BC", "z": "C", "pick": "A", "q": "AB", "mask": "B"}
SIZES = [1, 2, 3, 7, 16, 17, 33, 70, 150]
LARGE = 1201, 37, 21  # many tiles, and too much for plain Python
FLOATS = [np.float32] * 4 + [np.float64, np.float16, ml_dtypes.bfloat16]


class Stray(Exception):
    """A subscript is outside its tensor."""


@dataclass
class Entry:
    yaml: str
    python: str
    shape: str
    is_mutating: bool
    is_integer: bool


class Writer:
    """Writes expressions over the open indices, each of which is known by its size's letter."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.shapes = dict(SHAPES)
        self.serial = itertools.count()
        self.is_careless = self.rng.random() < 0.2

    def one_of(self, *makers):
        return self.rng.choice(makers)()

    def index(self, open_, size=None):
        return self.rng.choice([i for i, s in open_.items() if size in (None, s)] or [None])

    def subscript(self, open_, size, is_safe=False):
        own, any_ = self.index(open_, size), self.index(open_) or "0"
        if own and self.rng.random() < 0.6:
            return own
        choices = [
            f"({any_} + shift) % {size}",
            f"min({any_} // group, {size} - 1)",
            f"min(2 * {any_} + 1, {size} - 1)",
            *([f"{own} // 2", f"{own} // group", f"{size} - 1 - {own}"] * 2 if own else []),
        ]
        if (row := self.index(open_, "A")) and not is_safe:
            choices += [f"pick[{row}]"] * 4 if size == "B" else []
            choices += [f"floor(abs(x[{row}, 0]) * 2) % {size}"]
        if self.is_careless and not is_safe:
            choices += [f"{any_} + shift", any_]
        return self.rng.choice(choices)

    def element(self, name, open_, is_safe=False):
        is_safe |= name not in SHAPES
        places = (self.subscript(open_, size, is_safe) for size in self.shapes[name])
        return f"{name}[{', '.join(places)}]"

    def integer(self, open_, depth, is_safe=False):
        def sub():
            return self.integer(open_, depth - 1, is_safe)

        leaves = [
            lambda: self.index(open_) or "shift",
            lambda: self.element("q", open_, is_safe),
            lambda: self.element("pick", open_, is_safe),
            lambda: self.rng.choice(["shift", "group", "3", "B"]),
        ]
        if depth <= 0:
            return self.one_of(*leaves)
        nibble = f"4 * ({self.index(open_) or 1} % 2)"
        return self.one_of(
            *leaves[:2],
            lambda: f"({sub()} {self.rng.choice('+-&|^')} {sub()})",
            lambda: (
                f"({sub()} {self.rng.choice(['//', '%'])} {self.rng.choice(['4', '3', 'group'])})"
            ),
            lambda: f"({sub()} * {self.rng.choice(['-2', 'shift'])})",
            lambda: f"(({self.element('q', open_, is_safe)} >> {nibble}) & 15)",
            lambda: f"{self.rng.choice(['min', 'max'])}({sub()}, {sub()})",
            lambda: f"({sub()} if {self.test(open_, depth - 1, is_safe)} else {sub()})",
            lambda: f"int({self.element('x', open_, is_safe)} * 3)",
            lambda: self.reduction(open_, depth, is_safe, is_integer=True),
        )

    def test(self, open_, depth, is_safe=False):
        def sub():
            return self.test(open_, depth - 1, is_safe)

        sign = self.rng.choice(["<", "<=", ">", ">=", "==", "!="])
        makers = [
            lambda: f"{self.index(open_) or 0} {sign} {self.integer(open_, 0, is_safe)}",
            lambda: (
                f"{self.integer(open_, min(depth, 1), is_safe)} {sign} {self.index(open_) or 2}"
            ),
            lambda: f"{self.element('x', open_, is_safe)} {sign} 0.5",
            lambda: self.element("mask", open_, is_safe),
            lambda: "shift > 0",
        ]
        if depth > 0:
            makers += [lambda: f"({sub()} {self.rng.choice(['and', 'or'])} {sub()})"] * 2
            makers += [lambda: f"(not {sub()})"]
        return self.one_of(*makers)

    def real(self, open_, depth, is_safe=False):
        def sub():
            return self.real(open_, depth - 1, is_safe)

        floats = [name for name in self.shapes if name not in ("pick", "q", "mask")]
        if depth <= 0:
            return self.element(self.rng.choice(floats), open_, is_safe)
        moved = f"{self.index(open_) or 0} + shift"
        return self.one_of(
            lambda: f"({sub()} {self.rng.choice('+-*')} {sub()})",
            lambda: f"({sub()} + {self.integer(open_, depth - 1, is_safe)} % 8)",
            lambda: f"{self.rng.choice(['min', 'max'])}({sub()}, {sub()})",
            lambda: f"{self.rng.choice(['abs', 'tanh'])}({sub()})",
            lambda: f"({sub()} if {self.test(open_, depth - 1, is_safe)} else {sub()})",
            lambda: f"(z[{moved}] if 0 <= {moved} < C else {sub()})",
            lambda: f"({sub()} + default(«lambda: »bias[{self.subscript(open_, 'B', True)}], 1))",
            *[lambda: self.reduction(open_, depth, is_safe)] * 3,
        )

    def loop(self, open_, is_safe=False):
        """A new index, its size's letter, and its range."""
        index, size = f"k{next(self.serial)}", self.rng.choice("BBC")
        ranges = [f"range({size})"] * 4 + [f"range(1, {size}, 2)", f"range({size} - 1, -1, -1)"]
        if own := self.index(open_, size):
            ranges.append(f"range({own} + 1)")
        if (row := self.index(open_, "A")) and size == "B" and not is_safe:
            ranges += [f"range(ends[{row}], ends[{row} + 1])"] * 3
        return index, size, self.rng.choice(ranges)

    def reduction(self, open_, depth, is_safe, is_integer=False):
        if len(open_) > 2:
            return (self.integer if is_integer else self.real)(open_, 0, is_safe)
        index, size, values = self.loop(open_, is_safe)
        inner = {**open_, index: size}
        clause = f"for {index} in {values}"
        if self.rng.random() < 0.25:
            clause += f" if {self.test(inner, 0, is_safe)}"
        if not is_integer:
            term, reducer = (
                self.real(inner, depth - 1, is_safe),
                self.rng.choice(["SUM", "SUM", "MAX", "MIN"]),
            )
            return f"min(max({reducer}({term} {clause}), -500.0), 500.0)"
        if values.count(",") < 2 and self.rng.random() < 0.4:
            term = self.one_of(
                lambda: self.element("x", inner, is_safe), lambda: self.integer(inner, 0, is_safe)
            )
            start = values.removeprefix("range(").partition(",")[0] if "," in values else "0"
            reducer = self.rng.choice(["ARGMAX", "ARGMIN"])
            return f"{reducer}(«{start}, (»«(»{term}«, {index})» {clause}«)»)"
        if self.rng.random() < 0.5:
            return f"SUM({self.integer(inner, depth - 1, is_safe)} {clause})"
        reducer = self.rng.choice(["ANY", "ALL"])
        return f"(1 if {reducer}({self.test(inner, 0, is_safe)} {clause}) else 0)"


def _nested(open_, line):
    loops = [f"for {index} in range({size}):" for index, size in open_.items()]
    return "\n".join(textwrap.indent(text, " " * k) for k, text in enumerate([*loops, line]))


def _indexed(w, out, shape, is_integer):
    """The entry's lines, and the same as loops."""
    lines, loops = [], []
    for name in ["t", "s"][: w.rng.choice([0, 0, 1, 2])]:
        open_ = dict(w.rng.choice([("aA",), ("aA", "bB"), ("cC", "aA")]))
        anchor = " + ".join(
            f"0.0 * { {'A': 'x[{}, 0]', 'B': 'y[{}, 0]', 'C': 'z[{}]'}[s].format(i) }"
            for i, s in open_.items()
        )
        lines.append(f"{name}[{', '.join(open_)}] = {anchor} + {w.real(open_, 2, is_safe=True)}")
        w.shapes[name] = "".join(open_.values())
        loops += [f"{name} = new({', '.join(w.shapes[name])})", _nested(open_, lines[-1])]
    value = w.integer if is_integer else w.real
    open_ = {size.lower(): size for size in shape}
    if shape == "AC" and not is_integer and w.rng.random() < 0.5:
        left, right = w.real({"a": "A", "k": "B"}, 1), w.real({"c": "C", "k": "B"}, 1)
        term = f"SUM({left} * x[a, k] * y[k, c] * {right} for k in range(B))"
        text = w.rng.choice([term, f"{term} + z[c]", f"{term} if c <= a else 0"])
        return [*lines, f"{out}[a, c] = {text}"], [*loops, _nested(open_, f"{out}[a, c] = {text}")]
    if shape[0] != "B" or w.rng.random() < 0.2:
        line = f"{out}[{', '.join(open_)}] = {value(open_, 3)}"
        return [*lines, line], [*loops, _nested(open_, line)]
    # A scatter.
    rest = {index: size for index, size in open_.items() if size != "B"}
    heading, inner = ["for a in range(A):"], {"a": "A", **rest}
    row = w.rng.choice(["pick[a]", "(a + shift) % B", "j"])
    if row == "j":
        heading.append("for j in range(ends[a], ends[a + 1]):")
        inner["j"] = "B"
    if w.rng.random() < 0.3:
        heading.append(f"if {w.test(inner, 1)}:")
    target, term = f"{out}[{', '.join([row, *rest])}]", value(inner, 2)
    line = w.rng.choice(
        [f"{target} = {term}", f"{target} += {term}", f"{target} = max({target}, {term})"]
    )
    block = "\n".join(" " * k + text for k, text in enumerate([*heading, line]))
    return [*lines, block], [*loops, _nested(rest, block)]


def _scan(w, is_integer):
    """The keys of a scan into out[A, B], and the same as loops."""
    is_reversed, step = w.rng.random() < 0.4, w.rng.choice("ab")
    other = {"a": "A", "b": "B"}
    size = other.pop(step)
    (kept,) = other
    if w.rng.random() < 0.4 and not is_integer:
        lines = w.rng.choice(
            [
                ["h = 0.5 * h + x", "out = h"],
                ["g, h = max(h, x), g - q", "out = g + h"],
                ["out = h", "h = x if mask else h - 1"],
            ]
        )
        keys = [f"over: {'ab'.index(step) - w.rng.choice([0, 2])}", "start: g = 1; h = 0"]
        start, places = (
            ["g[o] = 1", "h[o] = 0"],
            {"x": "a, b", "q": "a, b", "out": "a, b", "mask": "b", "g": "o", "h": "o"},
        )
        start = [line.replace("[o]", f"[{kept}]") for line in start]
        places |= {"g": kept, "h": kept}
        steps = [
            re.sub(r"\b(x|q|out|mask|g|h)\b", lambda m: f"{m[0]}[{places[m[0]]}]", line)
            for line in lines
        ]
    else:
        both, value = {step: size, **other}, w.integer if is_integer else w.real
        start = [f"h[{kept}] = {value(other, 0)}"]
        old = w.rng.choice([f"h[{kept}]", f"h[({kept} + 1) % {other[kept]}]"])
        change = (
            f"({old} * 3 + {value(both, 1)}) % 11"
            if is_integer
            else f"0.5 * {old} + {value(both, 2)}"
        )
        shown = f"q[a, h[{kept}] % B]" if is_integer else f"h[{kept}] * {value(both, 1)}"
        lines = steps = [f"h[{kept}] = {change}", f"out[a, b] = {shown}"]
        first = f"for {kept} in range({other[kept]}): {start[0]}"
        keys = [f"over: {step}", f"start: |\n  {first}"]
    keys += [
        f"reverse: {str(is_reversed).lower()}",
        "do: |\n" + textwrap.indent("\n".join(lines), "  "),
    ]
    each = [_nested(other, line.replace("h[(", "before[(")) for line in steps]
    order = f"range({size})[::{-1 if is_reversed else 1}]"
    loops = [
        f"g, h = new({other[kept]}), new({other[kept]})",
        *(_nested(other, line) for line in start),
    ]
    loops += [
        f"for {step} in {order}:",
        textwrap.indent("\n".join(["before = h.copy()", *each]), " "),
    ]
    return keys, loops


def entry(seed):
    w = Writer(seed)
    is_integer, is_mutating = w.rng.random() < 0.25, False
    if w.rng.random() < 0.25:
        shape = "AB"
        keys, loops = _scan(w, is_integer)
        body = "scan:\n" + textwrap.indent("\n".join(keys), "  ")
    else:
        shape = w.rng.choice(["A", "AB", "AC", "AC", "B", "BC", "BC"])
        is_mutating = shape == "BC" and not is_integer and w.rng.random() < 0.5
        lines, loops = _indexed(w, "out", shape, is_integer)
        body = "indexed: |\n" + textwrap.indent("\n".join(lines), "  ")
    args = ARGS + ", out: Mut[Float[B, C]]" * is_mutating
    dtype = w.rng.choice(["i64", "i32", "u8"]) if is_integer else "x.dtype"
    rules = "return out" if is_mutating else f"out = new([{', '.join(shape)}], {dtype})"
    # What stands between guillemets is for Python alone.
    body, python = re.sub("«.*?»", "", body), re.sub("[«»]", "", "\n".join(loops))
    text = f'args: "{args}"\nrules: {rules}\n{body}'
    yaml = f"  test::entry_{seed}:\n{textwrap.indent(text, '    ')}\n"
    return Entry(yaml, python, shape, is_mutating, is_integer)


class Checked:
    """An array of Python numbers that no subscript wraps round."""

    def __init__(self, array):
        self.shape, self.values = array.shape, array.astype(object)

    def _place(self, place):
        place = place if isinstance(place, tuple) else (place,)
        if not all(0 <= i < size for i, size in zip(place, self.shape, strict=True)):
            raise Stray
        return place

    def __getitem__(self, place):
        return self.values[self._place(place)]

    def __setitem__(self, place, value):
        self.values[self._place(place)] = value

    def copy(self):
        return Checked(self.values)


def _position(pick):
    def reducer(start, terms):
        return pick(terms, key=lambda term: term[0], default=(0, start))[1]

    return reducer


_FUNCTIONS = {
    "SUM": sum,
    "MAX": lambda terms: max(terms, default=-math.inf),
    "MIN": lambda terms: min(terms, default=math.inf),
    "ANY": lambda terms: any([*terms]),
    "ALL": lambda terms: all([*terms]),
    "ARGMAX": _position(max),
    "ARGMIN": _position(min),
    "floor": math.floor,
    "tanh": math.tanh,
    "new": lambda *shape: Checked(np.zeros(shape, int)),
}


def small_sizes(rng):
    while (
        math.prod(sizes := [int(n) for n in rng.choice(SIZES, 3)]) > 6000
        or sizes[1] ** 2 * max(sizes[0], sizes[2]) > 40000
    ):
        pass
    return sizes


def arguments(each, rng, sizes=None):
    a, b, c = sizes or small_sizes(rng)
    real, index = FLOATS[rng.integers(len(FLOATS))], rng.choice([np.int32, np.int64])

    def floats(*shape):
        return (rng.integers(-8, 9, shape) / 4).astype(real)

    given = {
        "x": floats(a, b),
        "y": floats(b, c),
        "z": floats(c),
        "pick": rng.integers(0, b, a).astype(index),
        "ends": np.sort(rng.integers(0, b + 1, a + 1)).astype(index),
        "q": rng.integers(0, 256, (a, b)).astype(np.uint8),
        "mask": rng.random(b) < 0.5,
        "shift": int(rng.integers(-3, 4)),
        "group": int(rng.choice([1, 2, 3, 16, 32])),
        "bias": floats(b) if rng.random() < 0.5 else None,
    }
    if rng.random() < 0.15:
        given[rng.choice(["pick", "ends"])][-1] = rng.choice(
            [-1, b + 1, 2**31 - 1][: 2 + ("range(ends" not in each.python)]
        )
    if each.is_mutating:
        given["out"] = floats(b, c)
    for name, value in given.items():
        if isinstance(value, np.ndarray) and rng.random() < 0.15:
            given[name] = np.asfortranarray(value[::-1])[::-1]
    return given, {"A": a, "B": b, "C": c}


def expected(each, given, sizes):
    """None if the call must be refused."""
    names = {
        name: Checked(value.astype(float) if value.dtype.kind in "fV" else value)
        if isinstance(value, np.ndarray)
        else value
        for name, value in given.items()
    }
    names["default"] = lambda read, otherwise: otherwise if given["bias"] is None else read()
    names.setdefault("out", _FUNCTIONS["new"](*(sizes[size] for size in each.shape)))
    try:
        exec(each.python, {**_FUNCTIONS, **sizes, **names})
    except Stray:
        return None
    return names["out"].values


def compare(ops, seed, backend, calls=6):
    """Gives how many calls had results to compare, and how many were rightly refused."""
    each, rng, compared, refused = entry(seed), np.random.default_rng(seed), 0, 0
    for _ in range(calls):
        given, sizes = arguments(each, rng)
        want, before = expected(each, given, sizes), given.get("out", np.zeros(0)).copy()
        about = f"{each.yaml}{sizes}, {given['x'].dtype}, {given['shift']=}, {given['group']=}"
        try:
            got = ops.call(f"test::entry_{seed}", **given, backend=backend)
        except opforge.Unsupported:
            continue
        except opforge.OpError as error:
            assert want is None and " has size " in str(error), f"{error}\n{about}"
            assert np.array_equal(before, given.get("out", before)), about
            refused += 1
            continue
        assert want is not None, f"a stray subscript was let through\n{about}"
        if each.is_integer:
            np.testing.assert_array_equal(got, want.astype(np.int64).astype(got.dtype), about)
        else:
            want, digits = want.astype(float), ml_dtypes.finfo(got.dtype)
            is_held = np.abs(want) < digits.max
            floor = 3e-6 * max(np.abs(want).max(), 100) * (1e-8 if got.itemsize == 8 else 1)
            np.testing.assert_allclose(
                got.astype(float)[is_held], want[is_held], float(digits.eps), floor, err_msg=about
            )
        compared += 1
    return compared, refused


def compare_threads(folder, seed):
    """A large call must give the same bits, or the same refusal, on one thread and on three."""
    each, catalog, outcomes = entry(seed), load_catalog(Path(folder, "entries.yaml")), []
    for threads in (1, 3):
        backend = NativeBackend("cpu")
        backend.flags, backend.threads = get_backend("cpu").flags, threads
        given, _ = arguments(each, np.random.default_rng(seed), LARGE)
        try:
            outcomes.append(
                backend.run(*catalog.resolve(f"test::entry_{seed}", (), given)).tobytes()
            )
        except opforge.OpError as error:
            outcomes.append(str(error))
    assert outcomes[0] == outcomes[1], f"the thread count changes the result\n{each.yaml}"


def load(folder, seeds):
    path = Path(folder, "entries.yaml")
    path.write_text("ops:\n" + "".join(entry(seed).yaml for seed in seeds))
    return opforge.load(path)


def main(backend, first, count, *flags):
    if flags:
        get_backend(backend).flags += flags
    threads = len(os.listdir("/proc/self/task"))
    seeds, totals, failed = range(int(first), int(first) + int(count)), np.zeros(2, int), 0
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            try:
                totals += compare(load(folder, [seed]), seed, backend)
                if backend == "cpu":
                    compare_threads(folder, seed)
            except (AssertionError, opforge.BadInput) as error:
                print(f"seed {seed}: {error}")
                failed += 1
    print(f"{totals[0]} calls compared, {totals[1]} refused, {failed} entries failed")
    print(f"{len(os.listdir('/proc/self/task')) - threads} threads started")
    return bool(failed) or not totals[0]


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
