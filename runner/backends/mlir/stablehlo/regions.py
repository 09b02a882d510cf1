"""The bodies of reductions and scatters. Their names end in a dot, as no other value's does."""

from __future__ import annotations

REDUCERS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
_BOOL_REDUCERS = {"sum": "or", "max": "or", "min": "and"}
_TRUTH = "tensor<i1>"


def combiner(reducer: str, dtype: str) -> str:
    return (_BOOL_REDUCERS if dtype == "bool" else REDUCERS)[reducer]


def combining(reducer: str, dtype: str, kind: str) -> str:
    """Makes one element of two. "set" keeps the second."""
    lines = [f"stablehlo.return %b. : {kind}"]
    if reducer != "set":
        both = f"%both. = stablehlo.{combiner(reducer, dtype)} %a., %b. : {kind}"
        lines = [both, f"stablehlo.return %both. : {kind}"]
    return _region(f"%a.: {kind}, %b.: {kind}", lines)


def choosing(reducer: str, kind: str, key: str) -> str:
    """Keeps the better of two elements, with its key. NaN is the best, and the lower key wins a
    tie, so the order of the choices does not matter."""

    def compare(direction: str, left: str, right: str, of: str = kind) -> str:
        return f"stablehlo.compare {direction}, %{left}., %{right}. : ({of}, {of}) -> {_TRUTH}"

    lines = []
    for one, other in ("ab", "ba"):
        lines += [
            f"%{one}_reaches. = {compare('GE' if reducer == 'max' else 'LE', one, other)}",
            f"%{one}_is_nan. = {compare('NE', one, one)}",
            f"%{one}_is_best. = stablehlo.or %{one}_reaches., %{one}_is_nan. : {_TRUTH}",
        ]
    lines += [
        f"%lower. = {compare('LT', 'i', 'j', key)}",
        f"%wins_tie. = stablehlo.and %a_is_best., %lower. : {_TRUTH}",
        f"%wins. = stablehlo.select %b_is_best., %wins_tie., %a_is_best. : {_TRUTH}, {_TRUTH}",
        f"%best. = stablehlo.select %wins., %a., %b. : {_TRUTH}, {kind}",
        f"%key. = stablehlo.select %wins., %i., %j. : {_TRUTH}, {key}",
        f"stablehlo.return %best., %key. : {kind}, {key}",
    ]
    return _region(f"%a.: {kind}, %i.: {key}, %b.: {kind}, %j.: {key}", lines)


def _region(arguments: str, lines: list[str]) -> str:
    """As part of an op's text, in which a lone % stands for an operand."""
    body = "".join(f"\n      {line}" for line in lines)
    return f"({{ ^bb0({arguments}):{body}\n    }})".replace("%", "%%")
