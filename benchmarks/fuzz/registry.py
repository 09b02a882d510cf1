"""The reader of registries: YAML, types, rules, formulas and folds, and the code made of them."""

from __future__ import annotations

import random
import textwrap
from pathlib import Path

from opforge.generator import keys
from opforge.generator.analyze import analyze
from opforge.generator.errors import SourceError
from opforge.generator.formula import FUNCTIONS
from opforge.generator.load import load
from opforge.generator.paths import REGISTRY
from opforge.generator.render import render
from opforge.generator.rules.functions import BUILTINS

from .driver import mutated

QUICK_RUNS = 50

_BODIES = [entry.text.partition("\n")[2] for entry in load(REGISTRY).entries]
_ATOMS = (
    *("x", "w", "ts", "n", "dims", "by", "mode", "B", "D", "index.data", "x.shape", "x.dtype"),
    *("0", "1", "-1", "2.5", "1e999", str(2**63 - 1), "True", "None", "f32", "'a'", "[]"),
)
_FORMS = (
    *(f"({{}} {sign} {{}})" for sign in "+ - * / // % ** & < == in and or".split()),  # noqa: SIM905
    *("({} if {} else {})", "(not {})", "(-{})", "({} is None)", "{}[{}]", "{}[{}:{}]"),
    *("[{}, {}]", "[*{}, {}]", "[{} for v in {}]", "[v for v in {} if {}]", "({}).rank"),
)
_CALLED = (*BUILTINS, "broadcast", "reduced", "mine")
_CALLED_IN_FORMULAS = (*FUNCTIONS, "SUM", "ANY", "ARGMAX", "DOT", "default", "clamp", "mine")
_WORDS = (
    *_ATOMS,
    *keys.ENTRY,
    *"()[]{},.:*&!|>%#'\"\\\n\t =-?",
    *("<<: ", "&a ", "*a", "---", "if", "for", "assert", "return", "new", "é", "\\ud800"),
)
_ENTRY = """\
  args: >
    x: Float[*B, D], w: Any | None, ts: list[Any], index: Index, n: int, dims: Ints,
    by: Scalar = 1, mode: Literal['a', 'b'] = 'a'
  rules: |
    {rule}
    out = new(x.shape, x.dtype)
  {family}
"""


def _expression(chance: random.Random, called: tuple[str, ...], depth: int) -> str:
    if depth == 0 or chance.random() < 0.3:
        return chance.choice(_ATOMS)
    parts = [_expression(chance, called, depth - 1) for _ in range(3)]
    if chance.random() < 0.5:
        return chance.choice(_FORMS).format(*parts)
    return f"{chance.choice(called)}({', '.join(parts[: chance.randint(1, 3)])})"


def _made_up_body(chance: random.Random) -> str:
    rule, formula = "v = 1", "x"
    if chance.random() < 0.6:
        forms = ("v = {}", 'assert n > 0, "{{{}}}"', "assert {}", "assert all({} for v in dims)")
        rule = chance.choice(forms).format(_expression(chance, _CALLED, 3))
    else:
        formula = _expression(chance, _CALLED_IN_FORMULAS, 3)
    families = ('map: "out = {}"', 'reduce: {{over: -1, do: "out = SUM(x) * {}"}}')
    family = chance.choice((*families, 'matmul: "out = DOT(x, x) + {}"')).format(formula)
    return _ENTRY.format(rule=rule, family=family)


def probe(chance: random.Random, folder: Path) -> None:
    is_made_up = chance.random() < 0.5
    body = _made_up_body(chance) if is_made_up else chance.choice(_BODIES)
    text = "defs: |\n  def mine(a, b):\n      c = a + b\n      return c\nops:\n  acme::op:\n"
    text += textwrap.indent(body, "  ")
    path = folder / "fuzzed.yaml"
    path.write_text(mutated(chance, text, _WORDS, 0 if is_made_up else 3), encoding="utf-8")
    analysis = analyze(path)
    try:
        files = render(analysis, path, "", path.name)
    except SourceError as error:
        assert error.location.file == str(path), "our template is blamed for the entry"
        raise
    for name, source in files.items():
        if name.endswith(".py"):
            compile(source.encode(), name, "exec")
