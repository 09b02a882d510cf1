"""The gradient of an `indexed` or `scan` body, as another. A scan that needs its old states is
preceded by one that gives them."""

from __future__ import annotations

import ast
import textwrap
from collections.abc import Sequence
from dataclasses import replace

from opforge.core.expr import Apply, Element, Expr, Flag, Index, Number, Range, Uniform
from opforge.core.nest import ZERO, Array, Statement, Store, Sweep, integer, stores_of

from ..families import analyze_family
from ..nests.checks import without_dead_stores
from ..registry.source import Snippet
from .adjoints import Adjoints, Reversed
from .drafts import NoGradient, derived_name, parsed
from .forward import Forward
from .kernels import Kernel, Operand
from .spelling import Printer, Values
from .stores import Arrays, with_reads

_Blocks = tuple[list[Store], list[Store], list[Store]]  # ahead of the sweep, in it, and after it
_SIGNS = {None: "=", "add": "+=", "mul": "*="}


class NestGradient:
    def __init__(self, forward: Forward) -> None:
        self._forward, entry = forward, forward.entry
        # With this key, a running sum is a loop nest as well.
        usual = (
            {"reverse": Snippet("false", "false", entry.location)} if entry.family == "scan" else {}
        )
        entry = replace(entry, family_fields={**usual, **entry.family_fields})
        nest = analyze_family(entry, forward.rules).nest
        assert nest is not None
        if any(isinstance(each, Sweep) and stores_of([each]) for each in nest.validation):
            raise NoGradient("a subscript or a range depends on the scan's states")
        self._nest, self._values = nest, Values(forward)
        statements = [*(s for s in nest.validation if isinstance(s, Store)), *nest.statements]
        self._sweep = next((each for each in statements if isinstance(each, Sweep)), None)
        self._blocks = _blocks(statements)
        self._arrays = Arrays(nest.by_name)
        tensors = (array for array in nest.arrays if array.tensor is not None)
        self._tensors = {array.name: self._values.tensor(array.tensor) for array in tensors}
        self._texts: dict[str, str] = {}  # of the arrays
        self._sizes: dict[Expr, str] = {}
        self._indices: dict[str, str] = {}
        self._printer = Printer(self._leaf, self._index)

    def kernel(self) -> Kernel | None:
        """None if no gradient reaches a tensor."""
        forward, arrays, active = self._forward, self._arrays, self._forward.active()
        sources, seeds = {}, {}
        for name, tensor in self._tensors.items():
            array = arrays[name]
            if array.root in forward.incoming and not array.is_integer:
                seeds[name] = arrays.add(f"grad_{name}", array.shape, False, root=array.root)
                self._tensors = {**self._tensors, seeds[name]: forward.gradient_of(tensor)}
            elif tensor in active and not array.is_integer:
                sources[name] = arrays.add(f"grad_{name}", array.shape, False, root=name)
        done = Adjoints(arrays, sources, seeds, self._sweep).reversed(*self._blocks)
        blocks = self._live((done.start, done.step, done.end))
        written = {store.target.name for stores in blocks for store in stores}
        sources = {name: gradient for name, gradient in sources.items() if gradient in written}
        if not sources:
            return None
        operands = [
            Operand(
                self._tensors[name], self._shape(arrays[name]), is_one_number=not arrays[name].shape
            )
            for name in sources
        ]
        kernel = Kernel(forward, operands)
        self._texts |= {each: kernel.targets[self._tensors[name]] for name, each in sources.items()}
        blocks, views = self._with_states(blocks, done, kernel)
        family, body = self._body(blocks, goes_back=True)
        kernel.finish(derived_name(forward.entry.name, "terms"), family, body, views)
        return kernel

    def _live(self, blocks: _Blocks) -> _Blocks:
        start, step, end = blocks
        sweep = [replace(self._sweep, statements=tuple(step))] if self._sweep else []
        return _blocks(without_dead_stores([*start, *sweep, *end], self._arrays))

    def _with_states(
        self, blocks: _Blocks, done: Reversed, kernel: Kernel
    ) -> tuple[_Blocks, list[str]]:
        """Has the stores read what a forward scan has saved. Also gives the rules for that."""
        forward, arrays = self._forward, self._arrays
        saved: dict[tuple[str, bool], Store] = {}

        def load(element: Element, in_step: bool) -> Expr:
            if element.name not in done.carried:
                return element
            assert self._sweep is not None
            state, over = arrays[done.carried[element.name]], self._sweep.over
            turn = (integer("sub", Index(over.index), over.start),) * in_step
            if (state.name, in_step) not in saved:
                shape = (self._steps(over),) * in_step + state.shape
                hint = f"{state.name}_{'before' if in_step else 'last'}"
                copy = arrays.whole(state.name, state.name)
                name = arrays.add(hint, shape, state.is_integer, root=hint)
                target = Element(name, (*turn, *copy.target.subscripts), state.is_integer)
                saved[state.name, in_step] = replace(copy, target=target)
            return replace(
                saved[state.name, in_step].target, subscripts=(*turn, *element.subscripts)
            )

        start, step, end = (
            [with_reads(store, lambda e: load(e, stores is blocks[1])) for store in stores]  # noqa: B023
            for stores in blocks
        )
        if not saved:
            return blocks, []
        kept = [arrays[store.target.name] for store in saved.values()]
        self._texts |= {array.name: forward.names.new(array.name) for array in kept}
        voters = [*forward.incoming.values(), *map(forward.arguments.__getitem__, forward.outgoing)]
        wide = f"vjp_wide(promote({', '.join(v for v in voters if v not in forward.optional)}))"
        results = [
            f"{self._texts[a.name]} = new({self._shape(a)}, {'i64' if a.is_integer else wide})"
            for a in kept
        ]
        first, middle = (
            [s for s in stores if not arrays[s.target.name].root] for stores in self._blocks[:2]
        )
        saves = [[s for (_, in_step), s in saved.items() if in_step == at] for at in (True, False)]
        family, body = self._body(
            self._live((first, [*saves[0], *middle], saves[1])), goes_back=False
        )
        doc = f"The states of {forward.entry.name}, for its gradient."
        draft = forward.draft(
            derived_name(forward.entry.name, "states"), doc, results, family, body
        )
        names, views = [self._texts[array.name] for array in kept], []
        kernel.preparation.append((names, forward.passed(), draft))
        for array, name in zip(kept, names, strict=True):
            kernel.extra[name] = "i64" if array.is_integer else "Float"
            self._texts[array.name] = view = forward.names.new(f"{name}_view")
            views += [f"assert {name}.shape == {self._shape(array)}"]
            views += [f"{view} = reshape({name}, {self._shape(array)})"]
        return (start, step, end), views

    def _steps(self, over: Range) -> Number | Uniform:
        if over.start == ZERO and isinstance(over.stop, Number | Uniform):
            return over.stop
        count = self._printer.text(integer("max", integer("sub", over.stop, over.start), ZERO))
        self._sizes.setdefault(Uniform(" steps", True), self._forward.define("steps", count))
        return Uniform(" steps", True)

    def _body(self, blocks: _Blocks, goes_back: bool) -> tuple[str, dict[str, str]]:
        declared: set[str] = set()
        start, step, end = ("\n".join(self._line(s, declared) for s in each) for each in blocks)
        if not (self._sweep and step):
            return "indexed", {"do": f"{start}\n{end}".strip()}
        match self._sweep.backwards:
            case Apply("nonzero", (Number(value),)):
                reverse = "true" * (bool(value) != goes_back)
            case test:
                reverse = self._printer.text(Apply("not", (test,)) if goes_back else test)
        over = self._printer.clause(self._sweep.over).removeprefix("for ")
        return "scan", {"over": over, "reverse": reverse, "start": start, "do": step, "end": end}

    def _line(self, store: Store, declared: set[str]) -> str:
        """A loop over a whole dim of the target goes without saying, once that has a shape."""
        array, clauses, printer = self._arrays[store.target.name], store.clauses, self._printer
        target = store.target
        if array.root or array.name in declared:
            pairs = zip(target.subscripts, array.shape, strict=True)
            whole = [Range(at.name, ZERO, size) for at, size in pairs if isinstance(at, Index)]
            clauses = tuple(clause for clause in clauses if clause not in whole)
        elif not array.shape:
            target = replace(target, subscripts=(Index(" one"),))
            clauses = (Range(" one", ZERO, Number(1)), *clauses)
        declared.add(array.name)
        left, right = printer.text(target), printer.text(store.value)
        if isinstance(store.value, Number) and not array.is_integer:
            right = printer.text(Number(float(store.value.value)))
        sign = _SIGNS.get(store.combine)
        text = f"{left} {sign} {right}" if sign else f"{left} = {store.combine}({left}, {right})"
        for clause in reversed(clauses):
            text = f"{printer.clause(clause)}:\n{textwrap.indent(text, '  ')}"
        return text

    def _index(self, name: str) -> str:
        if name not in self._indices:
            self._indices[name] = self._forward.names.new(name.lower())
        return self._indices[name]

    def _leaf(self, node: Expr) -> ast.expr:
        match node:
            case Index(name):
                return ast.Name(self._index(name))
            case Flag(name):
                return self._values.number(dict(self._nest.flags)[name])
            case Element(name, ()) if name in self._tensors:
                return ast.Name(self._tensors[name])
            case Element(name, places):
                return parsed(
                    f"{self._array(name)}[{', '.join(map(self._printer.text, places)) or 0}]"
                )
        assert isinstance(node, Uniform)
        return parsed(self._uniform(node))

    def _uniform(self, node: Uniform) -> str:
        """A size has one name, so that equal ones are seen to be equal."""
        if node not in self._sizes:
            value, forward = dict(self._nest.uniforms)[node.name], self._forward
            holders = (a for a in self._nest.arrays if a.tensor is not None and node in a.shape)
            if self._values.name_of(value) or not node.is_integer:
                self._sizes[node] = ast.unparse(self._values.number(value))
            elif array := min(holders, key=lambda each: each.is_optional, default=None):
                shape = forward.shape_of(self._tensors[array.name], f"[0] * {len(array.shape)}")
                self._sizes[node] = forward.define(node.name, f"{shape}[{array.shape.index(node)}]")
            else:
                self._sizes[node] = forward.define(node.name, self._values.number(value))
        return self._sizes[node]

    def _shape(self, array: Array) -> str:
        return f"[{', '.join(map(self._printer.text, array.shape)) or self._one(array)}]"

    def _one(self, array: Array) -> str:
        """The length of the dim that an array with none is given."""
        return f"0 if {self._tensors[array.name]} is None else 1" if array.is_optional else "1"

    def _array(self, name: str) -> str:
        if name not in self._texts:
            array, forward, tensor = self._arrays[name], self._forward, self._tensors.get(name)
            if tensor is None:
                self._texts[name] = forward.names.new(name)
            elif array.is_optional or forward.has_shape(tensor, self._shape(array)):
                self._texts[name] = tensor
            else:
                view = f"reshape({tensor}, {self._shape(array)})"
                self._texts[name] = forward.define(f"{tensor}_view", view)
        return self._texts[name]


def _blocks(statements: Sequence[Statement]) -> _Blocks:
    at = next(
        (at for at, each in enumerate(statements) if isinstance(each, Sweep)), len(statements)
    )
    return (
        stores_of(statements[:at]),
        stores_of(statements[at : at + 1]),
        stores_of(statements[at + 1 :]),
    )
