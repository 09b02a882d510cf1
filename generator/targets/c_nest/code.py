"""Puts a nest's C together: its functions, and the code that plans and runs them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from opforge.core.nest import Check, Nest, Store, Sweep, free_indices, leaves_of, stores_of

from ...nests.contractions import Contracted, Contraction
from ...rules.printing import INDENT
from .factors import format_of, matrices_of
from .frame import Frame, listed, truth
from .functions import Function, Printer
from .groups import Group, alone, grouped, owned_dim
from .lanes import lines_are_columns
from .layouts import Layout, laid_out, shared_dims
from .words import with_words
from .work import turns, work_of

_TILE_WORK = 16384  # in additions: a few microseconds, and an amount of data that stays in cache
_LONG_TILE_WORK = 2**24  # of a scatter whose outermost loop starts again in each tile
_STEP_WORK = 8192  # of one step of a scan in a tile, so that its states stay in the first cache


class NestCode:
    def __init__(self, nest: Nest) -> None:
        arrays = dict(nest.by_name)
        parts = [*grouped(nest.validation, arrays), *grouped(with_words(nest), arrays)]
        for each in (part for part in parts if isinstance(part, Contracted)):
            arrays |= {array.name: array for array in each.temporaries}
        self.frame = Frame(nest, arrays)
        self.rank = max(1, *(len(array.shape) for array in arrays.values()))
        self.checks: list[Function] = []
        self.stages: list[Function] = []
        self.factors: list[Function] = []
        private = _private_temporaries(nest, parts)
        taken = {name for names in private for name in names}
        shared = [a for a in nest.arrays if a.tensor is None and a.name not in taken]
        self.plan = [self.frame.temporary(array, is_dense=False) for array in shared]
        self.run: list[str] = []
        for part, own in zip(parts, private, strict=True):
            if isinstance(part, Contracted):
                self._add_contracted(part)
            elif part.has_checks:
                self._add_checks(part)
            else:
                self.run.append(self._stage(laid_out(part, arrays, own), self.plan))

    def _add_checks(self, group: Group) -> None:
        name = self.frame.names.new(f"check_{len(self.checks) + 1}")
        self.checks.append(
            Printer(self.frame.names, Layout(group, self.frame.arrays, ())).checks(name)
        )
        checks = [each for each in leaves_of(group.statements) if isinstance(each, Check)]
        if not stores_of(group.statements):
            self.run += self.frame.new_spans(check.estimate for check in checks)
        proof = " && ".join(self.frame.is_below(check.estimate, check.size) for check in checks)
        excuse = "" if stores_of(group.statements) else f"!({proof}) && "
        self.run.append(f"if ({excuse}!{name}(frame, call)) return;")

    def _stage(self, layout: Layout, plan: list[str]) -> str:
        """Adds the lines that plan it, and gives the one that runs it."""
        frame, group = self.frame, layout.group
        name = frame.add("of_tiling", f"stage_{len(self.stages) + 1}")
        buffers = {
            each.name: frame.add("const of_tensor *", f"{each.name}_buffer")
            for each in layout.buffered
        }
        self.stages.append(Printer(frame.names, layout).stage(name, buffers))
        sizes = frame.sizes([each.stop for each in group.shared])
        sizing = f"{sizes}, {work_of(group, frame)}, {self._block(layout)}"
        plan.append(f"frame->{name} = of_tiling_of(call, {sizing});")
        if owned_dim(group) is not None:
            plan.append(f"of_add_owners(&frame->{name}, call->context.threads);")
        for array in (layout.arrays[each] for each in layout.private if layout.arrays[each].shape):
            shape = [frame.size(size) for size in array.shape]
            for index, dim in shared_dims(group, array.name).items():
                shape[dim] = f"frame->{name}.block" if index == group.shared[-1].index else "1"
            made = f"of_workers_temporary(call, {frame.memory(array)}, {listed(shape)})"
            plan.append(f"{frame.array(array.name)} = {made};")
        for each in layout.buffered:
            memory, dim = frame.memory(layout.arrays[each.name]), each.dims[group.shared[-1].index]
            dims = f"{sum(1 << d for d in each.dims.values()):#x}, {dim}, frame->{name}.block"
            made = f"of_tile_buffer(call, {memory}, {frame.array(each.name)}, {dims})"
            plan.append(f"frame->{buffers[each.name]} = {made};")
        return f"of_run_tiles(&call->context, &frame->{name}, {name}, frame);"

    def _block(self, layout: Layout) -> str:
        """What a tile's length is a multiple of, and how much work a tile should be."""
        group = layout.group
        tiled = group.shared[-1].index if group.shared else None
        sweeps = [each for each in group.statements if isinstance(each, Sweep)]
        are_along = [
            group.lanes_of(store) == tiled for store in stores_of(sweeps or group.statements)
        ]
        first = group.statements[0]
        if (
            tiled
            and isinstance(first, Store)
            and first.collides
            and first.ranges[0] not in group.shared
        ):
            return f"1, {_LONG_TILE_WORK}"
        if not (sweeps and tiled):
            # Rows that other stores walk should stay in cache, so they keep the tile short.
            return f"{'8 * OF_LANES' if tiled and all(are_along) else 1}, {_TILE_WORK}"
        work = " * ".join([str(_STEP_WORK), *turns([sweeps[0].over], group, self.frame)])
        # A buffer that holds every step should stay in cache too.
        long = [each for each in layout.buffered if _has_steps(layout, each.name, sweeps[0])]
        tests = [
            f"of_is_dense_along({self.frame.array(b.name)}, OF_COMPUTE, {b.dims[tiled]})"
            for b in long
        ]
        work = f"{' && '.join(tests)} ? {work} : 0" if tests else work
        return f"{'2 * OF_LANES' if any(are_along) else 1}, {work}"

    def _add_contracted(self, part: Contracted) -> None:
        frame = self.frame
        plan = [frame.temporary(array, is_dense=True) for array in part.temporaries]
        tests, run = list[str](), list[str]()
        for each in part.contractions:
            sizes, kind = self._contraction(each), "grouped_gemm" if each.grouping else "gemm"
            tests.append(f"of_suits_{kind}({sizes})")
            plan.append(f"of_want_{kind}_scratch(call, {sizes});")
            run += [self._alone(each.left, plan), *self._multiplied(each, sizes, plan)]
        # With another loop empty, no subscript of the factors has been checked.
        used = {loop for c in part.contractions for loop in (*c.batch, *c.rows, *c.columns)}
        tests += [f"{frame.size(loop.stop)} > 0" for loop in part.whole.ranges if loop not in used]
        run.append(self._alone(part.epilogue, plan))
        loops = INDENT + self._alone(part.whole, self.plan)
        self.plan += [f"if ({' && '.join(tests)}) {{", *_indented(plan), "}"]
        tests += [frame.is_below(*condition) for condition in part.conditions]
        self.run += [f"if ({' && '.join(tests)}) {{", *_indented(run), "} else {", loops, "}"]

    def _multiplied(self, each: Contraction, sizes: str, plan: list[str]) -> list[str]:
        frame = self.frame
        name = frame.names.new(f"factor_{len(self.factors) + 1}")
        printer = Printer(frame.names, Layout(Group(()), frame.arrays, ()))
        self.factors.append(printer.factor(name, each))
        left, product = frame.array(each.left.target.name), frame.array(each.product)
        right = f"(of_right){{{name}, frame, {truth(lines_are_columns(each))}, 0}}"
        start = f"&call->context, {sizes}, {left}, {right}"
        if each.grouping:
            keys = each.grouping.keys
            sorting = ", ".join(map(frame.array, (keys.target.name, *each.grouping.scratch)))
            call = f"of_contract_groups({start}, {product}, (of_grouping){{{sorting}}});"
            return [self._alone(keys, plan), call]
        results = f"{frame.array(each.partial)}, {product}" if each.partial else f"{product}, NULL"
        return [f"of_contract({start}, {results}, {truth(each.gives_reals)});"]

    def _alone(self, store: Store, plan: list[str]) -> str:
        return self._stage(Layout(alone(store, self.frame.arrays), self.frame.arrays, ()), plan)

    def _contraction(self, each: Contraction) -> str:
        name = self.frame.add("of_contraction", "contraction")
        counts = (
            f"of_count_of(call, {self.frame.sizes([loop.stop for loop in loops])})"
            for loops in (each.batch, each.rows, each.columns, each.depth)
        )
        narrow = format_of(each, self.frame), matrices_of(each, self.frame)
        fields = ", ".join([*counts, str(each.exact_terms), *narrow])
        self.plan.append(f"frame->{name} = (of_contraction){{{fields}}};")
        return f"frame->{name}"


def _private_temporaries(nest: Nest, parts: Sequence[Group | Contracted]) -> list[list[str]]:
    """For each part, those that nothing else uses."""
    groups = [part if isinstance(part, Group) else Group((part.whole,)) for part in parts]
    used = [{element.name for element in group.elements} for group in groups]
    users = Counter(name for names in used for name in names)
    lone = [a.name for a in nest.arrays if a.tensor is None and users[a.name] == 1]
    return [
        [name for name in lone if name in names and isinstance(part, Group) and not part.has_checks]
        for part, names in zip(parts, used, strict=True)
    ]


def _has_steps(layout: Layout, name: str, sweep: Sweep) -> bool:
    elements = (element for element in layout.group.elements if element.name == name)
    return any(sweep.over.index in free_indices(element) for element in elements)


def _indented(lines: Sequence[str]) -> list[str]:
    return [INDENT + line for line in lines]
