"""`--to c`: the C library, with a CMake project, a self-test and a README."""

from __future__ import annotations

from .. import Note, Project
from ..rendering import FOLDER, render
from ..selection import Selection
from .selftest import suite_of
from .sources import c_sources

_SPARE_RESULTS = 16  # a call that is refused may plan more results than any valid one


def export(selection: Selection, note: Note) -> Project:
    sources = c_sources(selection, note)
    suites = [suite_of(selection, each) for each in sources.exported]
    for op, suite in zip(sources.ops, suites, strict=True):
        if suite.gap:
            note(f"the self-test does not check the values of {op.schema.short_name}: {suite.gap}")
    results = max((len(case.results) for suite in suites for case in suite.cases), default=0)
    context = {"sources": sources, "suites": suites, "tuned": selection.tuned}
    dtypes = [selection.main_dtypes(op) for op in sources.ops]
    files = {
        **sources.files,
        "CMakeLists.txt": render("c/CMakeLists.txt.j2", **context),
        "README.md": render("c/README.md.j2", dtypes=dtypes, **context),
        "test/selftest.c": (FOLDER / "c" / "selftest.c").read_bytes(),
        "test/cases.h": render(
            "c/cases.h.j2",
            library=sources.library,
            suites=suites,
            most_results=results + _SPARE_RESULTS,
        ),
    }
    return Project(files)
