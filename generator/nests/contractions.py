"""Finds the sums that are matrix products: of two factors, each of which lacks an index."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from opforge.core.estimates import ANYTHING, estimate_of, whole_tensor
from opforge.core.expr import Apply, Clause, Element, Expr, Index, Number, Range, Reduce, Uniform
from opforge.core.nest import (
    ZERO,
    Array,
    Store,
    elements_in,
    free_indices,
    in_range,
    is_inside,
    is_integer,
    unused_name,
    with_elements,
)

Size = Number | Uniform
# The largest magnitude that an integer can have.
Largest = Callable[[Expr], int]
_EXACT = 2**24  # float32 holds every integer up to this
_FEWEST_TERMS = 64
_KEY = "chosen matrix"  # no name in a registry has a space


@dataclass(frozen=True)
class Grouping:
    """Data picks each row's right factor, as a router picks an expert. The one loop of the batch
    then runs over those choices, and the rows are sorted by them."""

    keys: Store  # fills a temporary with each row's choice
    # The temporaries for the sorted rows' numbers, each choice's count, and the sorted matrices.
    scratch: tuple[str, ...]


@dataclass(frozen=True)
class Contraction:
    """product[batch, rows, columns] = SUM(left[batch, rows, depth] * right for depth)"""

    batch: tuple[Range, ...]
    rows: tuple[Range, ...]
    columns: tuple[Range, ...]
    depth: tuple[Range, ...]
    left: Store  # fills the left factor's temporary
    right: Expr
    product: str
    # Integers are multiplied as reals, this many terms at a time, into the temporary `partial`.
    exact_terms: int = 0
    partial: str = ""
    grouping: Grouping | None = None
    gives_reals: bool = False  # the sum is only used as a real, which `partial` ends up holding


@dataclass(frozen=True)
class Contracted:
    """A store as matrix products and then an epilogue, for the calls that are large enough."""

    whole: Store
    contractions: tuple[Contraction, ...]
    epilogue: Store
    temporaries: tuple[Array, ...]
    # Estimates that must lie below these sizes, as a product is also made where a guard is false.
    conditions: tuple[tuple[Expr, Size], ...]


def contracted(
    store: Store, arrays: Mapping[str, Array], largest: Largest | None = None
) -> Contracted | None:
    """With `largest`, sums of small integers and grouped products are found too."""
    loops = [clause for clause in store.clauses if _is_whole(clause)]
    if len(loops) < len(store.clauses) or any(
        e.name == store.target.name for e in elements_in(store.value)
    ):
        return None
    finder = _Finder(store, arrays, largest)
    value = finder.replaced(store.value, is_guarded=False)
    if not finder.contractions:
        return None
    temporaries = finder.temporaries
    if (
        isinstance(value, Element)
        and value.subscripts == store.target.subscripts
        and not store.combine
    ):
        temporaries[value.name] = replace(temporaries[value.name], home=store.target.name)
    return Contracted(
        store,
        tuple(finder.contractions),
        replace(store, value=value),
        tuple(temporaries.values()),
        tuple(dict.fromkeys(finder.conditions)),
    )


class _Finder:
    def __init__(self, store: Store, arrays: Mapping[str, Array], largest: Largest | None) -> None:
        self._store, self._arrays, self._largest = store, arrays, largest
        self._products: dict[Expr, Expr] = {}
        self.contractions: list[Contraction] = []
        self.temporaries: dict[str, Array] = {}
        self.conditions: list[tuple[Expr, Size]] = []

    def replaced(self, node: Expr, is_guarded: bool) -> Expr:
        match node:
            case Reduce("sum", clauses) if all(map(_is_whole, clauses)):
                if node not in self._products and (product := self._product(node, is_guarded)):
                    self._products[node] = product
                return self._products.get(node, node)
            case Apply("real", (Reduce("sum", clauses) as total,)) if all(map(_is_whole, clauses)):
                if node not in self._products and (
                    product := self._product(total, is_guarded, gives_reals=True)
                ):
                    self._products[node] = product
                return self._products.get(node, node)
            case Apply(name, (first, *rest)):
                is_lazy = is_guarded or name in ("select", "and", "or")
                others = (self.replaced(arg, is_lazy) for arg in rest)
                return replace(node, args=(self.replaced(first, is_guarded), *others))
        return node

    def _product(self, node: Reduce, is_guarded: bool, gives_reals: bool = False) -> Expr | None:
        factors = list(self._factors(node.value))
        outer = [each for each in self._store.ranges if each.index in free_indices(node)]
        depth = tuple(clause for clause in node.clauses if isinstance(clause, Range))
        for seed in reversed(outer):
            right = [factor for factor in factors if seed.index in free_indices(factor)]
            left = [factor for factor in factors if seed.index not in free_indices(factor)]
            in_left, in_right = (free_indices(Apply("mul", tuple(side))) for side in (left, right))
            rows = tuple(each for each in outer if each.index not in in_right)
            columns = tuple(each for each in outer if each.index not in in_left)
            if rows and all(each.index in in_left & in_right for each in depth):
                break
        else:
            may_group = self._largest and not (is_guarded or node.is_integer)
            return self._grouped(factors, outer, depth) if may_group else None
        source, other, exact_terms = _multiplied(left), _multiplied(right), 0
        if node.is_integer:
            if self._largest:
                exact_terms = (
                    _EXACT // max(self._largest(source), 1) // max(self._largest(other), 1)
                )
            exact_terms -= exact_terms % _FEWEST_TERMS  # so that each stretch starts a word
            if not exact_terms:
                return None
            source, other = Apply("real", (source,)), Apply("real", (other,))
        if is_guarded and not self._add_conditions(node, (*outer, *depth)):
            return None
        batch = tuple(each for each in outer if each not in rows + columns)
        fill = self._left(source, batch + rows + depth)
        product = self._temporary("product", batch + rows + columns, node.is_integer)
        whole = Contraction(batch, rows, columns, depth, fill, other, product.name, exact_terms)
        if exact_terms:
            partial = self._temporary("partial", batch + rows + columns)
            whole = replace(whole, partial=partial.name, gives_reals=gives_reals)
            product = partial if gives_reals else product
        self.contractions.append(whole)
        return product

    def _grouped(
        self, factors: Sequence[Expr], outer: Sequence[Range], depth: tuple[Range, ...]
    ) -> Expr | None:
        inner = {each.index for each in depth}
        for element in elements_in(*factors):
            shape = self._arrays[element.name].shape
            for key, size in zip(element.subscripts, shape, strict=True):
                keyed = [_with_key(factor, key) for factor in factors]
                right = [factor for factor in keyed if _KEY in free_indices(factor)]
                left = [factor for factor in keyed if _KEY not in free_indices(factor)]
                if not (left and elements_in(key)) or _is_read_lazily(element, shape, factors):
                    continue
                source, other = _multiplied(left), _multiplied(right)
                columns = tuple(each for each in outer if each.index in free_indices(other))
                rows = tuple(each for each in outer if each not in columns)
                in_rows = {each.index for each in rows}
                is_apart = free_indices(key) <= in_rows and free_indices(source) <= in_rows | inner
                if rows and columns and is_apart and inner <= free_indices(other):
                    choices = Range(_KEY, ZERO, size)
                    return self._add_grouped(key, choices, (rows, columns, depth), source, other)
        return None

    def _add_grouped(
        self, key: Expr, choices: Range, loops: Sequence[tuple[Range, ...]], left: Expr, right: Expr
    ) -> Expr:
        rows, columns, depth = loops
        fill, product = self._left(left, rows + depth), self._temporary("product", rows + columns)
        keys = Store(self._temporary("keys", rows, True), key, rows)
        scratch = (
            self._temporary("order", rows, True).name,
            self._temporary("counts", [choices], True).name,
            self._temporary("sorted_left", rows + depth).name,
            self._temporary("sorted_product", rows + columns).name,
        )
        whole = Contraction((choices,), rows, columns, depth, fill, right, product.name)
        self.contractions.append(replace(whole, grouping=Grouping(keys, scratch)))
        return product

    def _left(self, source: Expr, loops: tuple[Range, ...]) -> Store:
        held = self._temporary("left", loops)
        if isinstance(source, Element) and source.subscripts == held.subscripts:
            self.temporaries[held.name] = replace(self.temporaries[held.name], home=source.name)
        return Store(held, source, loops)

    def _factors(self, node: Expr) -> Iterator[Expr]:
        match node:
            case Apply("mul", args):
                for arg in args:
                    yield from self._factors(arg)
            case Apply("real", (Apply("mul", args) as product,)) if (
                self._largest and self._largest(product) <= _EXACT
            ):
                yield from self._factors(Apply("mul", tuple(Apply("real", (a,)) for a in args)))
            case _:
                yield node

    def _add_conditions(self, node: Reduce, loops: Sequence[Range]) -> bool:
        """False if nothing short of the guard shows that the factors are read in range."""
        conditions = []
        for element in elements_in(node.value):
            array = self._arrays[element.name]
            for dim, subscript in enumerate(element.subscripts):
                if not is_inside(array, dim, subscript, loops):
                    conditions.append(
                        (estimate_of(subscript, loops, self._contents), array.shape[dim])
                    )
            if array.is_optional and not element.subscripts:
                return False
        self.conditions += conditions
        return all(estimate != ANYTHING for estimate, _ in conditions)

    def _contents(self, element: Element) -> Expr:
        return whole_tensor(element) if self._arrays[element.name].root else ANYTHING

    def _temporary(self, role: str, loops: Sequence[Range], of_integers: bool = False) -> Element:
        name = unused_name(f"{self._store.target.name}_{role}", {*self._arrays, *self.temporaries})
        shape = tuple(each.stop for each in loops if isinstance(each.stop, Size))
        self.temporaries[name] = Array(name, shape, of_integers)
        return Element(name, tuple(Index(each.index) for each in loops), of_integers)


def _with_key(node: Expr, key: Expr) -> Expr:
    if node == key:
        return Index(_KEY)
    if isinstance(node, Element):
        return replace(node, subscripts=tuple(_with_key(each, key) for each in node.subscripts))
    if isinstance(node, Apply):
        return replace(node, args=tuple(_with_key(each, key) for each in node.args))
    return node


def _is_read_lazily(element: Element, shape: Sequence[Size], factors: Sequence[Expr]) -> bool:
    """Whether its subscripts were perhaps not checked for every row. A guard that only keeps a
    subscript in range does not count."""
    guards: list[Clause] = []

    def note(seen: Element, clauses: tuple[Clause, ...]) -> Expr:
        guards.extend(clauses if seen == element else ())
        return seen

    for factor in factors:
        with_elements(factor, (), note)
    ranges = list(map(in_range, element.subscripts, shape))
    return not all(guard in ranges for guard in guards)


def _is_whole(clause: Clause) -> bool:
    return isinstance(clause, Range) and clause.start == ZERO and isinstance(clause.stop, Size)


def _multiplied(factors: Sequence[Expr]) -> Expr:
    return functools.reduce(lambda a, b: Apply("mul", (a, b), is_integer(a)), factors)
