"""Reads what `torch.save` wrote, if that is tensors and plain values in plain containers.

The `pickle` module is not used: the opcodes are interpreted here, a global is only a name, and the
few that may be called stand for functions of this file. Of a named tuple or a dataclass, only the
fields are read.
"""

from __future__ import annotations

import pickletools
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from opforge.core.arrays import NUMPY_DTYPES, Array
from opforge.core.dtypes import DTYPES

from .archive import Archive, Damage
from .graph import typed

MOST_BYTES = 1 << 20  # the tensors' elements are kept apart from the pickle
_STORAGES = {f"torch {dtype.scalar_type}Storage": name for name, dtype in DTYPES.items()}
_STORAGES["torch.storage UntypedStorage"] = "uint8"
# A dtype that has no storage class is named beside an untyped storage.
_TENSOR_WITH_DTYPE, _DTYPES = "torch._utils _rebuild_tensor_v3", {f"torch {n}": n for n in DTYPES}
_TENSOR, _PARAMETER = "torch._utils _rebuild_tensor_v2", "torch._utils _rebuild_parameter"
_SUBCLASS = "torch._tensor _rebuild_from_type_v2"
_ORDERED_DICT = "collections OrderedDict"
_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"}
_FIXED = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


class NotAllowed(Exception):
    """The pickle needs something that is not on the list."""


@dataclass(frozen=True)
class _Global:
    name: str


@dataclass(frozen=True)
class _Storage:
    member: str
    dtype: str


@dataclass(frozen=True)
class Subclass:
    """A tensor of a class of its own."""

    name: str
    attributes: dict[Any, Any]


def unpickle(archive: Archive, has_subclasses: bool = False) -> Any:
    """Among the attributes of a subclass, whatever would take code to make is None."""
    if len(code := archive.read("data.pkl")) > MOST_BYTES:
        raise NotAllowed(f"more than {MOST_BYTES:,} bytes")
    machine = _Machine(archive, has_subclasses)
    for opcode, argument, _ in pickletools.genops(code):
        machine.step(opcode.name, argument)
    return machine.stack.pop()


class _Machine:
    def __init__(self, archive: Archive, has_subclasses: bool) -> None:
        self.archive, self._has_subclasses = archive, has_subclasses
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _ if opcode in _LITERALS or opcode in _FIXED:
                stack.append(_FIXED.get(opcode, argument))
            case "MARK":
                self._marks.append(len(stack))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "EMPTY_LIST" | "EMPTY_DICT":
                stack.append([] if opcode == "EMPTY_LIST" else {})
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._take(int(opcode[5:] or 0))))
            case "APPEND" | "APPENDS":
                items = self._take(1 if opcode == "APPEND" else 0)
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._take(2 if opcode == "SETITEM" else 0)
                if not isinstance(stack[-1], dict) or not all(map(_is_key, items[::2])):
                    raise NotAllowed("a key that is neither a string nor a number")
                stack[-1].update(zip(items[::2], items[1::2], strict=True))
            case "GLOBAL" | "STACK_GLOBAL":
                stack.append(_Global(argument or " ".join(self._take(2))))
            case "NEWOBJ":
                _, fields = self._take(2)
                stack.append(typed(tuple, fields) or SimpleNamespace())
            case "BUILD":
                state = stack.pop()
                if not isinstance(stack[-1], SimpleNamespace) or not isinstance(state, dict):
                    raise NotAllowed("an object whose state is not its fields")
                vars(stack[-1]).update(state)
            case "BINPERSID":
                stack.append(_storage(stack.pop()))
            case "REDUCE":
                stack.append(self._call(*self._take(2)))
            case _:
                raise NotAllowed(f"the opcode {opcode}")

    def _take(self, count: int) -> list[Any]:
        """The top of the stack: `count` items, or with 0 all since the last mark."""
        start = len(self.stack) - count if count else self._marks.pop()
        if start < 0:
            raise Damage("a pickle takes more than it has made")
        items, self.stack[start:] = self.stack[start:], []
        return items

    def _call(self, function: Any, arguments: Any) -> Array | dict[Any, Any] | Subclass | None:
        name = function.name if isinstance(function, _Global) else None
        match arguments:
            case (_Storage(member), *view, _Global(kind)) if name == _TENSOR_WITH_DTYPE:
                if kind in _DTYPES:
                    return self._call(_Global(_TENSOR), (_Storage(member, _DTYPES[kind]), *view))
            case () if name == _ORDERED_DICT:
                return {}
            case (tensor, _, _) if name == _PARAMETER:
                parameter: Array = tensor
                return parameter
            case (_Storage(member, dtype), offset, (*shape,), (*strides,), _, _) if name == _TENSOR:
                self.archive.verify(member)
                return self.archive.array(member, dtype, shape, strides, offset)
            case (_, _Global(kind), _, state) if name == _SUBCLASS and self._has_subclasses:
                title = "".join(c if c.isprintable() else "?" for c in kind[:120])
                return Subclass(title.replace(" ", "."), state if isinstance(state, dict) else {})
        if self._has_subclasses:
            return None
        if name and name not in (_TENSOR, _PARAMETER, _ORDERED_DICT):
            raise NotAllowed(name.replace(" ", ".")[:80])
        raise NotAllowed("a call that makes no plain tensor")


def _is_key(key: Any) -> bool:
    return isinstance(key, str | int | float)


def _storage(description: Any) -> _Storage:
    match description:
        case (str(), _Global(kind), str(key), _, _) if _STORAGES.get(kind) in NUMPY_DTYPES:
            return _Storage(f"data/{key}", _STORAGES[kind])
    raise NotAllowed("a storage of an unknown kind")
