"""What to write instead, for those who come with the habits of NumPy, PyTorch, C or YAML.

Each function gives a clause to append to a message, or nothing."""

from __future__ import annotations

import ast
import keyword
import re
from collections.abc import Collection, Iterable

from opforge.core import dtypes
from opforge.core.errors import did_you_mean


def _table(**spellings: str) -> dict[str, str]:
    """From each right word, with the wrong ones for it."""
    return {wrong: right for right, wrongs in spellings.items() for wrong in wrongs.split()}


_KEYS = {
    "args": "arguments inputs params parameters signature schema",
    "rules": "checks shape shapes output outputs returns",
    "map": "formula elementwise kernel expr do",
    "do": "formula expr",
    "doc": "description docs help",
    "reference": "ref test",
    "over": "dim dims axis axes",
    "dim": "axis",
}
_DTYPES = dtypes.SHORT_NAME_OF | _table(
    f16="half fp16", f32="float fp32", f64="double fp64", i64="long"
)
_NAMES = _DTYPES | {
    **dict.fromkeys(("true", "yes", "on"), "True"),
    **dict.fromkeys(("false", "no", "off"), "False"),
    **dict.fromkeys(("null", "none", "nil"), "None"),
    "PI": "pi",
    "M_PI": "pi",
    "INFINITY": "inf",
    "e": "exp(1)",
}
_ATTRIBUTES = _table(rank="ndim dim ndimension", shape="size sizes", numel="nelement")
_ATTRIBUTES |= {"T": "permute(t, [1, 0])"}
_TYPES = {name: short for name, short in _DTYPES.items() if name != "float"} | {
    **_table(Any="Tensor ndarray Array", Float="FloatTensor", Integer="Int IntTensor"),
    **_table(int="SymInt integer", DType="dtype ScalarType", Scalar="Number number"),
    **dict.fromkeys(("str", "string"), "Literal['a', 'b']"),
    **dict.fromkeys(("List", "tuple", "Tuple", "Sequence"), "list[int]"),
    "Optional": "Float | None",
}
_FORMULA_FUNCTIONS = {
    **_table(max="maximum fmax fmaxf", min="minimum fmin fminf", clamp="clip", abs="fabs fabsf"),
    **_table(log="ln", pow="power", round="rint", sigmoid="expit logistic", silu="swish"),
    **_table(SUM="sum", MEAN="mean", PROD="prod", MAX="amax", MIN="amin", ANY="any", ALL="all"),
    **_table(ARGMAX="argmax", ARGMIN="argmin", DOT="dot matmul mm", COUNT="len"),
    "square": "x * x",
    "reciprocal": "1 / x",
    "exp2": "2 ** x",
    "erfc": "1 - erf(x)",
}
_RULE_FUNCTIONS = _table(
    new="empty zeros ones empty_like zeros_like new_empty tensor Tensor",
    broadcast="broadcast_shapes",
    promote="result_type promote_types",
    permute="transpose",
    reshape="view unsqueeze squeeze",
    slice="narrow",
    chunks="split chunk",
)
MODULES = ("np", "numpy", "torch", "math", "F", "jnp")

_KEYWORD_AS_NAME = re.compile(rf"(?:^|,)\s*({'|'.join(keyword.kwlist)})\s*(?::\s*\w|=[^=])")
_SYNTAX = {
    r"&&": "write 'and'",
    r"\|\|": "write 'or'",
    r"!(?!=)": "write 'not'",
    r"\?.*:": "write 'a if condition else b'",
    r"\w\?": "an optional type is written 'Float | None'",
    r"^\s*(Tensor|Scalar|[Ff]loat|int|bool)(\[\d*\])? \w": "write 'name: Type', as in 'x: Float'",
    r"->": "there is no ->; results are made by new() in the rules",
    r"\b\d[\d.]*f\b": "write the number with no f",
    r"\b\d[\d.]* ?[A-DF-Za-df-z(]": "write * between a number and what it multiplies",
    r"^\s*assert [^=!<>]*=[^=]": "write == to compare",
    r"^\s*//": "a comment starts with #",
}


def _instead(word: str, habits: dict[str, str], known: Iterable[str]) -> str:
    return f"; did you mean '{habits[word]}'?" if word in habits else did_you_mean(word, known)


def for_key(word: str, known: Collection[str]) -> str:
    habits = _table(**{right: wrongs for right, wrongs in _KEYS.items() if right in known})
    return _instead(word, habits, known) or f"; the keys are {', '.join(known)}"


def for_type(word: str, known: Collection[str]) -> str:
    return _instead(word, _TYPES, known) or "; the usual ones are Float, Any, int, float and bool"


def for_name(word: str, own: Collection[str], constants: Iterable[str]) -> str:
    if word in MODULES:
        return f"; functions and constants need no '{word}.' before them"
    known = [name for name in own if not name.startswith("_")]
    listed = f"; the names here are {', '.join(known[:12])}" if known else ""
    return _instead(word, _NAMES, [*known, *constants]) or listed


def for_attribute(word: str, known: Collection[str]) -> str:
    return _instead(word, _ATTRIBUTES, known) or f"; it has {', '.join(known)}"


def for_formula_function(word: str, known: Collection[str]) -> str:
    return _instead(word, _FORMULA_FUNCTIONS, known) or "; write it out, or define it under 'defs'"


def for_rule_function(word: str, known: Collection[str]) -> str:
    return _instead(word, _RULE_FUNCTIONS, known) or "; define it under 'defs'"


def for_formula(node: ast.expr) -> str:
    match node:
        case ast.Call(ast.Attribute(owner, name)):
            called = _FORMULA_FUNCTIONS.get(name, name)
            called = called if called.isidentifier() else name
            if name in ("to", "astype", "float", "half", "double", "type_as"):
                return "; dtypes are chosen by new() in the rules, and by 'compute'"
            is_module = ast.unparse(owner).partition(".")[0] in MODULES
            return f"; write {called}({'...' if is_module else ast.unparse(owner)})"
        case ast.Call(keywords=[_, *_]):
            return "; arguments are given by position, and a reduction's dims by 'over'"
        case ast.BinOp(op=ast.MatMult()):
            return "; write DOT(a, b), under 'matmul'"
        case ast.Subscript():
            return (
                "; subscripts belong in an 'indexed' body, as in 'indexed: out[i] = x[i + 1]', or "
                "name a view in the rules, such as slice(t, dim, start, count, step)"
            )
    return ""


def for_syntax(line: str) -> str:
    code = re.sub(r"""#.*|"[^"]*"|'[^']*'""", "''", line[:1000])
    if found := _KEYWORD_AS_NAME.search(code):
        return f"; '{found[1]}' is a Python keyword, so choose another name, such as '{found[1]}_'"
    return next((f"; {text}" for sign, text in _SYNTAX.items() if re.search(sign, code)), "")
