"""One exported op, and its definition in PyTorch."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ._rules.schema import REQUIRED, Kind, Param, Schema


class OpError(ValueError, RuntimeError):
    """The call is invalid, or its dtypes were not exported. Nothing has been written."""


@functools.cache
def library(namespace: str) -> torch.library.Library:
    """Kept for good, since what it registers goes when it does."""
    return torch.library.Library(namespace, "FRAGMENT")


def overload_named(name: str) -> Any:
    """None if there is no such op."""
    namespace, _, short = name.partition("::")
    stem, _, overload = short.partition(".")
    packet = getattr(getattr(torch.ops, namespace), stem, None)
    return getattr(packet, overload or "default", None)


def define(
    schema: str, fake: Callable[..., Any] | None = None, tags: Sequence[torch.Tag] = ()
) -> None:
    """The exports for PyTorch and for ExecuTorch may both define an op, in the same words."""
    name = schema.partition("(")[0]
    namespace, _, unqualified = schema.partition("::")
    if known := overload_named(name):
        if known._schema != torch._C.parse_schema(schema):
            raise name_is_taken(name)
        return
    library(namespace).define(unqualified, tags=(torch.Tag.pt2_compliant_tag, *tags))
    if fake:
        torch.library.register_fake(name, fake, lib=library(namespace))


def name_is_taken(name: str) -> ImportError:
    return ImportError(f"another library defines {name}; export this one with another --namespace")


class Op:
    def __init__(
        self,
        schema: str,
        module: str,
        dtypes: Mapping[str, Sequence[str]],
        public: str = "",
        gradient: tuple[str, Sequence[str], Sequence[str]] | str = "it is a gradient itself",
    ) -> None:
        """`dtypes` holds the parameters that were exported with only some of theirs. `public` is
        the schema that users call, if that returns more than the kernel does. `gradient` is why
        it has none, or else an op's name, the results whose gradients that takes ahead of this
        op's arguments, and the parameters whose gradients it gives."""
        self.gradient = gradient
        self._public = public
        self.torch_schema = schema
        self.name = schema.partition("(")[0]
        self.module = module
        self.dtypes = dtypes
        self.checks = importlib.import_module(f"._checks.{module}", __package__)
        self.schema: Schema = self.checks.SCHEMA
        params = self.schema.params
        self.positions = {param.name: position for position, param in enumerate(params)}
        self.is_random = any(param.is_seed for param in params)
        self.writes = any(param.mutable for param in params)
        self.returns_nothing = bool(self.schema.returned_argument)
        self.tags = [torch.Tag.nondeterministic_seeded] * self.is_random
        self._defaults = [_default(param) for param in params]
        # No schema can spell these defaults, so None stands for them.
        self._unspelled = [
            position
            for position, argument in enumerate(torch._C.parse_schema(schema).arguments)
            if isinstance(argument.type, torch.OptionalType)
            and self._defaults[position] is not None
            and not params[position].optional
        ]

    def define(self, fake: Callable[..., Any]) -> None:
        is_new = not overload_named(self.name)
        define(self.torch_schema, fake, self.tags)
        if self._public:
            define(self._public, tags=self.tags)
        if self._public and is_new:
            namespace, _, name = self._public.partition("(")[0].partition("::")
            library(namespace).impl(name, self._call_public, "CompositeImplicitAutograd")

    def _call_public(self, *args: Any, **kwargs: Any) -> Any:
        known = dict(zip(self.positions, self.values(args, kwargs), strict=True))
        answer = overload_named(self.name)(*args, **kwargs)
        if not self.returns_nothing:
            names = self.schema.results
            known |= zip(names, answer if len(names) > 1 else [answer], strict=True)
        items = [
            None if needed and known[needed] is None else known[name]
            for name, needed in self.schema.torch_returns
        ]
        return items[0] if len(items) == 1 else tuple(items)

    def values(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """One for each parameter: the dispatcher leaves out those that equal their defaults."""
        values = [*args, *self._defaults[len(args) :]]
        for name in kwargs:
            values[self.positions[name]] = kwargs[name]
        for position in self._unspelled:
            if values[position] is None:
                values[position] = self._defaults[position]
        return values

    def tensors(self, values: Sequence[Any]) -> Iterator[tuple[Param, torch.Tensor]]:
        for param, value in zip(self.schema.params, values, strict=True):
            if param.kind in (Kind.TENSOR, Kind.TENSORS):
                listed = [value] if param.kind is Kind.TENSOR else value or []
                yield from ((param, tensor) for tensor in listed if tensor is not None)

    def returned(self, results: Sequence[torch.Tensor]) -> Any:
        if self.returns_nothing:
            return None
        if self.schema.returns_list:
            return list(results)
        return results[0] if len(results) == 1 else tuple(results)

    def error(self, cause: object) -> OpError:
        return OpError(f"{self.schema.short_name}: {cause}")


def _default(param: Param) -> Any:
    if param.default is REQUIRED:
        return None
    if param.kind is Kind.DTYPE and isinstance(param.default, str):
        return getattr(torch, param.default)
    return list(param.default) if isinstance(param.default, tuple) else param.default
