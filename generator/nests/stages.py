"""Cuts a nest into passes. Each statement has one that serves any call, and may have other ways
that keep more invocations busy. The shader's template and its launcher both work from this."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from opforge.core.expr import Element, Index, Number, Range, Uniform
from opforge.core.nest import Array, Nest, Statement, Store, Sweep, stores_of, unused_name

from . import rewrites
from .checks import without_checks, without_dead_stores
from .contractions import Contracted, Contraction, contracted
from .independence import parallel_loops, shared_loops
from .passes import Pass


@dataclass(frozen=True)
class Product:
    """Passes make its two factors, which the tiled GEMM multiplies."""

    contraction: Contraction
    left: Pass
    right: Pass
    is_right_turned: bool  # its depth comes before its columns


@dataclass(frozen=True)
class Stage:
    whole: Pass
    in_parts: tuple[Pass, ...] = ()  # parts of each reduction, and then the store
    claimed: tuple[Pass, ...] = ()  # which write comes last at each place, and then the store
    steps: tuple[Stage, ...] = ()  # one turn of a sweep, whose loop is then the host's
    contracted: Contracted | None = None
    products: tuple[Product, ...] = ()
    epilogue: Pass | None = None


class Stages:
    def __init__(self, nest: Nest) -> None:
        self.arrays = dict(nest.by_name)
        self.passes: list[Pass] = []
        taken = {name for name, _ in (*nest.uniforms, *nest.flags)}
        # What the host chooses: the parts of a reduction, and the turn of a sweep.
        self.parts = Uniform(unused_name("parts", taken | {""}), True)
        self.turn = Uniform(unused_name("turn", taken | {""}), True)
        ahead = [without_checks(each) for each in nest.validation if stores_of([each])]
        needed = without_dead_stores([*ahead, *nest.statements], self.arrays)
        self.stages = [stage for statement in needed for stage in self._stages(statement)]

    def _stages(self, statement: Statement) -> list[Stage]:
        if isinstance(statement, Sweep):
            return [self._sweep(statement)]
        assert isinstance(statement, Store)
        store = rewrites.as_reduction(statement, self.arrays)
        return [self._stage(each) for each in rewrites.hoisted(store, self._temporary)]

    def _stage(self, store: Store) -> Stage:
        stage = Stage(self._pass(store))
        if not store.collides:
            stage = replace(stage, in_parts=self._in_parts(store))
        elif not store.combine:
            stage = replace(stage, claimed=self._claimed(store))
        if found := contracted(store, self.arrays):
            self.arrays |= {array.name: array for array in found.temporaries}
            products = tuple(map(self._product, found.contractions))
            epilogue = self._pass(found.epilogue)
            stage = replace(stage, contracted=found, products=products, epilogue=epilogue)
        return stage

    def _sweep(self, sweep: Sweep) -> Stage:
        grid, index = shared_loops([sweep], self.arrays), Index(sweep.over.index)
        stores = [rewrites.as_reduction(s, self.arrays, [sweep.over]) for s in stores_of([sweep])]
        inside = [rewrites.at_turn(store, sweep, index) for store in stores]
        whole = self._added(grid, inside, sweep.over)
        outside = [rewrites.at_turn(store, sweep, self.turn) for store in stores]
        return Stage(whole, steps=tuple(step for store in outside for step in self._stages(store)))

    def _in_parts(self, store: Store) -> tuple[Pass, ...]:
        if parallel_loops(store) != store.ranges:
            return ()
        partial, rest = rewrites.in_parts(store, self.parts, self._temporary)
        return tuple(map(self._pass, (*partial, rest))) if partial else ()

    def _claimed(self, store: Store) -> tuple[Pass, ...]:
        grid = parallel_loops(store)
        others = (each for each in store.ranges if each not in grid)
        racing = list(itertools.takewhile(rewrites.is_whole, others))
        if not racing:
            return ()
        shape = self.arrays[store.target.name].shape
        claim, write = rewrites.claimed(store, racing, shape, self._temporary)
        loops = [each for each in store.ranges if each in grid + racing]
        kept = [each for each in loops if each in claim.clauses]
        return self._added(kept, [claim], is_atomic=True), self._added(loops, [write])

    def _product(self, product: Contraction) -> Product:
        """The right factor keeps the order of dims that it has, in case it needs no copy."""
        right = product.right
        turned = product.batch + product.depth + product.columns
        is_turned = isinstance(right, Element) and right.subscripts == _indices(turned)
        loops = turned if is_turned else product.batch + product.columns + product.depth
        name = self._temporary(f"{product.product}_right", rewrites.shape_of(loops), False)
        if isinstance(right, Element) and right.subscripts == _indices(loops):
            self.arrays[name] = replace(self.arrays[name], home=right.name)
        fill = Store(Element(name, _indices(loops)), right, loops)
        return Product(product, self._pass(product.left), self._pass(fill), is_turned)

    def _temporary(self, hint: str, shape: Sequence[Number | Uniform], is_integer: bool) -> str:
        name = unused_name(hint, set(self.arrays))
        self.arrays[name] = Array(name, tuple(shape), is_integer)
        return name

    def _pass(self, store: Store) -> Pass:
        grid = sorted(parallel_loops(store), key=lambda each: store.distinct[each.index])
        return self._added(grid, [store])

    def _added(
        self,
        grid: Sequence[Range],
        stores: Sequence[Store],
        over: Range | None = None,
        is_atomic: bool = False,
    ) -> Pass:
        inner = tuple(
            replace(store, clauses=tuple(each for each in store.clauses if each not in grid))
            for store in stores
        )
        self.passes.append(Pass(len(self.passes), tuple(grid), inner, self.arrays, over, is_atomic))
        return self.passes[-1]


_last: list[tuple[Nest, Stages]] = []


def stages_of(nest: Nest) -> Stages:
    """The targets of one op share them."""
    found = next((stages for known, stages in _last if known is nest), None) or Stages(nest)
    _last[:] = [(nest, found)]
    return found


def _indices(loops: Sequence[Range]) -> tuple[Index, ...]:
    return tuple(Index(each.index) for each in loops)
