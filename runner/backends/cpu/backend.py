"""The `cpu` and `portable` backends: the generated C, compiled on first use."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import NUMPY_DTYPES, Array, Result
from opforge.core.binding import Arguments, plain_default, plain_dtype
from opforge.core.checks import Plan
from opforge.core.composed import ComposedOp, Steps
from opforge.core.errors import OpError, Unsupported
from opforge.core.graph import Graph
from opforge.core.op import OpDef
from opforge.core.overlap import separated
from opforge.core.schema import Kind, Param
from opforge.core.system.forking import delaying_fork
from opforge.core.system.memory import check_fits
from opforge.core.system.settings import thread_count
from opforge.core.torch_tensors import exchange_parts

from ..base import Backend, Orders, Redrawable, Shortcut
from .build import C_FOLDER, Library, build
from .toolchain import native_flags, python_headers

if TYPE_CHECKING:
    from .composed import ComposedCalls

TUNED_FLAGS = (
    "-std=gnu11",
    "-O2",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-strict-aliasing",
    "-fno-semantic-interposition",
)
PORTABLE_FLAGS = ("-std=c11", "-O1", "-DOF_PORTABLE")
_MOVERS = ("copy", "gather", "scatter")  # families that may have one build for every dtype

Kernel = Callable[..., Any]  # a shortcut, which also takes a list for damage, and `is_separated`

_dispatcher: Any = None
_importing = threading.Lock()
_damage: ContextVar[list[str] | None] = ContextVar("damage", default=None)


class NativeBackend(Backend):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.flags = (*TUNED_FLAGS, *native_flags()) if name == "cpu" else PORTABLE_FLAGS
        self.threads = thread_count() if name == "cpu" else 1
        self.takes_symbols = name == "cpu"
        self._kernels: dict[OpDef, Kernel] = {}
        self._composed: dict[OpDef, ComposedCalls] = {}

    def shortcut(self, op: OpDef) -> Shortcut | None:
        return self._kernels.get(op)

    @contextlib.contextmanager
    def guarding(self) -> Iterator[list[str]]:
        """Meanwhile `run` poisons and guards results and scratch, and lists the stray writes."""
        damage: list[str] = []
        token = _damage.set(damage)
        try:
            yield damage
        finally:
            _damage.reset(token)

    def prepare(self, program: Graph) -> Redrawable:
        from .prepared import PreparedProgram

        return PreparedProgram(program, self) if self.name == "cpu" else super().prepare(program)

    def explain(self, program: Graph) -> list[str]:
        from .prepared import explained

        return explained(program, self) if self.name == "cpu" else []

    def run(self, op: OpDef, arguments: Arguments) -> Result:
        damage = _damage.get()
        if op in self._kernels:
            quick: Result = self._kernels[op]((), arguments, damage)
            if quick is not NotImplemented:
                return quick
        stand_ins: list[tuple[Array, Array]] = []
        plain = dict(separated(op.schema, arguments))
        for param in op.schema.params:
            if param.kind in (Kind.TENSOR, Kind.TENSORS):
                plain[param.name] = _native(plain[param.name], stand_ins if param.mutable else [])
        given = (), plain, damage, True
        result = self._kernels[op](*given) if op in self._kernels else NotImplemented
        if result is NotImplemented:
            # The Python checks say which build is needed, and refuse even with no compiler.
            plan = op.run_rules(Plan(checks_subscripts=False), op.described(plain))
            self.require(op)
            if isinstance(op, ComposedOp) and plan.steps:
                result = self._run_composed(op, plan.steps, given)
            elif not returns_early(op, plan):
                result = self._load(op, plan.compute or "float32")(*given)
        for original, stand_in in stand_ins:
            original[...] = stand_in
        returned = op.schema.returned_argument
        final: Result = arguments[returned] if returned else result
        assert final is not NotImplemented, "the Python and the C checks disagree"
        return final

    def _run_composed(self, op: ComposedOp, steps: Steps, given: tuple[Any, ...]) -> Any:
        from .composed import ComposedCalls

        calls = self._composed.get(op) or self._composed.setdefault(op, ComposedCalls(op, self))
        is_fused = calls.is_fused(steps)
        if not is_fused:
            calls.link(steps)
        kernel = self._kernels.get(op) or self._load(op, "float32", calls.library)
        result = NotImplemented if is_fused else kernel(*given)
        while is_fused and result is NotImplemented:  # another thread may take the program first
            calls.add_program(_dispatcher.key_of(kernel, given[1]), given[1])
            result = kernel(*given)
        return result

    def note_orders(
        self, op: OpDef, args: tuple[Any, ...], kwargs: dict[str, Any], orders: Orders
    ) -> None:
        if op not in self._kernels:
            return
        listed = [n for order in orders for n in (len(order or ()), *(order or ()))] * any(orders)
        if listed or not orders:
            _dispatcher.add_copier(self._kernels[op], self._copier)
        if orders:
            _dispatcher.note_order(self._kernels[op], args, kwargs, bytes(listed))

    @functools.cached_property
    def _copier(self) -> int | None:
        library = Library(C_FOLDER / "runtime" / "copy.c", self.flags)
        return ctypes.cast(self.loaded([library])[0][library].of_copy, ctypes.c_void_p).value

    def library(self, source: Path, compute: str | None) -> Library:
        define = f"-DOF_COMPUTE=OF_{(compute or 'float32').upper()}"
        return Library(source, self.flags, (define,))

    @delaying_fork()
    def loaded(self, libraries: Sequence[Library]) -> tuple[dict[Library, ctypes.CDLL], int]:
        """Builds what is missing side by side. Also gives the address of `of_pool_run`."""
        paths = build([_dispatcher_library(), *libraries])
        try:
            dispatcher, *others = (ctypes.CDLL(str(path)) for path in paths)
        except OSError as error:
            raise Unsupported(f"cannot load a compiled kernel: {error}") from None
        pool = ctypes.cast(dispatcher.of_pool_run, ctypes.c_void_p).value or 0
        return dict(zip(libraries, others, strict=True)), pool

    @delaying_fork()
    def _load(self, op: OpDef, compute: str, wanted: Library | None = None) -> Kernel:
        global _dispatcher
        libraries = [wanted or self.library(op.sources()["c"], compute)]
        if _dispatcher is None:
            libraries.insert(0, _dispatcher_library())
        paths = build(libraries)
        try:
            with _importing:
                _dispatcher = _dispatcher or _import_dispatcher(paths[0])
            library = ctypes.CDLL(str(paths[-1]))
        except (ImportError, OSError) as error:
            raise Unsupported(f"cannot load a compiled kernel: {error}") from None
        kernel = self._kernels.setdefault(op, self._new_kernel(op))
        entry_points = (
            ctypes.cast(library[f"{op.identifier}_{stage}"], ctypes.c_void_p).value
            for stage in ("plan", "run")
        )
        _dispatcher.add_build(kernel, dtypes.CODES[compute], *entry_points)
        return kernel

    def _new_kernel(self, op: OpDef) -> Kernel:
        schema = op.schema
        params = tuple(
            (
                sys.intern(param.name),
                plain_default(param),
                list(Kind).index(param.kind),
                _options(param),
            )
            for param in schema.params
        )
        positional = sum(not param.keyword_only for param in schema.params)
        names, returned = [param.name for param in schema.params], schema.returned_argument
        kernel: Kernel = _dispatcher.new_kernel(
            schema.short_name,
            params,
            positional,
            names.index(returned) if returned else -1,
            schema.returns_list,
            schema.shapes_read_data,
            bool(schema.trimmed),
            self.threads,
            self._composed[op].idle if op in self._composed else None,
        )
        return kernel


def returns_early(op: OpDef, plan: Plan) -> bool:
    """Whether the rules leave nothing for a kernel to do."""
    return plan.compute is None and op.schema.family not in _MOVERS


def router(
    routes: dict[str, Any], otherwise: Callable[..., Any], gives_torch: bool
) -> Callable[..., Any]:
    """A C function that takes `call`'s arguments. It needs a kernel to have been loaded."""
    call: Callable[..., Any] = _dispatcher.new_router(routes, otherwise, gives_torch)
    return call


@functools.cache
def meet_torch(torch: Any) -> None:
    """From now on the dispatcher reads PyTorch's tensors itself."""
    if parts := exchange_parts(torch):
        _dispatcher.meet_torch(*parts)


def _options(param: Param) -> int:
    takes = (
        param.optional,
        param.holes,
        param.truths,
        dtypes.COMPLEX[0] in param.dtypes,
        param.mutable,
        param.takes_one_number,
        param.is_seed,
        param.takes_float8,
    )
    return sum(flag << bit for bit, flag in enumerate(takes))


def _native(value: Any, stand_ins: list[tuple[Array, Array]]) -> Any:
    """Kernels need aligned elements in this machine's byte order; other arrays are copied."""
    if isinstance(value, list):
        return [_native(item, stand_ins) for item in value]
    if not isinstance(value, np.ndarray):
        return value
    dtype = NUMPY_DTYPES[value.dtype.name]
    # NumPy aligns a complex number only to one of its parts.
    straddles = dtype.kind == "c" and any(
        n % dtype.itemsize for n in (value.ctypes.data, *value.strides)
    )
    if value.flags.aligned and value.dtype.isnative and not straddles:
        return value if value.dtype.num == dtype.num else value.view(dtype)
    stand_ins.append((value, value.astype(dtype)))
    return stand_ins[-1][1]


def _dispatcher_library() -> Library:
    headers = (f"-I{python_headers()}", f"-I{np.get_include()}")
    versions = f"{sys.version} {np.__version__}"
    return Library(C_FOLDER / "host" / "dispatch.c", ("-std=gnu11", "-O1"), headers, versions)


def _import_dispatcher(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location("opforge_dispatch", path)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    module.configure(tuple(NUMPY_DTYPES), functools.lru_cache(plain_dtype), OpError, check_fits)
    return module
