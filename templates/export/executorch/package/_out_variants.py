"""Defines the ops in the forms that ExecuTorch's export looks for."""

from __future__ import annotations

import ctypes
import importlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ._fakes import fake_for
from ._op import Op, define, library, overload_named


def define_all(ops: Sequence[Op], variants: Sequence[tuple[str | None, str]]) -> None:
    for op in ops:
        op.define(fake_for(op))
    for op, (pure, out_variant) in zip(ops, variants, strict=True):
        if pure:
            _define_pure(op, pure)
        define(out_variant)


def load_kernels(path: str | os.PathLike[str]) -> None:
    """Adds the kernels in the library that CMake built to ExecuTorch's runtime in this process."""
    importlib.import_module("executorch.runtime")
    ctypes.CDLL(os.path.abspath(path))


def _define_pure(op: Op, schema: str) -> None:
    """A program's steps change no argument. So export replaces a call that writes in place by one
    that returns written copies, and then ExecuTorch copies those back where it must."""
    name = schema.partition("(")[0]
    if overload_named(name):
        return

    def on_copies(in_place: Callable[..., Any]) -> Callable[..., Any]:
        def pure(*args: Any, **kwargs: Any) -> Any:
            values = op.values(args, kwargs)
            pairs = zip(op.schema.params, values, strict=True)
            values = [_copied(value) if param.mutable else value for param, value in pairs]
            results = _listed(in_place(**dict(zip(op.positions, values, strict=True))))
            results += [tensor for param, tensor in op.tensors(values) if param.mutable]
            return results if schema.endswith("[]") else _unlisted(results)

        return pure

    def functionalize(*args: Any, **kwargs: Any) -> Any:
        results = _listed(overload_named(name)(*args, **kwargs))
        written = [t for param, t in op.tensors(op.values(args, kwargs)) if param.mutable]
        count = len(results) - len(written)
        for tensor, copy in zip(written, results[count:], strict=True):
            tensor.copy_(copy)
        return op.returned(results[:count])

    namespace, _, short_name = name.partition("::")
    define(schema, on_copies(fake_for(op)), op.tags)
    library(namespace).impl(short_name, on_copies(overload_named(op.name)), "CPU")
    library(namespace).impl(op.name.partition("::")[2], functionalize, "Functionalize")


def _copied(value: Any) -> Any:
    if isinstance(value, list):
        return [_copied(tensor) for tensor in value]
    return value.clone(memory_format=torch.contiguous_format)


def _listed(results: Any) -> list[torch.Tensor]:
    return [results] if isinstance(results, torch.Tensor) else [*(results or ())]


def _unlisted(results: Sequence[torch.Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)
