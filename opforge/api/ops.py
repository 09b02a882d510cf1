"""What `opforge.load` returns."""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from opforge.core.binding import Arguments, bind, written_values
from opforge.core.errors import OpError
from opforge.core.seeds import Draws
from opforge.core.system.forking import delaying_fork
from opforge.core.torch_tensors import holds_torch_tensor, mark_written
from opforge.runner.backends import get_backend
from opforge.runner.catalog import Catalog, is_exact
from opforge.runner.frontends.pt2 import is_model
from opforge.runner.out_buffers import require_buffers, run_into

from .routes import Routes, form_of

if TYPE_CHECKING:
    from opforge.core.flow import Flow
    from opforge.core.op import OpDef
    from opforge.runner.runnable import Runnable
    from opforge.runner.runnable_model import RunnableModel

    from . import benchmarking, browsing, checking, exporting, lowering, running, surveying


class _Method:
    """A module's function of the same name, as a method. The module is imported on first use."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, ops: Ops | None, owner: type) -> Any:
        with delaying_fork():
            module = importlib.import_module(f".{self._module}", __package__)
        return getattr(module, self._name).__get__(ops, owner)


class Ops(Catalog):
    """The built-in ops, and those of one registry of the user's."""

    if TYPE_CHECKING:
        run = running.run
        check = checking.check
        bench = benchmarking.bench
        lower = lowering.lower
        export = exporting.export
        survey = surveying.survey
        list_ops = browsing.list_ops
        coverage = browsing.coverage
        show = browsing.show
    else:
        run, check, bench = _Method("running"), _Method("checking"), _Method("benchmarking")
        lower, export, survey = _Method("lowering"), _Method("exporting"), _Method("surveying")
        list_ops, coverage, show = _Method("browsing"), _Method("browsing"), _Method("browsing")

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog.parts, catalog.registry)
        self._routes = Routes(self.call)
        vars(self)["call"] = self._routes.entry

    def call(
        self,
        op: str,
        /,
        *args: Any,
        backend: str = "cpu",
        seed: int | None = None,
        out: Any = None,
        **kwargs: Any,
    ) -> Any:
        """Runs an op, whose arguments are those of its schema.

        `out` is an array, or several, of exactly the result's shape and dtype. `seed` fixes the
        stream of a random op, which otherwise draws a fresh one. An invalid call raises OpError,
        and one that the backend cannot run raises Unsupported.
        """
        return self.routed_call(self._routes, op, args, kwargs, backend, seed, out)[0]

    def routed_call(
        self,
        routes: Routes,
        op: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        backend: str,
        seed: int | None,
        out: Any,
    ) -> tuple[Any, OpDef, Arguments]:
        """`call`, which tells `routes` of a shortcut. Also gives the overload and its arguments."""
        where, candidates = get_backend(backend), self.overloads(op)
        takes_out = [bool(each.schema.param("out")) for each in candidates]
        if out is not None and any(takes_out):
            kwargs["out"], out = out, None
        if not isinstance(seed, int | np.integer | None):
            raise OpError(f"{op}: seed is {seed!r}, but must be an integer")
        if seed is not None and all(each.schema.param("seed") for each in candidates):
            kwargs["seed"] = seed
        chosen, arguments = self.resolve(op, args, kwargs)
        if seed is not None and chosen.schema.param("seed") and "seed" not in kwargs:
            kwargs["seed"] = seed
            arguments = bind(chosen.schema, args, kwargs)
        if out is None:
            result = where.run(chosen, arguments)
        else:
            result = run_into(require_buffers(chosen, arguments, out), where, chosen, arguments)
        mark_written([out, *written_values(chosen.schema, args, kwargs)])
        if shortcut := where.shortcut(chosen):
            # Otherwise only arguments of the same types are sure to pick the same overload.
            always = len(candidates) == 1 or (is_exact(chosen, op) and not any(takes_out))
            form = None if always else form_of(chosen.schema, args, kwargs, out)
            routes.add(backend, op, shortcut, form)
            if routes.gives_torch or holds_torch_tensor([*args, *kwargs.values()]):
                routes.expect_torch()
        return result, chosen, arguments

    def program(
        self,
        path: str | os.PathLike[str],
        *,
        backend: str = "cpu",
        fold: bool = True,
        seed: int | None = None,
    ) -> Runnable | RunnableModel:
        """Reads a `.ops` file or a `.pt2` model. The result is called with its inputs.

        Random steps give fresh numbers at each call, and `seed` fixes the whole sequence.
        """
        return self.ready_program(path, backend, fold, seed)

    def ready_program(
        self,
        path: str | os.PathLike[str],
        backend: str,
        fold: bool,
        seed: int | None,
        gives_torch: bool = False,
    ) -> Runnable | RunnableModel:
        from opforge.core.graph import Graph
        from opforge.runner.frontends.ops_file import read_program
        from opforge.runner.passes import fold as folding
        from opforge.runner.runnable import Runnable

        from .parameters import text_of

        path, chosen = text_of("path", path), get_backend(backend)
        if not isinstance(seed, int | np.integer | None):
            raise OpError(f"{path}: seed is {seed!r}, but must be an integer")
        seed = None if seed is None else int(seed)
        draws = Draws(is_seeded=seed is not None)  # one sequence for all of a model's shapes

        def ready(program: Graph | Flow) -> Runnable:
            if fold and isinstance(program, Graph):
                program = folding.fold(program, self)[0]
            return Runnable(program, chosen, draws, plain=not fold, gives_torch=gives_torch)

        if not is_model(path):
            return ready(read_program(Path(path), self, seed))
        from opforge.runner.frontends.pt2.model import Model
        from opforge.runner.runnable_model import RunnableModel

        model = Model(Path(path), self, seed, keeps_formats=gives_torch)
        return RunnableModel(model, ready, is_symbolic=fold and chosen.takes_symbols)
