"""Chooses the kernels of a loop nest, and prints the function that launches them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from opforge.core.expr import Element, Expr, Flag, Number, Range, Uniform, parts_of
from opforge.core.nest import Array, Store, evaluated_by, is_fixed

from ...model import AnalysedOp
from ...nests.passes import Pass
from ...nests.rewrites import is_whole
from ...nests.stages import Stage, stages_of
from .blocks import reduces
from .expressions import Names, reals_of
from .passes import PassPrinter, ProductPrinter


class KernelCode(NamedTuple):
    name: str
    tensors: list[str]
    numbers: list[str]
    flags: list[str]
    constants: str
    lines: list[str]


class NestCode:
    def __init__(self, op: AnalysedOp) -> None:
        nest = op.kernel.nest
        assert nest is not None
        stages = stages_of(nest)
        self._identifier, self._arrays = op.identifier, stages.arrays
        self._names = Names(f"{op.identifier}_{n + 1}" for n in range(len(stages.passes)))
        own = (*stages.arrays, *(name for name, _ in (*nest.uniforms, *nest.flags)))
        self._shared = {name: self._names.new(name) for name in own}
        nodes = (
            part for each in nest.statements for n in evaluated_by(each) for part in parts_of(n)
        )
        self._reals = reals_of(nodes, otherwise="number")
        self.kernels: list[KernelCode] = []
        self._declared: dict[str, str] = {}  # the launcher's variables, each after those it reads
        self._launches: list[str] = []
        for stage in stages.stages:
            self._stage(stage)
        self.launcher = [
            f"{name} = {text}" for name, text in self._declared.items()
        ] + self._launches

    def _stage(self, stage: Stage) -> None:
        if stage.contracted and _is_one_product(stage):
            self._multiply(stage)
        elif self._may_add_atomically(whole := stage.whole):
            (store,) = whole.stores
            loops = tuple(each for each in store.ranges if is_whole(each))
            rest = tuple(each for each in store.clauses if each not in loops)
            stores = (replace(store, clauses=rest),)
            self._run(replace(whole, grid=(*loops, *whole.grid), stores=stores, is_atomic=True))
        elif stage.claimed:
            claim, write = stage.claimed
            racing = [each for each in write.grid if each not in stage.whole.grid]
            claims = claim.arrays[0]
            shape = self._list(claims.shape)
            points = " * ".join(self._size(each.stop) for each in stage.whole.grid) or "1"
            test = f"nest.pays_to_claim({self._list(e.stop for e in racing)}, {shape}, {points})"
            self._launches.append(f"if {test}:")
            self._launches.append(f"    {self._shared[claims.name]} = nest.zeros({shape})")
            self._run(claim, "    ", made=claims.name)
            self._run(write, "    ", made=claims.name)
            self._launches.append("else:")
            self._run(stage.whole, "    ")
        else:
            self._run(stage.whole)

    def _may_add_atomically(self, each: Pass) -> bool:
        """A scattered sum, such as a histogram. A temporary's dtype always has atomics."""
        store = each.stores[0]
        is_temporary = self._arrays[store.target.name].tensor is None
        return not each.over and store.combine == "add" and bool(store.ranges) and is_temporary

    def _run(self, each: Pass, indent: str = "", made: str = "") -> None:
        store, tests = each.stores[0], []
        if not each.over:
            tests = [self._size(clause) for clause in store.clauses if isinstance(clause, Flag)]
            clauses = tuple(clause for clause in store.clauses if not isinstance(clause, Flag))
            each = replace(each, stores=(replace(store, clauses=clauses),))
        printer = PassPrinter(self._arrays, self._reals, self._shared, self._names)
        printer.print(each)
        name, arguments = self._kernel(printer, "REAL ROWS COLUMNS LANES", made)
        if not each.over and self._copies_home(store):
            tests.append(" is not ".join(self._shared[name] for name in printer.tensors))
        words = [name, self._list(loop.stop for loop in each.grid), arguments]
        for axis, keyword in (("COLUMNS", "loops_columns"), ("LANES", "lanes")):
            if loops := printer.blocked[axis]:
                words.append(f"{keyword}=[{', '.join(dict.fromkeys(map(self._length, loops)))}]")
        words += ["lanes_are_neighbours=True"] * printer.runs_along_rows
        words += ["is_serial=True"] * bool(each.over or (store.collides and not each.is_atomic))
        if tests:
            self._launches.append(f"{indent}if {' and '.join(tests)}:")
        self._launches.append(f"{indent}{'    ' * bool(tests)}nest.run({', '.join(words)})")

    def _multiply(self, stage: Stage) -> None:
        assert stage.contracted is not None
        (product,) = stage.contracted.contractions
        printer = ProductPrinter(self._arrays, self._reals, self._shared, self._names)
        printer.multiply(product, stage.contracted.epilogue)
        counts = [printer.count(loops) for loops in (product.batch, product.rows, product.columns)]
        name, arguments = self._kernel(printer, "REAL ROWS COLUMNS DEPTH")
        words = [name, f"[{', '.join(counts)}]", arguments]
        for side, factor in (("left", product.left.value), ("right", product.right)):
            if isinstance(factor, Element):
                words.append(f"{side}={self._shared[factor.name]}")
        self._launches.append(f"nest.multiply({', '.join(words)})")

    def _kernel(self, printer: PassPrinter, constants: str, made: str = "") -> tuple[str, str]:
        """Adds it, and gives its name and its arguments."""
        numbers = [each for each in printer.numbers if isinstance(each, Uniform)]
        lines = [
            f"    {name} = of.number({name}, {printer.dtype(each.is_integer)})"
            for each in numbers
            for name in [self._shared[each.name]]
        ]
        kernel = KernelCode(
            f"{self._identifier}_{len(self.kernels) + 1}",
            [
                self._shared[n] if n == made else self._array(self._arrays[n])
                for n in printer.tensors
            ],
            [self._size(each) for each in numbers],
            [self._size(each) for each in printer.numbers if isinstance(each, Flag)],
            constants,
            lines + printer.lines,
        )
        self.kernels.append(kernel)
        return kernel.name, f"[{', '.join(kernel.tensors + kernel.numbers + kernel.flags)}]"

    def _array(self, array: Array) -> str:
        name, of_integers = self._shared[array.name], ", of_integers=True" * array.is_integer
        if name in self._declared:
            return name
        if array.tensor is not None:
            text = f"nest.tensor({array.name!r}, {len(array.shape)}{of_integers})"
        else:
            home = f", home={self._array(self._arrays[array.home])}" if array.home else ""
            text = f"nest.temporary({self._list(array.shape)}{of_integers}{home})"
        self._declared[name] = text
        return name

    def _size(self, node: Expr) -> str:
        """A number or a flag, in the launcher."""
        if isinstance(node, Number):
            return str(node.value)
        assert isinstance(node, Uniform | Flag)
        kind = "flag" if isinstance(node, Flag) else "integer" if node.is_integer else "real"
        self._declared.setdefault(self._shared[node.name], f"nest.{kind}({node.name!r})")
        return self._shared[node.name]

    def _list(self, sizes: Iterable[Expr]) -> str:
        return f"[{', '.join(map(self._size, sizes))}]"

    def _length(self, loop: Range) -> str:
        if not is_fixed(loop):
            return "None"
        return f"{self._size(loop.stop)} - {self._size(loop.start)}".removesuffix(" - 0")

    def _copies_home(self, store: Store) -> bool:
        """Whether it only copies between a temporary and its home, which may be one tensor."""
        source, target = store.value, store.target
        if not isinstance(source, Element) or source.subscripts != target.subscripts:
            return False
        homes = self._arrays[source.name].home, self._arrays[target.name].home
        return not store.combine and (homes[0] == target.name or homes[1] == source.name)


def _is_one_product(stage: Stage) -> bool:
    """Whether a program can make a tile of the product, and store what follows from it."""
    assert stage.contracted is not None
    product, *others = stage.contracted.contractions
    epilogue = stage.contracted.epilogue
    loops: Sequence[Range] = product.batch + product.rows + product.columns
    is_plain = not reduces(product.left.value, product.right, *evaluated_by(epilogue))
    fits = set(loops) == set(epilogue.ranges) and bool(product.columns and product.depth)
    return fits and is_plain and not (others or epilogue.collides)
