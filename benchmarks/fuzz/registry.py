"""The reader of registries: YAML, types, rules, formulas and folds, and the code made of them."""

from __future__ import annotations

import random
import re
import textwrap
from pathlib import Path

from opforge.core.errors import SourceError
from opforge.core.expr import FUNCTIONS
from opforge.core.paths import REGISTRY
from opforge.generator.analyze import analyze
from opforge.generator.registry import keys
from opforge.generator.registry.load import load
from opforge.generator.render import render
from opforge.generator.rules.functions import BUILTINS

from .driver import mutated

QUICK_RUNS = 50

_SOURCES = (REGISTRY, REGISTRY.parent / "examples" / "kernels.yaml")
_BODIES = [entry.text.partition("\n")[2] for path in _SOURCES for entry in load(path).entries]
_FUNCTIONS = "; ".join(f"{name}({', '.join(['$real'] * n)})" for name, n in FUNCTIONS.items())
# The ways to write each kind of value. $kind stands for another.
_WAYS = {
    "int": f"""n; D; 0; -1; 2; {2**63 - 1}; ($int + $int); ($int * $int); ($int // $int); (-$int);
        ($int % $int); len($list); sum($list); prod($list); max($list); min($int, $int); abs($int);
        $list[$int]; $tensor.numel; ($int if $test else $int); first($list, $int); floor($float);
        axis($int, $int); mine($int, $int); count_nonzero(index); int(by)""",
    "float": "by; 2.5; 1e999; ($float / $int); ($float - $float); max($float, $int); (-$float)",
    "list": """dims; B; []; index.data; $tensor.shape; [$int, $int]; [*$list, $int]; range($int);
        ($list + $list); ([$int] * $int); $list[$int:$int]; [v + $int for v in $list];
        [v for v in $list if $test]; [a * b for a, b in zip($list, $list)]; axes($list, $int);
        [i for i, _ in enumerate($list)]; [t.rank for t in ts]; broadcast($list, $list);
        ($list if $test else $list); [t.numel for t in chunks($tensor, $int, $list)]""",
    "test": """True; (w is None); (mode == 'a'); ($int < $int <= $int); ($float > $int);
        ($list == $list); ($int in $list); ($test and $test); ($test or $test); (not $test);
        all(v > $int for v in $list); any([$test, $test]); is_float(promote($tensor, $float))""",
    "tensor": """x; index; ts[$int]; default(w, $tensor); permute($tensor, $list); positions($list);
        reshape($tensor, $list); slice($tensor, $int, $int, $int, 1); expand($tensor, $list);
        flip($tensor, $list); ($tensor if $test else $tensor); first(ts, $tensor)""",
    "real": f"""x; index; default(w, 1); $int; $float; $test; {_FUNCTIONS}; ($real * $real);
        ($real / $real); ($real ** $real); ($real < $real); ($real & $real); (not $real);
        ($real if $real else $real); ($real if $test else $real); clamp($real, $real, $real);
        mine($real, $real); SUM($real); ANY($real); MEAN($real)""",
}
_FORMS = {kind: [form.strip() for form in ways.split(";")] for kind, ways in _WAYS.items()}
_WORDS = (
    *BUILTINS,
    *("x", "self", "out", "0", "-1", "2.5", "None", "f32", "[]", "Float", "int"),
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


def _filled(rng: random.Random, form: str, depth: int) -> str:
    def value(hole: re.Match[str]) -> str:
        forms = _FORMS[hole[1] if rng.random() < 0.97 else rng.choice(list(_FORMS))]
        forms = forms if depth else [each for each in forms if "$" not in each]
        return _filled(rng, rng.choice(forms), depth - 1)

    return re.sub(r"\$(\w+)", value, form)


def _made_up_body(rng: random.Random) -> str:
    rules = ("u = $list", "u = $tensor", 'assert $test, "{$int} and {$list=}"')
    rule = _filled(rng, rng.choice(rules), 3)
    formula = _filled(rng, "$real", 2)
    families = ('map: "out = {}"', 'reduce: {{over: -1, do: "out = SUM(x) * {}"}}')
    family = rng.choice((*families, 'matmul: "out = DOT(x, x) + {}"')).format(formula)
    return _ENTRY.format(rule=rule, family=family)


def probe(rng: random.Random, folder: Path) -> None:
    is_made_up = rng.random() < 0.5
    body = _made_up_body(rng) if is_made_up else rng.choice(_BODIES)
    text = "defs: |\n  def mine(a, b):\n      c = a + b\n      return c\nops:\n  acme::op:\n"
    text += textwrap.indent(body, "  ")
    path = folder / "fuzzed.yaml"
    path.write_text(mutated(rng, text, _WORDS, 0 if is_made_up else 3), encoding="utf-8")
    analysis = analyze(path)
    try:
        files = render(analysis, path, path.name).files
    except SourceError as error:
        assert error.location.file == str(path), "our template is blamed for the entry"
        raise
    for name, source in files.items():
        if name.endswith(".py"):
            compile(source.encode(), name, "exec")
