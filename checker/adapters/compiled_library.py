"""Finds an op's entry points in a user's C file or shared library."""

from __future__ import annotations

import ctypes
import hashlib
import re
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opforge.core.errors import BadInput
from opforge.core.op import OpDef
from opforge.core.spelling import option
from opforge.core.system import cache
from opforge.core.system.settings import cache_subfolder
from opforge.generator.c_interface import (
    DEFAULT_NAME,
    interface_of,
    namespace_problem,
    public_header,
)
from opforge.generator.model import identifier_of
from opforge.runner.backends.cpu.backend import TUNED_FLAGS
from opforge.runner.backends.cpu.build import C_FOLDER
from opforge.runner.backends.cpu.toolchain import cpu_identity, find_compiler, native_flags
from opforge.runner.catalog import load_catalog

_RUN = re.compile(rb"\b[A-Za-z_]\w{0,300}_run(?=\0|\s*\()")
_EXPORTED_HEADER = re.compile(r'^\s*#\s*include\s*["<](\w+)_ops\.h[">]', re.MULTILINE)
_ERROR_LINES = 30


@dataclass(frozen=True)
class EntryPoints:
    run: Any
    plan: Any | None


def locate(word: str) -> Path:
    path = Path(word).expanduser()
    if not path.is_file():
        raise BadInput(f"{option('impl')} {word}: there is no such file")
    return path.absolute()


def implemented(word: str, ops: Iterable[OpDef]) -> list[OpDef]:
    """Those for which the file seems to have a `run`. Nothing is compiled or loaded."""
    names = _run_names(locate(word))
    found = [op for op in ops if _names_for(op, names)]
    if not found:
        raise BadInput(f"{word} has no function <namespace>_<op>_run for any known op")
    return found


def entry_points(word: str, op: OpDef) -> EntryPoints:
    path = locate(word)
    binary = _compiled(word, path, op) if path.suffix == ".c" else path
    try:
        library = ctypes.CDLL(str(binary))
    except OSError as error:
        cause = str(error).removeprefix(f"{binary}: ")
        raise BadInput(f"cannot load {word}: {cause}") from None
    defined = {name for name in _run_names(binary) if hasattr(library, name)}
    found = _names_for(op, defined)
    if len(found) > 1:
        raise BadInput(f"{word} has {' and '.join(found)}; which is {op.schema.short_name}?")
    if not found:
        raise BadInput(_missing(word, binary, op, defined))
    plan = getattr(library, found[0].removesuffix("run") + "plan", None)
    return EntryPoints(library[found[0]], plan)


def _run_names(path: Path) -> set[str]:
    return {name.decode() for name in _RUN.findall(path.read_bytes())}


def _ending(name: str) -> str:
    return f"_{identifier_of(name.partition('::')[2])}_run"


def _names_for(op: OpDef, names: set[str]) -> list[str]:
    """Under its own namespace or any other. `x_view_copy_run` is not `copy` in `x_view`."""
    if f"{op.identifier}_run" in names:
        return [f"{op.identifier}_run"]
    ending = _ending(op.schema.name)
    found = sorted(name for name in names if name[1:].endswith(ending))
    rivals = map(_ending, load_catalog(op.registry).names if found else ())
    longer = tuple(rival for rival in rivals if len(rival) > len(ending))
    return [name for name in found if not name[1:].endswith(longer)]


def _missing(word: str, binary: Path, op: OpDef, defined: set[str]) -> str:
    wanted, contents = f"{op.identifier}_run", binary.read_bytes()
    ending = _ending(op.schema.name).encode()
    if ending + b"PK" in contents:  # how C++ spells the start of its parameters
        hint = '; it has one with a C++ name, so declare it `extern "C"`'
    elif _names_for(op, _run_names(binary)):
        hint = "; it has one that is static or hidden"
    else:
        hint = f"; it has {', '.join(sorted(defined)[:5])}" if defined else ""
    return f"{word} does not export {wanted}, under that or another namespace{hint}"


def _compiled(word: str, source: Path, op: OpDef) -> Path:
    """With the flags of the `cpu` backend. An exported header that does not lie beside the file is
    made afresh, for the namespace in its name."""
    compiler = find_compiler()

    def run(*arguments: str) -> str:
        answer = compiler.run(*TUNED_FLAGS, *native_flags(), *arguments)
        if answer.returncode:
            compiler.version()
            said = "\n".join(answer.stderr.strip().split("\n")[:_ERROR_LINES])
            raise BadInput(f"cannot compile {word}:\n{said}")
        return answer.stdout

    with tempfile.TemporaryDirectory() as folder:
        _write_headers(Path(folder), source, op)
        given = (f"-I{source.parent}", f"-I{folder}", "-fPIC", str(source))
        facts = [compiler.identity(), cpu_identity(), *TUNED_FLAGS, run("-E", "-P", *given)]
        digest = hashlib.sha256("\0".join(facts).encode(errors="replace")).hexdigest()
        strict = "-Werror=implicit-function-declaration", "-Werror=return-type"
        return cache.file(
            cache_subfolder("kernels") / f"impl-{digest[:24]}.so",
            lambda partial: run(*strict, "-shared", *given, "-lm", "-pthread", "-o", str(partial)),
        )


def _write_headers(folder: Path, source: Path, op: OpDef) -> None:
    (folder / "opforge.h").write_bytes((C_FOLDER / "runtime" / "opforge.h").read_bytes())
    for name in _EXPORTED_HEADER.findall(source.read_text(errors="replace")):
        is_default = f"{name}_ops" == DEFAULT_NAME
        if is_default or not namespace_problem(name):
            symbol = identifier_of(
                op.schema.name if is_default else f"{name}::{op.schema.short_name}"
            )
            interface = interface_of(op.schema, symbol, lambda param: param.dtypes)
            (folder / f"{name}_ops.h").write_bytes(public_header(f"{name}_ops", [interface]))
