"""Puts a nest's C together: its frame, its functions, and the code that plans and runs them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from opforge.core.expr import (
    Apply,
    Clause,
    Element,
    Expr,
    Number,
    Range,
    Reduce,
    Uniform,
    children_of,
    parts_of,
)
from opforge.core.nest import (
    Array,
    Check,
    Nest,
    Statement,
    Store,
    Sweep,
    elements_in,
    evaluated_by,
    free_indices,
    is_fixed,
    leaves_of,
    stores_of,
)

from ...nests.contractions import Contracted, Contraction
from ...rules.printing import INDENT, CPrinter, c_number
from .functions import Function, Printer, owned_dim
from .groups import Group, alone, grouped, private_dims
from .lanes import COSTLY, lines_are_columns
from .scopes import Names

_RAGGED_LENGTH = 32  # a guess, for a range that data gives
_TILE_COST = 16384  # in additions: a few microseconds, and an amount of data that stays in cache


class NestCode:
    def __init__(self, nest: Nest) -> None:
        self._names, self._arrays = Names(), dict(nest.by_name)
        self.fields: list[str] = []
        self.given: list[tuple[str, str]] = []
        self.plan: list[str] = []
        self.run: list[str] = []
        self.checks: list[Function] = []
        self.stages: list[Function] = []
        self.factors: list[Function] = []
        parts = [*grouped(nest.validation, self._arrays), *grouped(nest.statements, self._arrays)]
        for part in parts:
            self._arrays |= {a.name: a for a in getattr(part, "temporaries", ())}
        self.rank = max(1, *(len(array.shape) for array in self._arrays.values()))
        groups = [part if isinstance(part, Group) else Group((part.whole,)) for part in parts]
        users = Counter(name for group in groups for name in {e.name for e in group.elements})
        self._add_fields(nest)
        temporaries = [array for array in nest.arrays if array.tensor is None]
        private = {
            array.name
            for part in parts
            if isinstance(part, Group) and not part.has_checks
            for array in temporaries
            if users[array.name] == 1 and any(e.name == array.name for e in part.elements)
            if not (array.home and any(store.collides for store in stores_of(part.statements)))
        }
        for array in temporaries:
            self.plan += [] if array.name in private else [self._temporary(array, False)]
        for part in parts:
            if isinstance(part, Contracted):
                self._add_contracted(part)
            elif part.has_checks:
                self._add_checks(part)
            else:
                own = [
                    a.name
                    for a in temporaries
                    if a.name in private and a.name in {e.name for e in part.elements}
                ]
                plan, run = self._stage(part, own)
                self.plan += plan
                self.run += run

    def _add_fields(self, nest: Nest) -> None:
        printer = CPrinter()
        for array in self._arrays.values():
            name = self._names.of("array", array.name)
            self.fields.append(f"const of_tensor *{name}")
            if array.tensor is None:
                self.fields.append(f"of_tensor {self._names.of('memory', array.name + '_memory')}")
            else:
                self.given.append((name, printer.expr(array.tensor)))
        nodes = [
            p
            for each in (*nest.validation, *nest.statements)
            for n in evaluated_by(each)
            for p in parts_of(n)
        ]
        for name, value in nest.uniforms:
            field, is_real = self._names.of("value", name), Uniform(name) in nodes
            self.fields.append(f"{'of_real' if is_real else 'int64_t'} {field}")
            text = (
                f"of_real_from({printer.expr(value)}, OF_COMPUTE)"
                if is_real
                else printer.expr(value.args[0])
            )
            self.given.append((field, text))
        for name, value in nest.flags:
            self.fields.append(f"bool {self._names.of('value', name)}")
            self.given.append((self._names.of("value", name), printer.expr(value)))

    def _size(self, size: Expr) -> str:
        assert isinstance(size, Number | Uniform)
        return (
            c_number(size.value)
            if isinstance(size, Number)
            else f"frame->{self._names.of('value', size.name)}"
        )

    def _temporary(self, array: Array, is_dense: bool) -> str:
        home = f"frame->{self._names.of('array', array.home)}" if array.home else "NULL"
        shape = [self._size(size) for size in array.shape]
        return self._described(array, "of_temporary", shape, f", {home}, {str(is_dense).lower()}")

    def _described(self, array: Array, maker: str, shape: Sequence[str], more: str = "") -> str:
        name, memory = (
            self._names.of("array", array.name),
            self._names.of("memory", array.name + "_memory"),
        )
        dtype = "OF_INT64" if array.is_integer else "OF_COMPUTE"
        return f"frame->{name} = {maker}(call, &frame->{memory}, {dtype}, {_listed(shape)}{more});"

    def _add_checks(self, group: Group) -> None:
        name = self._names.new(f"check_{len(self.checks) + 1}")
        self.checks.append(Printer(self._names, self._arrays).checks(name, group))
        checks = [each for each in leaves_of(group.statements) if isinstance(each, Check)]
        proof = " && ".join(self._below(check.estimate, check.size) for check in checks)
        is_all = len(checks) == len(list(leaves_of(group.statements)))
        self.run.append(f"if ({f'!({proof}) && ' if is_all else ''}!{name}(frame, call)) return;")

    def _below(self, estimate: Expr, size: Expr) -> str:
        return f"of_is_below({self._estimate(estimate)}, {self._size(size)})"

    def _estimate(self, node: Expr) -> str:
        if isinstance(node, Element):
            return f"of_span_of(frame->{self._names.of('array', node.name)})"
        if isinstance(node, Apply):
            return f"of_span_{node.name}({', '.join(map(self._estimate, node.args))})"
        return f"of_exactly({self._size(node)})"

    def _stage(self, group: Group, private: Sequence[str] = ()) -> tuple[list[str], list[str]]:
        """The lines that plan it, and those that run it."""
        name = self._names.new(f"stage_{len(self.stages) + 1}")
        self.fields.append(f"of_tiling {name}")
        self.stages.append(Printer(self._names, self._arrays).stage(name, group, private))
        sizes = _listed([self._size(each.stop) for each in group.shared])
        cost = " + ".join(self._work(each, group) for each in group.statements)
        plan = [f"frame->{name} = of_tiling_of(call, {sizes}, {cost}, {self._block(group)});"]
        if owned_dim(group) is not None:
            plan.append(f"of_add_owners(&frame->{name}, call->context.threads);")
        for array in (self._arrays[each] for each in private if self._arrays[each].shape):
            shape = [self._size(size) for size in array.shape]
            for index, dim in private_dims(group, array).items():
                shape[dim] = f"frame->{name}.block" if index == group.shared[-1].index else "1"
            plan.append(self._described(array, "of_workers_temporary", shape))
        return plan, [f"of_run_tiles(&call->context, &frame->{name}, {name}, frame);"]

    def _block(self, group: Group) -> str:
        """What a tile's length is a multiple of, and what a tile should cost."""
        tiled = group.shared[-1].index if group.shared else None
        sweeps = [each for each in group.statements if isinstance(each, Sweep)]
        stores = stores_of(sweeps or group.statements)
        along = [store for store in stores if tiled and group.lanes_of(store) == tiled]
        if sweeps and tiled:
            # A step moves one short row of each tensor, unless the lanes go across its rows.
            rows = {
                e.name
                for store in along
                for e in elements_in(store.target, store.value)
                if tiled in free_indices(e)
            }
            names = sorted(
                self._names.of("array", name) for name in rows if self._arrays[name].tensor
            )
            dense = (
                " && ".join(f"of_is_plain(frame->{name}, OF_ANY_DTYPE, true)" for name in names)
                or "true"
            )
            steps = self._turns([sweeps[0].over], group)
            return f"OF_LANES, {dense} ? {_TILE_COST // 8} * {steps} : 0"
        # Rows that other stores walk should stay in cache, so they keep the tile short.
        is_main = all(store in along for store in stores)
        return f"{'8 * OF_LANES' if is_main else 1}, {_TILE_COST}"

    def _turns(self, clauses: Sequence[Clause], group: Group) -> str:
        lengths = []
        for loop in (c for c in clauses if isinstance(c, Range) and c not in group.shared):
            lengths.append(
                f"(double){self._size(loop.stop)}" if is_fixed(loop) else f"{_RAGGED_LENGTH}.0"
            )
        return " * ".join(lengths) or "1.0"

    def _work(self, statement: Statement, group: Group) -> str:
        """In additions, for one value of each shared index."""
        if isinstance(statement, Sweep):
            inner = " + ".join(self._work(each, group) for each in statement.statements)
            return f"{self._turns([statement.over], group)} * ({inner})"
        assert isinstance(statement, Store)
        is_scalar = group.lanes_of(statement) is None
        return f"{self._turns(statement.clauses, group)} * {self._cost(statement.value, group, is_scalar)}"

    def _cost(self, node: Expr, group: Group, is_scalar: bool) -> str:
        pending, seen = [node], set[Expr]()
        while pending:
            if (part := pending.pop()) not in seen:
                seen.add(part)
                pending += () if isinstance(part, Reduce) else children_of(part)
        own = sum(
            4
            if isinstance(p, Apply) and p.name in COSTLY
            else 0.25
            if isinstance(p, Apply)
            else isinstance(p, Element) / 2
            for p in seen
        )
        reductions = sorted(
            f"{self._turns(p.clauses, group)} * {self._cost(p.value, group, False)}"
            for p in seen
            if isinstance(p, Reduce)
        )
        return f"({' + '.join([str((own + 0.5) * (8 if is_scalar else 1)), *reductions])})"

    def _add_contracted(self, part: Contracted) -> None:
        sizes = [self._contraction(each) for each in part.contractions]
        suits = " && ".join(f"of_suits_gemm({each})" for each in sizes)
        plan = [self._temporary(array, True) for array in part.temporaries]
        run = []
        for each, size in zip(part.contractions, sizes, strict=True):
            name = self._names.new(f"factor_{len(self.factors) + 1}")
            self.factors.append(Printer(self._names, self._arrays).factor(name, each))
            planned, filled = self._stage(alone(each.left, self._arrays))
            left, product = (
                f"frame->{self._names.of('array', n)}"
                for n in (each.left.target.name, each.product)
            )
            plan += [*planned, f"of_want_gemm_scratch(call, {size});"]
            way = str(lines_are_columns(each)).lower()
            run += [
                *filled,
                f"of_contract(&call->context, {size}, {product}, {left}, {name}, {way}, frame);",
            ]
        planned, epilogue = self._stage(alone(part.epilogue, self._arrays))
        plain, loops = self._stage(alone(part.whole, self._arrays))
        self.plan += [*plain, f"if ({suits}) {{", *(INDENT + line for line in plan + planned), "}"]
        suits = " && ".join([suits, *(self._below(*condition) for condition in part.conditions)])
        self.run += [
            f"if ({suits}) {{",
            *(INDENT + line for line in run + epilogue),
            "} else {",
            INDENT + loops[0],
            "}",
        ]

    def _contraction(self, each: Contraction) -> str:
        counts = (
            f"of_count_of(call, {_listed([self._size(loop.stop) for loop in loops])})"
            for loops in (each.batch, each.rows, each.columns, each.depth)
        )
        name = self._names.new(f"contraction_{len(self.factors) + 1}")
        self.fields.append(f"of_contraction {name}")
        self.plan.append(f"frame->{name} = (of_contraction){{{', '.join(counts)}}};")
        return f"frame->{name}"


def _listed(items: Sequence[str]) -> str:
    return f"OF_INTS({', '.join(items)})" if items else "OF_NO_INTS"
