"""Reads and validates the parameters that several functions share."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from opforge.core.errors import BadInput, did_you_mean
from opforge.core.spelling import option
from opforge.runner.frontends.pt2 import is_model

PathLike = str | os.PathLike[str]
Names = str | Iterable[str]
Dtypes = Any  # a name, or a NumPy or PyTorch dtype, or several
Impl = str | Callable[..., Any]

MOST_JOBS = 256


def is_program(word: str) -> bool:
    """An op's name has no slash, and no overload is called `ops`."""
    is_text = Path(word).suffix.lower() in (".ops", ".py", ".txt", ".mlir")
    return "/" in word or is_text or is_model(word)


def program_path(subject: object) -> Path | None:
    """None if it names ops."""
    if isinstance(subject, os.PathLike) or (isinstance(subject, str) and is_program(subject)):
        return Path(subject)
    return None


def text_of(name: str, value: PathLike) -> str:
    """An op's name, or a path as it was written."""
    if not isinstance(value, str | os.PathLike):
        raise _wrong(name, value, "a string or a path")
    return os.fspath(value)


def _wrong(name: str, value: object, wanted: str) -> BadInput:
    import reprlib

    return BadInput(f"{name} is {reprlib.repr(value)}, but must be {wanted}")


def path_of(name: str, value: PathLike) -> Path:
    return Path(text_of(name, value))


def path_or_none(name: str, value: PathLike | None) -> Path | None:
    return None if value is None else path_of(name, value)


def listed(name: str, value: Any) -> list[Any]:
    """One or several. An empty list is refused, as it would be taken to mean all."""
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        return [] if value is None else [value]
    if not (items := list(value)):
        raise BadInput(f"{name} is empty; name at least one, or leave it out")
    return items


def names_of(name: str, value: object, *, commas: bool = False) -> list[str]:
    items = listed(name, value)
    if not all(isinstance(item, str) for item in items):
        raise _wrong(name, value, "a name or a list of names")
    return [part for item in items for part in item.split(",")] if commas else items


def dtype_names(name: str, value: Dtypes) -> tuple[str, ...]:
    from opforge.checker.arguments.values import Misread, read_dtype

    words = [str(getattr(each, "__name__", each)) for each in listed(name, value)]
    try:
        found = [read_dtype(part.strip()).name for word in words for part in word.split(",")]
    except Misread as cause:
        raise BadInput(f"{name}: {cause}") from None
    return tuple(dict.fromkeys(found))


def require_integer(name: str, value: object, least: int, most: int | None = None) -> None:
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not (is_integer and least <= value <= (most or value)):  # type: ignore[operator]
        limits = f"from {least} to {most}" if most else f"of at least {least}"
        raise _wrong(option(name), value, f"an integer {limits}")


def require_seconds(name: str, seconds: float | None) -> None:
    if not isinstance(seconds, Real | None):
        raise _wrong(option(name), seconds, "a number of seconds")
    if seconds is not None and not 0 < seconds <= 1e6:
        wanted = "above 0 and at most 1,000,000 seconds"
        raise BadInput(f"{option(name)} is {seconds:g}, but must be {wanted}")


def require_tolerance(name: str, limit: float | None) -> None:
    if limit is not None and not (isinstance(limit, Real) and 0 <= limit < float("inf")):
        raise BadInput(f"{option(name)} is {limit!r}, but must be finite and not negative")


def require_among(name: str, value: str, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        wanted = " or ".join(choices) if len(choices) == 2 else f"one of {', '.join(choices)}"
        hint = did_you_mean(str(value).lower(), choices)
        raise BadInput(f"{option(name)} is '{value}', but must be {wanted}{hint}")


def refuse_given(options: Mapping[str, object], why: str) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise BadInput(f"{given[0]} {why}")


def impl_name(impl: Impl | None) -> str | None:
    if impl is None or isinstance(impl, str):
        return impl
    if isinstance(impl, os.PathLike):
        return str(impl)
    if not callable(impl):
        raise _wrong("impl", impl, "a callable, or a string such as 'kernels.py:gelu'")
    from opforge.checker.adapters import NamedCallable

    return NamedCallable.of(impl)


def is_python_file(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and os.fspath(value).endswith(".py")


def is_pair(subject: object, impl: object, against: object, examples: object) -> bool:
    """Whether a kernel is to be compared with a reference function, rather than with an op."""
    if examples is not None or is_python_file(against):
        return True
    is_function = callable(against) or (isinstance(against, str) and ":" in against)
    is_kernel = callable(subject) or ".py:" in str(subject)
    return is_function and (is_kernel or (subject is None and impl is not None))


def kernel_of(subject: object, impl: object, against: object) -> object:
    if subject is not None and (
        impl is not None or not (callable(subject) or ".py" in str(subject))
    ):
        cause = f"with {option('examples', '--example')}, give one kernel and no op"
        raise BadInput(f"{subject!r} is named as the subject; {cause}")
    if against is None or (subject is None and impl is None):
        both = option("check(kernel, against=reference, ...)", "--impl and --against")
        raise BadInput(f"examples are for a kernel and a reference function; give {both}")
    return impl if subject is None else subject


def with_tensors(tensors: str | None, *words: str | None) -> list[str | None]:
    """The words of `impl` and `against`, with the kind of tensor that those functions take."""
    if tensors is None:
        return list(words)
    from opforge.checker.adapters import TENSORS, NamedFunction, require_impl

    require_among("tensors", tensors, TENSORS)
    if not any(word and ":" in word for word in words):
        raise BadInput(f"{option('tensors')} is for a Python function, given as {option('impl')}")
    if tensors == "torch":
        require_impl("torch")
    named = [NamedFunction(w) if type(w) is str and ":" in w else w for w in words]
    for word in named:
        if isinstance(word, NamedFunction):
            word.tensors = tensors
    return named


def require_one_target(backend: object, impl: str | None, against: object) -> None:
    if impl is None and against is None:
        return
    from opforge.checker.adapters import require_impl, require_judge

    if impl is not None and backend is not None:
        either = f"give {option('impl')} or {option('backend')}, not both"
        raise BadInput(f"{option('impl')} takes the place of a backend; {either}")
    if impl is not None and impl == against:
        raise BadInput(f"{impl} cannot judge itself; leave out {option('against')}")
    if impl is not None:
        require_impl(impl)
    if against is not None:
        if not isinstance(against, str):
            raise _wrong("against", against, "'reference' or 'torch' for an op, or 'file.py:f'")
        require_judge(against)
