"""The entries that are being derived, and their text."""

from __future__ import annotations

import ast
import json
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from opforge.core.schema import GRADIENT_SUFFIX

DEFS = """\
def vjp_wide(T):  # for terms that are yet to be added up
    return T if T == f64 else f32

def vjp_repeated(shape, target):  # the dims along which `target` was broadcast to `shape`
    lead = len(shape) - len(target)
    return [d for d, n in enumerate(shape) if d < lead or n != target[d - lead]]

def vjp_inverse(dims):
    n = len(dims)
    return [first([i for i, e in enumerate(dims) if e % n == d], 0) for d in range(n)]

def vjp_transposed(rank):
    return [*range(rank - 2), rank - 1, rank - 2]

def vjp_margins(shape, starts, counts):  # round a box, in the order of constant_pad_nd
    return [starts[-1 - i // 2] if i % 2 == 0
            else shape[-1 - i // 2] - starts[-1 - i // 2] - counts[-1 - i // 2]
            for i in range(2 * len(shape))]
"""


class NoGradient(Exception):
    """Why an op has none."""


class NoFloats(NoGradient):
    """As a step, it needs none."""


@dataclass(frozen=True)
class Gradient:
    """The op `name` takes a gradient for each of `results`, and then the forward op's arguments.
    It gives a gradient for each of `params`, which is empty for one that is None."""

    name: str
    results: tuple[str, ...]
    params: tuple[str, ...]


@dataclass
class Draft:
    name: str
    doc: str
    args: str
    rules: Sequence[str]
    family: str
    body: Mapping[str, str]  # the family's keys
    compute: str | None = None

    def text(self) -> str:
        """As it stands under `ops:`."""
        keys = {"doc": self.doc, "args": self.args, "rules": "\n".join(self.rules)}
        keys |= {"compute": self.compute} if self.compute else {}
        body = "".join(_key(key, text) for key, text in self.body.items() if text)
        is_plain = self.body.keys() == {"do"}
        body = _key(self.family, self.body["do"]) if is_plain else _block(self.family, body)
        return _block(self.name, "".join(_key(key, text) for key, text in keys.items()) + body)


def registry_text(entries: Iterable[str], extends: str | None = None) -> str:
    head = f"extends: {json.dumps(extends)}\n" if extends else ""
    return head + _key("defs", DEFS) + _block("ops", "\n".join(entries))


def _key(key: str, text: str) -> str:
    if re.fullmatch(r"\w([\w .,=()*+/-]|::\w)*", text):
        return f"{key}: {text}\n"
    return f"{key}: |-\n{textwrap.indent(text.strip(), '  ')}\n"


def _block(key: str, text: str) -> str:
    return f"{key}:\n{textwrap.indent(text, '  ')}"


def derived_name(name: str, part: str = "") -> str:
    """`aten::add_vjp.Tensor` for `aten::add.Tensor`. A `part` names a helper."""
    stem, dot, overload = name.partition(".")
    return f"{stem}{GRADIENT_SUFFIX}{'_' * bool(part)}{part}{dot}{overload}"


class Names:
    """Hands out names that are not in use."""

    def __init__(self, taken: Iterable[str]) -> None:
        self.taken = set(taken)

    def new(self, hint: str) -> str:
        name = hint = re.sub(r"\W", "_", hint).strip("_") or "value"
        count = 1
        while name in self.taken:
            count += 1
            name = f"{hint}_{count}"
        self.taken.add(name)
        return name


def parsed(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def words_in(*texts: str) -> set[str]:
    return {word for text in texts for word in re.findall(r"\w+", text)}


def needed_lines(lines: Sequence[tuple[Sequence[str], str]], *uses: str) -> list[str]:
    """Each line comes with the names that it assigns. One that has none is always kept."""
    used, kept = words_in(*uses), list[str]()
    for names, line in reversed(lines):
        if not names or not used.isdisjoint(names):
            used |= words_in(line)
            kept.append(line)
    return kept[::-1]


def renamed(node: ast.expr, values: Mapping[str, ast.expr]) -> ast.expr:
    """A copy, with values for some names. A function or a comprehension's variable is no name."""
    match node:
        case ast.Name(name):
            return values.get(name, node)
        case ast.ListComp(_, loops) | ast.GeneratorExp(_, loops):
            own = words_in(*(ast.unparse(loop.target) for loop in loops))
            values = {name: value for name, value in values.items() if name not in own}

    def inside(key: str, part: object) -> object:
        if isinstance(part, list):
            return [inside(key, each) for each in part]
        is_tree = isinstance(part, ast.expr | ast.comprehension | ast.keyword) and key != "func"
        return renamed(part, values) if is_tree else part  # type: ignore[arg-type]

    return type(node)(**{key: inside(key, part) for key, part in ast.iter_fields(node)})  # type: ignore[arg-type]


def part_of(value: ast.expr, at: int) -> ast.expr:
    """One item of a list or of several results."""
    match value:
        case ast.Tuple(items) | ast.List(items) if not any(
            isinstance(i, ast.Starred) for i in items
        ):
            return items[at]
        case ast.IfExp(test, then, otherwise):
            return ast.IfExp(test, part_of(then, at), part_of(otherwise, at))
    return ast.Subscript(value, ast.Constant(at))
