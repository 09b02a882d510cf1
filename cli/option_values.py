"""Converts the words of plainly typed options and arguments.

Typer would import pydantic for that, which adds a quarter to the time of a warm `opforge run`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import typer
from typer.models import ParameterInfo

_NOUNS: dict[Any, str] = {str: "text", Path: "path", bool: "flag", int: "integer", float: "number"}
_TYPERS_FLAG = Annotated[bool, typer.Option()]  # such as --help


def convert_plainly(command: Any, context: Any) -> None:
    """Call it before the command parses. Other types, such as choices, are left to typer."""
    hints = get_type_hints(command.callback, include_extras=True)
    for param in command.get_params(context):
        hint, declared = get_args(hints.get(param.name, _TYPERS_FLAG))
        if (kind := _item_type(hint)) in _NOUNS:
            convert = functools.partial(_converted, kind, declared)
            param.process_value = functools.partial(_process, param, convert)


def _item_type(hint: Any) -> Any:
    """`int` for `list[int] | None`."""
    inner = [each for each in get_args(hint) if each is not NoneType]
    is_wrapper = get_origin(hint) in (list, Union, UnionType) and len(inner) == 1
    return _item_type(inner[0]) if is_wrapper else hint


def _process(param: Any, convert: Callable[[Any], Any], context: Any, value: Any) -> Any:
    if param.required and param.value_is_missing(value):
        return type(param).process_value(param, context, value)  # which raises the usual error
    if isinstance(value, list | tuple):
        value = [convert(word) for word in value]
    elif value is not None:
        value = convert(value)
    return param.callback(context, param, value) if param.callback else value


def _converted(kind: Any, declared: ParameterInfo, word: Any) -> Any:
    try:
        value = kind(word)
    except ValueError:
        raise typer.BadParameter(f"{word!r} is not a valid {_NOUNS[kind]}.") from None
    if declared.min is not None and not value >= declared.min:
        raise typer.BadParameter(f"it must be at least {declared.min}, but is {word}.")
    if declared.max is not None and not value <= declared.max:
        raise typer.BadParameter(f"it must be at most {declared.max}, but is {word}.")
    return value
