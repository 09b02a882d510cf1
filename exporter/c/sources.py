"""The C library of a selection: sources that need no include path, and its public header."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

from opforge.core import dtypes
from opforge.core.binding import Arguments
from opforge.core.op import OpDef
from opforge.generator.c_interface import CInterface, interface_of, public_header

from .. import Files, Note
from ..rendering import FOLDER, render
from ..selection import Selection
from .runtime import CONFIG, Runtime, external_names
from .samples import planned_dtypes, valid_calls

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


def c_sources(selection: Selection, note: Note) -> CSources:
    library, runtime = _library_name(selection), Runtime()
    runtime.add_header(FOLDER / "c" / "entry.h")
    files: Files = {}
    exported, kernels, stored = [], [], set[str]()
    for op in selection.ops:
        dtypes_for = functools.partial(selection.dtypes_for, op)
        interface = interface_of(op.schema, selection.symbol_of(op), dtypes_for)
        calls = valid_calls(selection, op)
        stem = f"src/{interface.symbol}"
        runtime.add(op.sources()["c"], f"{stem}.kernel.h")
        kernels.append(_WORDS.sub("", runtime.texts[f"{stem}.kernel.h"]))
        computed, made = planned_dtypes(selection, op, calls)
        builds = _builds(selection, op, kernels[-1], computed)
        if not calls:
            note(f"no call of {op.schema.short_name} could be drawn, so try it in each dtype")
        stored |= _stored_dtypes(interface, kernels[-1], {*builds, *made}, bool(calls))
        exported.append(ExportedOp(op, interface, builds, calls))
        macros = {build: dtypes.macro(build) for build in builds if build != _ANY}
        context = {"interface": interface, "library": library, "macros": macros}
        files[f"{stem}.c"] = render("c/op.c.j2", builds=builds, **context)
        for build in builds:
            files[f"{stem}.{build}.c"] = render(
                "c/build.c.j2", build=build, identifier=op.identifier, **context
            )
    interfaces = [each.interface for each in exported]
    files[f"include/{library}.h"] = public_header(library, interfaces)
    files[CONFIG] = _config(selection, stored, runtime, "".join(kernels))
    files |= {path: text.encode() for path, text in runtime.texts.items()}
    return CSources(files, library, tuple(exported))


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
    names |= {name for name in dtypes.ALL[1:] if dtypes.macro(name) in kernel}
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
