"""The C library of a selection: sources that need no include path, and its public header."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass

from opforge.core import dtypes
from opforge.core.binding import Arguments
from opforge.core.op import OpDef
from opforge.generator.c_interface import CInterface, interface_of, public_header

from .. import Files, Note
from ..rendering import FOLDER, render
from ..selection import Selection
from .callees import callees_of, computed_by_callees, stored_by_steps
from .runtime import CONFIG, Runtime, external_names
from .samples import plans_near, valid_calls

# Comments and strings, whose words are the user's and must not be taken for code.
_WORDS = re.compile(r'/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.DOTALL)
_ANY = "any"  # the one build of a kernel that only moves data


@dataclass(frozen=True)
class ExportedOp:
    op: OpDef
    interface: CInterface
    builds: tuple[str, ...]  # compute dtypes
    calls: list[Arguments]  # small valid ones


@dataclass(frozen=True)
class CSources:
    files: Files
    library: str
    exported: tuple[ExportedOp, ...]
    # For GCC and Clang. Kernels pass blocks of one type through buffers of another.
    flags: tuple[str, ...] = ("-fno-strict-aliasing", "-fno-math-errno")
    tuned_flags: tuple[str, ...] = ("-ffp-contract=fast", "-fno-trapping-math")

    @property
    def ops(self) -> tuple[OpDef, ...]:
        return tuple(each.op for each in self.exported)

    @property
    def header(self) -> str:
        return f"{self.library}.h"

    @property
    def switch(self) -> str:
        """The macro that is 1 for the tuned code, and 0 for the portable."""
        return f"{self.library.upper()}_TUNED"

    @property
    def compiled(self) -> list[str]:
        return sorted(path for path in self.files if path.endswith(".c"))


def _library_name(selection: Selection) -> str:
    """The suffix keeps a namespace such as `math` or `test` clear of C's headers and of CMake."""
    return selection.name if selection.name.endswith("_ops") else f"{selection.name}_ops"


@dataclass(frozen=True)
class _Kernel:
    """An op's rules and kernel, whether callers see it or only the steps of composed ops do."""

    op: OpDef
    symbol: str
    code: str  # without its comments and strings
    builds: tuple[str, ...]

    @property
    def macros(self) -> dict[str, str]:
        return {build: dtypes.macro(build) for build in self.builds if build != _ANY}


def c_sources(selection: Selection, note: Note) -> CSources:
    library, runtime = _library_name(selection), Runtime()
    runtime.add_header(FOLDER / "c" / "entry.h")
    calls = {op: valid_calls(selection, op) for op in selection.ops}
    plans = {op: plans_near(selection, op, calls[op]) for op in selection.ops}
    for_steps = computed_by_callees(selection, plans)
    kernels: dict[OpDef, _Kernel] = {}
    for op in dict.fromkeys([*selection.ops, *for_steps]):
        symbol = selection.symbol_of(op) if op in calls else f"{library}_step_{op.identifier}"
        runtime.add(op.sources()["c"], f"src/{symbol}.kernel.h")
        code = _WORDS.sub("", runtime.texts[f"src/{symbol}.kernel.h"])
        computed = {plan.compute for plan in plans.get(op, ()) if plan.compute}
        builds = _builds(selection, op, code, computed | for_steps.get(op, set()))
        kernels[op] = _Kernel(op, symbol, code, builds)
    files: Files = {}
    for kernel in kernels.values():
        files |= _kernel_files(kernel, kernels)
    exported, stored = [], set[str]()
    for op in selection.ops:
        kernel, dtypes_for = kernels[op], functools.partial(selection.dtypes_for, op)
        interface = interface_of(op.schema, kernel.symbol, dtypes_for)
        if not calls[op]:
            note(f"no call of {op.schema.short_name} could be drawn, so try it in each dtype")
        made = {result.dtype for plan in plans[op] for result in plan.outputs}
        made |= {*kernel.builds, *stored_by_steps(plans[op])}
        stored |= _stored_dtypes(interface, kernel.code, made, bool(calls[op]))
        exported.append(ExportedOp(op, interface, kernel.builds, calls[op]))
        context = {"interface": interface, "library": library, "macros": kernel.macros}
        files[f"src/{kernel.symbol}.c"] = render("c/op.c.j2", builds=kernel.builds, **context)
    interfaces = [each.interface for each in exported]
    files[f"include/{library}.h"] = public_header(library, interfaces)
    code = "".join(kernel.code for kernel in kernels.values())
    files[CONFIG] = _config(selection, stored, runtime, code)
    files |= {path: text.encode() for path, text in runtime.texts.items()}
    return CSources(files, library, tuple(exported))


def _kernel_files(kernel: _Kernel, kernels: Mapping[OpDef, _Kernel]) -> Files:
    op, stem = kernel.op, f"src/{kernel.symbol}"
    context = {"name": op.schema.name, "symbol": kernel.symbol}
    files = {
        f"{stem}.{build}.c": render(
            "c/build.c.j2", build=build, op=op, macros=kernel.macros, **context
        )
        for build in kernel.builds
    }
    if op.schema.family == "compose":
        callees = [kernels[callee] for callee in callees_of(op)]
        files[f"{stem}.callees.c"] = render("c/callees.c.j2", callees=callees, **context)
    return files


def _builds(selection: Selection, op: OpDef, kernel: str, computed: set[str]) -> tuple[str, ...]:
    if "of_built_for(" not in kernel:
        return (_ANY,)
    if computed:
        return tuple(name for name in dtypes.ALL if name in computed)
    # No call could be drawn, so the op is taken to compute in its tensors' dtypes.
    given = selection.main_dtypes(op) or selection.dtypes_of(op)
    names = {dtypes.compute_dtype(name) for name in given}
    if re.search(r"of_compute_in\(.*, true\);", kernel) and names - set(dtypes.FLOATS):
        names = names & set(dtypes.FLOATS) | {"float32", "float64"}
    return tuple(name for name in dtypes.ALL if name in names) or ("float32",)


def _stored_dtypes(interface: CInterface, kernel: str, made: set[str], is_known: bool) -> set[str]:
    """Those that the op may convert from or to. The portable code leaves out the rest."""
    if not is_known:
        return set(dtypes.ITEM_SIZE)
    names = made | {name for param in interface.params for name in param.exported}
    names |= {name for name in dtypes.CONVERTIBLE[1:] if dtypes.macro(name) in kernel}
    if interface.schema.family != "map":  # others hold sums and positions in any dtype
        return names | set(dtypes.ALL) - set(dtypes.NARROW_FLOATS)
    return names | ({"bool"} if "OF_BOOL, OF_BOOL" in kernel else set())


def _config(selection: Selection, stored: set[str], runtime: Runtime, kernels: str) -> bytes:
    return render(
        "c/config.h.j2",
        library=_library_name(selection),
        prefix=selection.name,
        tuned=selection.tuned,
        dtypes=[dtypes.macro(name) for name in dtypes.ITEM_SIZE if name in stored],
        makes_up=bool(re.search(r"\bof_(positions|at_most|noise)\(|OF_POSITION\b", kernels)),
        externals=external_names(runtime.texts),
    )
