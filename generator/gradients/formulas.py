"""The gradient of a map, reduce or matmul formula: one more formula, over the same elements."""

from __future__ import annotations

import ast
import functools
from collections import Counter, defaultdict
from dataclasses import replace

from opforge.core.expr import (
    Apply,
    Expr,
    Flag,
    Load,
    Local,
    Step,
    Uniform,
    names_read,
    needed_by,
    parts_in,
)

from ..formulas.reader import FormulaReader
from ..rules.lists import Seq
from ..rules.possible_dtypes import FLOATS, PossibleDtypes
from .calculus import NOUGHT, ChainRule, Term, call, share_of, times, total
from .drafts import Draft, derived_name, parsed
from .forward import Forward
from .kernels import Kernel, Operand
from .spelling import Printer, Values

_COUNT = Uniform("COUNT")
DOT = Draft(
    "aten::vjp_dot",
    "The matrix product, rounded to any dtype.",
    "a: Real[*B, M, K], b: Real[*B, K, N], dtype: DType",
    ["assert len(B) <= 1 and is_float(dtype)", "out = new([*B, M, N], dtype)"],
    "matmul",
    {"do": "out = DOT(a, b)"},
)


class FormulaGradient:
    def __init__(self, forward: Forward) -> None:
        self._forward, entry, rules = forward, forward.entry, forward.rules
        reader = FormulaReader(rules, entry.family, entry.family_fields["do"])
        self._formula = formula = reader.read()
        values, possible = Values(forward), PossibleDtypes(rules)
        self._leaves: dict[Expr, ast.expr] = {Flag(n): values.number(v) for n, v in formula.flags}
        self._leaves |= {Uniform(name): values.number(each) for name, each in formula.uniforms}
        self.factors = [values.tensor(each, "factor") for each in reader.factors or ()]
        self.product = ""  # the name of the DOT
        self._tensors: dict[str, str] = {}  # what the rules call each operand
        for operand in formula.operands:
            if self.factors and operand.tensor == rules.results[0].value:
                self.product = self._tensors[operand.name] = forward.names.new("product")
                self._leaves[Load(operand.name)] = ast.Name(self.product)
            else:
                name, self._leaves[Load(operand.name)] = values.operand(operand.tensor)
                self._tensors[operand.name] = name
        self._targets = {output: values.tensor(output.tensor) for output in formula.outputs}
        active = forward.active()
        active |= {self.product} if active.intersection(self.factors) else set()
        floats = (each.name for each in formula.operands if possible(each.tensor) & FLOATS)
        self._active = {name for name in floats if self._tensors[name] in active}
        self._steps = {step.name: step for step in formula.steps}
        self._rule = ChainRule(
            lambda leaf: isinstance(leaf, Load | Local) and leaf.name in self._active,
            (step.value for step in formula.steps),
            self._behind,
        )
        for step in formula.steps:
            if not step.is_position and self._rule.reaches(step.value):
                self._active.add(step.name)
        whole = [name for output, name in self._targets.items() if not output.step.per_row]
        tensors = dict.fromkeys(self._tensors.values())
        # A tensor with the shape that the formula runs over, if the entry shows one.
        self._like = next(iter(whole or (tensors if len(tensors) == 1 else ())), None)
        shapes = [
            forward.shape_of(name, "[]") for name in ([self._like] if self._like else tensors)
        ]
        self._shape = functools.reduce(lambda a, b: f"broadcast({a}, {b})", shapes or ["[]"])
        if not self._like:
            self._shape = forward.define("shape", self._shape)

    @property
    def is_product_alone(self) -> bool:
        is_whole = [*self._targets.values()] == [*self._forward.incoming]
        return is_whole and [type(step.value) for step in self._formula.steps] == [Load]

    def kernel(self) -> Kernel | None:
        """None if no gradient reaches an operand."""
        forward, sums = self._forward, self._operands_terms()
        operands = []
        for name in sums:
            fits = self._like is not None and forward.have_one_shape(name, self._like)
            fits = name == self.product or (fits and name not in forward.optional)
            is_product = name == self.product
            dtype = f"{next(iter(forward.incoming.values()))}.dtype" if is_product else None
            operands.append(Operand(name, self._shape, is_broadcast=not fits, dtype=dtype))
        if not operands:
            return None
        kernel = Kernel(forward, operands)
        outputs = [Step(f" {name}", total(terms)) for name, terms in sums.items()]
        names = {step.name: kernel.targets[step.name[1:]] for step in outputs}
        steps = _shared(needed_by(names, [*self._steps.values(), *outputs]), {*names})
        names |= {s.name: forward.names.new(s.name) for s in steps if s.name not in names}
        parts, body = parts_in(steps), {}
        if any(step.reducer for step in steps):
            body["over"], self._leaves[_COUNT] = self._axes, ast.Name("COUNT")
        elif _COUNT in parts:
            count = f"prod(n for d, n in enumerate({self._shape}) if d in {self._axes})"
            self._leaves[_COUNT] = ast.Name(forward.define("count", count))
        printer = Printer(lambda leaf: self._leaves.get(leaf) or ast.Name(names[_name(leaf)]))
        texts = (
            printer.text(call(s.reducer.upper(), s.value) if s.reducer else s.value) for s in steps
        )
        body["do"] = "\n".join(f"{names[s.name]} = {t}" for s, t in zip(steps, texts, strict=True))
        if any(isinstance(p, Load) and self._tensors.get(p.name) == self.product for p in parts):
            wide = f"vjp_wide({next(iter(forward.incoming.values()))}.dtype)"
            made = f"{', '.join(self.factors)}, {wide}"
            kernel.extra[self.product] = "Float"
            kernel.preparation.append(([self.product], made, DOT))
        name = derived_name(forward.entry.name, "terms")
        kernel.finish(name, "reduce" if "over" in body else "map", body)
        return kernel

    def _behind(self, node: Expr) -> Expr:
        while isinstance(node, Local) and not self._steps[node.name].reducer:
            node = self._steps[node.name].value
        return node

    @functools.cached_property
    def _axes(self) -> str:
        snippet, rules = self._forward.entry.family_fields["over"], self._forward.rules
        is_list = isinstance(rules.lower(snippet.expression(), rules.scope.within(snippet)), Seq)
        dims = ast.unparse(snippet.expression() if is_list else ast.List([snippet.expression()]))
        return self._forward.define("over", f"axes({dims}, len({self._shape}))")

    def _load(self, name: str) -> Load:
        self._leaves[Load(f" {name}")] = parsed(name)
        return Load(f" {name}")

    def _add(self, hint: str, value: Expr, reducer: str | None = None) -> Expr:
        """A step, unless the value is a name already."""
        if not (reducer or isinstance(value, Apply)):
            return value
        name = hint
        while name in self._steps or name in self._tensors:
            name += "_"
        per_row = bool(reducer) or self._is_per_row(value)
        self._steps[name] = Step(name, value, reducer=reducer, per_row=per_row)
        return Local(name)

    def _is_per_row(self, node: Expr) -> bool:
        return all(name in self._steps and self._steps[name].per_row for name in names_read(node))

    def _operands_terms(self) -> dict[str, list[Expr]]:
        """Adds steps for the gradients of the formula's own, from the last to the first."""
        forward, gained = self._forward, defaultdict[str, list[Expr]](list)
        # For a row's value, a term for each element.
        along_rows = defaultdict[str, list[Expr]](list)
        for output, target in self._targets.items():
            result = forward.rules.result_seen_through(output.tensor)
            if result and result.name in forward.incoming and output.step.name in self._active:
                seed = forward.gradient_of(target)
                if output.step.per_row:
                    rows = f"reshape(flat({seed}), reduced({self._shape}, {self._axes}, True))"
                    seed = forward.define(f"{seed}_rows", f"expand({rows}, {self._shape})")
                gained[output.step.name].append(self._load(seed))
        for step in reversed(self._formula.steps):
            if step.name in along_rows:
                terms = total(along_rows[step.name])
                is_even = self._is_per_row(terms)
                hint = f"grad_{step.name}"
                summed = times(_COUNT, terms) if is_even else self._add(hint, terms, "sum")
                gained[step.name].append(summed)
            if step.name not in gained:
                continue
            seed_of_step = self._add(f"grad_{step.name}", total(gained.pop(step.name)))
            for term in self._rule.terms(step.name, step.value, self._share(step, seed_of_step)):
                source = self._steps.get(term.name) if isinstance(term.leaf, Local) else None
                widens = source and source.per_row and (step.reducer or not step.per_row)
                (along_rows if widens else gained)[term.name].append(_guarded(term))
        sums = defaultdict[str, list[Expr]](list)
        for name in (name for name in self._tensors if name in gained):
            sums[self._tensors[name]] += gained[name]
        return sums

    def _share(self, step: Step, seed: Expr) -> Expr:
        if step.reducer == "first":
            row = f"[n if d in {self._axes} else 1 for d, n in enumerate({self._shape})]"
            place = self._load(self._forward.define("place", f"positions({row})"))
            return call("select", call("eq", place, 0), seed, 0)
        if step.reducer is None:
            return seed

        def reduce(reducer: str, value: Expr) -> Expr:
            return self._add(f"{reducer}_for_{step.name}", value, reducer)

        return share_of(step.reducer, step.value, Local(step.name), seed, reduce)


def _name(leaf: Expr) -> str:
    assert isinstance(leaf, Load | Local)
    return leaf.name


def _guarded(term: Term) -> Expr:
    value = term.value
    for test in reversed(term.clauses):
        match test:
            case Apply("not", (inner,)):
                value = Apply("select", (inner, NOUGHT, value))
            case Apply() | Flag() | Local():
                value = Apply("select", (test, value, NOUGHT))
    return value


def _shared(steps: tuple[Step, ...], outputs: set[str]) -> list[Step]:
    """With a name for each value that is used twice."""
    uses = Counter[Expr]()

    def count(node: Expr) -> None:
        uses[node] += 1
        for arg in node.args if isinstance(node, Apply) and uses[node] == 1 else ():
            count(arg)

    def rewritten(node: Expr, is_whole_step: bool = False) -> Expr:
        if node in names or not isinstance(node, Apply):
            return names.get(node, node)
        new = replace(node, args=tuple(map(rewritten, node.args)))
        if is_whole_step or uses[node] == 1 or not names_read(node):
            return new
        done.append(Step(f"{node.name} {len(done)}", new))
        return names.setdefault(node, Local(done[-1].name))

    done: list[Step] = []
    names: dict[Expr, Expr] = {}
    for step in steps:
        count(step.value)
    for step in steps:
        is_named = not step.reducer and step.name not in outputs
        done.append(replace(step, value=rewritten(step.value, is_named)))
        if is_named and isinstance(step.value, Apply) and names_read(step.value):
            names.setdefault(step.value, Local(step.name))
    return done
