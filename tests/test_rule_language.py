"""Rules mean the same, and refuse in the same words, in Python and in C."""

import numpy as np
import pytest
from registries import load

import opforge

BIG = 2**63 - 1
# An expression over a, b, the list xs, the Scalar s and the tensor t; then what it shows as.
SHOWN = [
    ("a // b", {"a": -7, "b": 2}, "-4"),
    ("a % b", {"a": -7, "b": 2}, "1"),
    ("a % b", {"a": 7, "b": -2}, "-1"),
    ("a % b", {"a": -BIG - 1, "b": -1}, "0"),
    ("a * b", {"a": -(2**62), "b": 2}, str(-BIG - 1)),
    ("a / b", {"a": 1, "b": 8}, "0.125"),
    ("a / b", {"a": -1, "b": 0}, "-inf"),
    ("a / b", {"a": 0, "b": 0}, "nan"),
    ("ceil(s)", {"s": -2.5}, "-2"),
    ("floor(s)", {"s": -2.5}, "-3"),
    ("-s", {"s": 2.0}, "-2.0"),
    ("-s", {"s": True}, "-1"),
    ("abs(a)", {"a": -3}, "3"),
    ("xs[a:b]", {"a": -2, "b": 9}, "[2, 5]"),
    ("xs[a:b]", {"a": 2, "b": 1}, "[]"),
    ("xs", {"xs": list(range(17))}, "[" + ", ".join(map(str, range(16))) + ", ...]"),
    ("xs[a]", {"a": -1}, "5"),
    ("[x * y for x in xs for y in range(a) if x != 2]", {"a": 2}, "[0, 3, 0, 5]"),
    ("[i + x for i, x in enumerate(x for x in xs if x > 2)]", {}, "[3, 6]"),
    ("[x - y for x, y in zip(xs, range(a, b))]", {"a": 1, "b": 3}, "[2, 0]"),
    ("[0] * a + xs[:1]", {"a": -1}, "[3]"),
    ("first([x for x in xs if x > a], -1)", {"a": 2}, "3"),
    ("first([x for x in xs if x > a], -1)", {"a": 9}, "-1"),
    ("[sum(xs), prod(xs), min(xs), max(xs), len(xs)]", {}, "[10, 30, 2, 5, 3]"),
    ("any(x == a for x in xs) and not all(x == a for x in xs)", {"a": 2}, "True"),
    ("ascending(xs)", {}, "False"),
    ("b != 0 and a // b > 0", {"a": 1, "b": 0}, "False"),
    ("xs[a] if a < len(xs) else sum(xs)", {"a": 7}, "10"),
    ("promote(t, s)", {"s": 1.5}, "float32"),
    ("promote(t, u8)", {}, "int16"),
    ("fits(s, i64)", {"s": 2.0**63}, "False"),
    ("[fits(s, u8) + 0, fits(s, i8) + 0]", {"s": -200}, "[1, 0]"),
    ("permute(t, [1, 0])", {}, "int8[3,2]"),
    ("[v for v in permute(t, [1, 0]).data[1:4]]", {}, "[3, 1, 4]"),
    ("slice(t, 1, 0, 2, 2).data[-1]", {}, "5"),
    ("[v for v in flip(box(t, [0, a], [2, 2]), [0, -1]).data]", {"a": 1}, "[5, 4, 2, 1]"),
    ("[v for v in expand(box(t, [0, 1], [2, 1]), [2, 2]).data]", {}, "[1, 1, 4, 4]"),
    (
        "[v for v in strided(backwards, [2, 2], [1, a], b).data]",
        {"a": 2, "b": 1},
        "[1, 5, 0, 4]",
    ),
    ("[v for v in reshape(flip(t, [0, 1]), [3, 2]).data]", {}, "[5, 4, 3, 2, 1, 0]"),
    ("count_nonzero(expand(t, [a, 2, 3]))", {"a": 7}, "35"),
    ("sum(t.data)", {}, "15"),
    ("parts(t)", {}, "int8[2,3,1]"),
    ("sum(min(abs(x - 3.5), 1) for x in xs)", {}, "2.5"),
    ("single(s) == s", {"s": 0.1}, "False"),
    ("single(s)", {"s": -1e39}, "-inf"),
]
REFUSED = [
    ("a * b", {"a": 2**62, "b": 2}, "overflows 64 bits"),
    ("a // b", {"a": -BIG - 1, "b": -1}, "overflows 64 bits"),
    ("a // b", {"a": 1, "b": 0}, "divides by zero"),
    ("abs(a)", {"a": -BIG - 1}, "overflows 64 bits"),
    ("ceil(s)", {"s": float("nan")}, "overflows 64 bits"),
    ("xs[a]", {"a": 3}, "entry 3 of a list of 3"),
    ("[0] * a + xs[:1]", {"a": BIG}, "more than 16 dims"),
    ("[sum(xs), prod(xs), min(xs), max(xs), len(xs)]", {"xs": [BIG, 1]}, "overflows 64 bits"),
    ("reshape(permute(t, [1, 0]), [6])", {}, "is not row-major"),
    ("[v for v in flip(box(t, [0, a], [2, 2]), [0, -1]).data]", {"a": 2}, "has no 2 elements"),
    ("count_nonzero(expand(t, [a, 2, 3]))", {"a": -1}, "negative size"),
    ("expand(t, [3, 3])", {}, "does not broadcast"),
    ("strided(backwards, [3], [a], b)", {"a": 2, "b": 2}, "has no [3] with strides [2] from 2 on"),
    ("strided(backwards, [3], [a], b)", {"a": BIG, "b": 0}, "has no [3]"),
    ("at_most([3], [a], b)", {"a": BIG}, "overflows 64 bits"),
    ("flip(noise([2], a, b), [0])", {}, "a tensor with no data"),
    ("flip(noise([2], a, b), [0])", {"b": 2}, "words 0 and 1"),
    ("slice(t, 1, a, 2, 1)", {"a": 2}, "has no 2 elements from 2 on"),
]
EXPRESSIONS = list(dict.fromkeys(case[0] for case in SHOWN + REFUSED))
TEXT = 'a "quote", a \\ and %s */ {braces} café ??/'


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    escaped = repr(TEXT.replace("{", "{{").replace("}", "}}"))
    asserts = "".join(
        f'      assert which != {i}, "<{{{text}}}>"\n' for i, text in enumerate(EXPRESSIONS)
    )
    catalog = load(
        tmp_path_factory.mktemp("rules"),
        f"""
ops:
  test::show:
    doc: "ends a comment */ and a line \\\\"
    args: "which: int, t: Any, a: int = 0, b: int = 0, xs: list[int] = [3, 2, 5], s: Scalar = 0"
    rules: |
      out = new([], f32)
      backwards = flat(flip(t, [1]))
      assert which != -2, {escaped}
{asserts}
    copy: []
""",
    )

    def call(which, backend, **kwargs):
        t = np.arange(6, dtype=np.int8).reshape(2, 3)
        catalog.call("show", -1, t, backend="cpu")  # builds it, so that the C checks are in use
        with pytest.raises(opforge.OpError) as caught:
            catalog.call("show", which, t, backend=backend, **kwargs)
        return str(caught.value)

    return call


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("expression", "values", "shown"), SHOWN)
def test_value(call, backend, expression, values, shown):
    assert call(EXPRESSIONS.index(expression), backend, **values) == f"show: <{shown}>"


@pytest.mark.parametrize(("expression", "values", "cause"), REFUSED)
def test_refusal(call, expression, values, cause):
    in_c, in_python = (
        call(EXPRESSIONS.index(expression), b, **values) for b in ("cpu", "reference")
    )
    assert cause in in_c
    assert in_c == in_python


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_message_stays_text(call, backend):
    assert call(-2, backend) == f"show: {TEXT}"


@pytest.mark.parametrize(
    ("size", "family", "expected"),
    [
        (3, "map: out = x * sum(n.data)", [2, 4, 8]),
        (1, "window: {axes: 1, start: count_nonzero(n), do: out = x}", [4]),
    ],
    ids=["formula", "window"],
)
def test_a_family_may_be_the_only_reader_of_data(tmp_path, size, family, expected):
    entry = f"args: 'x: Float, n: i64'\n    rules: out = new([{size}], x.dtype)\n    {family}"
    mine = load(tmp_path, f"ops:\n  test::reads:\n    {entry}\n")
    result = mine.call("reads", np.float32([1, 2, 4]), np.int64([1, 0, 1]), backend="portable")
    assert result.tolist() == expected
