"""Prints the kernels of a loop nest: one for a pass, and one for a matrix product."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from opforge.core.expr import Apply, Element, Expr, Number, Range
from opforge.core.nest import ONE, Store, step_of

from ...nests.contractions import Contraction
from ...nests.passes import Pass
from ...nests.rewrites import runs_along_rows
from .blocks import BlockPrinter, last_loop, reduces
from .expressions import Code, as_tuple, conjunction, less


class PassPrinter(BlockPrinter):
    """The grid's last index has the columns, and an innermost loop has the lanes. Where a store
    needs two loops in blocks, the outer one has the columns, and the whole grid has the rows."""

    def print(self, each: Pass) -> None:
        loops = [_blocked_loop(store, each.is_atomic) for store in each.stores]
        pairs = zip(each.stores, loops, strict=True)
        self.loops_columns = any(loop and _has_reductions(store) for store, loop in pairs)
        self._enter_grid(each.grid)
        with self.under([each.over] if each.over else []):
            for store, loop in zip(each.stores, loops, strict=True):
                if each.over:  # the last turn or store may have changed what was loaded
                    self.scope = replace(self.scope, known={})
                self._store(store, loop, each)

    def _enter_grid(self, grid: Sequence[Range]) -> None:
        rows, columns = (grid, ()) if self.loops_columns else (grid[:-1], grid[-1:])
        names, shape = self.bind(rows)
        if columns:
            (column,), _ = self.bind(columns)
            self.scope = replace(self.scope, has_columns=True)
            tile = f"of.grid_tile({shape}, {self.size(columns[0].stop)}, ROWS, COLUMNS)"
            self.emit(f"{', '.join([*names, column])} = {tile}")
        elif rows:
            self.emit(f"{_targets(names)} = of.grid_rows({shape}, ROWS)")

    def bind(self, loops: Sequence[Range]) -> tuple[list[str], str]:
        """Variables for indices that are unravelled from one number, and their shape."""
        if not loops:
            return ["_"], "(1,)"
        scope, names = self.scope, [self.names.new(each.index) for each in loops]
        self.scope = replace(
            scope,
            indices={**scope.indices, **{e.index: n for e, n in zip(loops, names, strict=True)}},
            loops=(*scope.loops, *loops),
            ends={**scope.ends, loops[0].index: less(names[0], self.size(loops[0].stop))},
        )
        return names, as_tuple([self.size(each.stop) for each in loops])

    def _store(self, store: Store, blocked: Range | None, each: Pass) -> None:
        axis = "COLUMNS" if _has_reductions(store) else "LANES"
        if blocked and axis == "LANES":
            self.runs_along_rows |= runs_along_rows(store.target, blocked.index)
        with self.under(store.clauses, blocked, axis):
            self.write(store, is_atomic=each.is_atomic)
            # Another thread may be the next to read or write the element.
            if each.over or (store.collides and not each.is_atomic):
                self.emit("tl.debug_barrier()")

    def write(self, store: Store, is_atomic: bool = False) -> None:
        target, value = store.target, store.value
        if store.combine and not is_atomic:
            value = Apply(store.combine, (target, value), target.is_integer)
        text = self.text(value)
        place, bounds = self.place(target)
        mask = conjunction([*self.scope.mask, *bounds])
        action = ("accumulate" if store.combine else "claim") if is_atomic else "store"
        self.emit(f"of.{action}({place}, {text}, {mask})")


class ProductPrinter(PassPrinter):
    """The factors are computed a tile at a time, and so are never stored."""

    def multiply(self, product: Contraction, epilogue: Store) -> None:
        batch, rows, columns = (self.names.new(hint) for hint in ("batch", "rows", "columns"))
        counts = f"{self.count(product.rows)}, {self.count(product.columns)}"
        self.emit(
            f"{batch}, {rows}, {columns} = of.product_tile({counts}, ROWS, COLUMNS, tl.int64)"
        )
        self._unravel(product.batch, batch)
        self.scope = replace(self.scope, ends={})  # no program is past the last matrix
        self._unravel(product.rows, rows)
        self._unravel(product.columns, columns)
        total, outer = self.variable("product", "tl.zeros((ROWS, COLUMNS), REAL)"), self.scope
        first, taken = self.names.new("first"), set(self.names.taken)
        self.emit(f"for {first} in range(0, {self.count(product.depth)}, DEPTH):")
        self.scope = inner = replace(outer, depth=outer.depth + 1)
        depth = self.variable("depth", f"{first} + tl.arange(0, DEPTH).to(tl.int64)")
        sides = []
        for hint, factor, own, axes in (
            ("left", product.left.value, product.rows, "None, :"),
            ("right", product.right, product.columns, ":, None"),
        ):
            self.scope = replace(inner, known={})
            self._unravel(product.depth, f"{depth}[{axes}]")
            mask = [self.scope.ends[loops[0].index] for loops in (own, product.depth)]
            sides.append(self.variable(hint, self._factor(factor, mask)))
        self.emit(f"{total} = of.dot({sides[0]}, {sides[1]}, {total})")
        self.scope, self.names.taken = outer, taken
        self._product = product.product, total
        self.write(epilogue)

    _product = "", ""  # the array that the epilogue reads, and the variable that stands for it

    def name(self, leaf: Expr) -> str:
        is_product = isinstance(leaf, Element) and leaf.name == self._product[0]
        return self._product[1] if is_product else super().name(leaf)

    def count(self, loops: Sequence[Range]) -> str:
        return " * ".join(self.size(each.stop) for each in loops) or "1"

    def _unravel(self, loops: Sequence[Range], flat: str) -> None:
        names, shape = self.bind(loops)
        if len(loops) == 1:
            self.emit(f"{names[0]} = {flat}")
        elif loops:
            self.emit(f"{', '.join(names)} = of.unravel({flat}, {shape})")

    def _factor(self, factor: Expr, mask: list[Code]) -> str:
        """A tensor keeps its dtype, for the tensor cores."""
        if isinstance(factor, Element):
            place, bounds = self.place(factor)
            return f"of.read({place}, {conjunction([*mask, *bounds])})"
        return f"tl.where({conjunction(mask)}, {self.text(factor)}, 0)"


def _has_reductions(store: Store) -> bool:
    return reduces(store.value, *store.target.subscripts, *last_loop(store.clauses)[1])


def _blocked_loop(store: Store, is_atomic: bool) -> Range | None:
    """Its innermost loop, if the turns of that write to different elements."""
    if (loop := last_loop(store.clauses)[0]) is None:
        return None
    steps = (step_of(subscript, loop.index) for subscript in store.target.subscripts)
    return loop if is_atomic or any(step in (ONE, Number(-1, True)) for step in steps) else None


def _targets(names: Sequence[str]) -> str:
    return as_tuple(names) if len(names) == 1 else ", ".join(names)
