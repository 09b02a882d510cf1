"""A user's Python function, called as the schema reads."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from opforge.core.binding import Arguments, as_array
from opforge.core.errors import BadInput, OpError, Unsupported, did_you_mean
from opforge.core.op import OpDef
from opforge.core.spelling import option
from opforge.core.system.user_code import describe_error, run_file
from opforge.core.torch_tensors import is_torch_tensor

from ..implementation import Implementation
from .callables import NamedCallable, tensors_of
from .torch_calls import lent_to_torch
from .triton_interpreter import interpreting, uses_triton


def locate(word: str, parameter: str = "impl") -> tuple[Path, str]:
    file, _, name = word.rpartition(":")
    if not file or not name.isidentifier():
        wanted = "a file and a function, as in kernels.py:gelu"
        raise BadInput(f"{option(parameter)} needs {wanted}, not '{word}'")
    path = Path(file).expanduser()
    if not path.is_file():
        raise BadInput(f"{option(parameter)} {word}: there is no file {path}")
    return path.absolute(), name


class Function(Implementation):
    def __init__(self, word: str) -> None:
        super().__init__(word)
        self.function = self._given(word) if isinstance(word, NamedCallable) else self._found(word)
        self._is_triton = uses_triton(self.function)

    def _given(self, named: NamedCallable) -> Callable[..., Any]:
        try:
            function = named.load()
        except Exception as error:
            raise BadInput(f"cannot load {named}: {error}") from error
        self._path = Path(getattr(getattr(function, "__code__", None), "co_filename", ""))
        return function

    def _found(self, word: str) -> Callable[..., Any]:
        self._path, name = locate(word)
        sys.path.insert(0, str(self._path.parent))  # for what it imports once it is called
        try:
            with contextlib.redirect_stdout(sys.stderr):
                module = run_file(self._path)
        except (Exception, SystemExit) as error:
            raise BadInput(f"cannot load {self.name}: {self._described(error)}") from error
        function: Callable[..., Any] | None = getattr(module, name, None)
        if not callable(function):
            known = [key for key, value in vars(module).items() if callable(value)]
            file = word.rpartition(":")[0]
            raise BadInput(f"{file} has no function '{name}'{did_you_mean(name, known)}")
        return function

    def require(self, op: OpDef) -> None:
        args, kwargs = as_the_schema_reads(op, {p.name: p.name for p in op.schema.params})
        try:
            inspect.signature(self.function).bind(*args, **kwargs)
        except ValueError:
            pass  # compiled functions may have no signature
        except TypeError as error:
            form = ", ".join([*args, *(f"{name}=..." for name in kwargs)])
            raise BadInput(
                f"{self.name} cannot be called as {op.schema.short_name}({form}): {error}"
            ) from None

    def call(self, op: OpDef, arguments: Arguments) -> Any:
        try:
            with (
                np.errstate(all="ignore"),
                contextlib.redirect_stdout(sys.stderr),
                self.given(op, arguments) as (args, kwargs),
            ):
                answer = self.function(*args, **kwargs)
        except (NotImplementedError, Unsupported) as error:
            raise Unsupported(self._described(error)) from error
        except (Exception, SystemExit) as error:
            raise OpError(self._described(error)) from error
        if isinstance(answer, list | tuple):
            return [_as_array(item) for item in answer]
        return _as_array(answer)

    @contextlib.contextmanager
    def given(self, op: OpDef, arguments: Arguments) -> Iterator[tuple[list[Any], dict[str, Any]]]:
        """The function's arguments, in the tensors that it takes."""
        if tensors_of(self.name) == "numpy":
            yield as_the_schema_reads(op, arguments)
            return
        torch = importlib.import_module("torch")
        device = "cuda" if self._is_triton and torch.cuda.is_available() else "cpu"
        with contextlib.ExitStack() as stack:
            theirs = stack.enter_context(lent_to_torch(torch, arguments, device))
            if device == "cpu":
                stack.enter_context(interpreting(as_on_gpu=self._is_triton))
            yield as_the_schema_reads(op, theirs)

    def _described(self, error: BaseException) -> str:
        return describe_error(error, self._path, in_one_line=True)


def as_the_schema_reads(op: OpDef, arguments: Arguments) -> tuple[list[Any], dict[str, Any]]:
    """Lists are copied, as the function may change them. A seed means something to us alone."""
    params = [param for param in op.schema.params if not param.is_seed]
    own = {
        name: [*value] if isinstance(value, list) else value for name, value in arguments.items()
    }
    args = [own[param.name] for param in params if not param.keyword_only]
    return args, {param.name: own[param.name] for param in params if param.keyword_only}


def _as_array(answer: Any) -> Any:
    """NumPy gives scalars for 0-d results, and other libraries give their own tensors."""
    if isinstance(answer, np.generic | bool | int | float):
        return np.asarray(answer)
    if is_torch_tensor(answer):
        answer = answer.detach().cpu()
    if hasattr(answer, "__dlpack__") and not isinstance(answer, np.ndarray):
        with contextlib.suppress(OpError):
            return as_array("", "", answer, mutable=False)
    return answer
