"""The ops of one or two registries, by name."""

from __future__ import annotations

import fnmatch
import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opforge.core.binding import Arguments, bind, tensors_of
from opforge.core.composed import ComposedOp
from opforge.core.errors import BadInput, Location, OpError, Unsupported, did_you_mean
from opforge.core.op import OpDef
from opforge.core.paths import GENERATED, REGISTRY
from opforge.core.schema import GRADIENT_SUFFIX
from opforge.core.system import cache
from opforge.core.system.settings import cache_subfolder
from opforge.generator.fingerprint import INDEX, fingerprint

_DERIVED = "gradients.yaml"


def _locate(registry: Path, op: str, key: str, line: int, column: int) -> Location:
    from opforge.generator.registry.load import field_location  # the YAML parser is slow to import

    return field_location(registry, op, key, line, column)


class _Generated:
    """A folder of generated files that is known to match its registry."""

    def __init__(
        self, registry: Path, stamp: str, committed: Path | None, below: _Generated | None = None
    ) -> None:
        self._below = below  # the built-in ops, which a user's may name
        self.registry = registry
        self.stamp = stamp
        index = self._index(committed) if committed else None
        self.stale = committed is not None and index is None
        self.folder = committed if committed and index else self._cached()
        index = index or self._current_index(self.folder)
        self.files: dict[str, list[str]] = index["files"]
        self.lines: dict[str, int] = index["lines"]
        self.defs: str = index["defs"]
        self._ops: dict[str, OpDef] = {}

    def op(self, name: str) -> OpDef:
        if name not in self.files and self._below:
            return self._below.op(name)
        if name not in self._ops:
            files = [self.folder / file for file in self.files[name]]
            make = ComposedOp if any(file.parent.name == "steps" for file in files) else OpDef
            self._ops[name] = make(files, self.registry, self.lines[name], self.defs, _locate, self)
        return self._ops[name]

    def _index(self, folder: Path) -> Any:
        try:
            index = json.loads((folder / INDEX).read_bytes())
            return index if index["fingerprint"] == self.stamp else None
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def _cached(self) -> Path:
        def make(folder: Path) -> None:
            from opforge.generator.generate import generate

            generate(self.registry, folder)
            self._current_index(folder)

        return cache.folder(cache_subfolder("generated") / self.stamp, make)

    def _current_index(self, folder: Path) -> Any:
        if (index := self._index(folder)) is None:
            raise BadInput(f"{self.registry} changed while it was being read; try again")
        return index


@dataclass(frozen=True)
class Gradient:
    """`op` takes a gradient for each of `results`, and then the forward op's arguments. It gives a
    gradient for each of `params`."""

    op: OpDef
    results: tuple[str, ...]
    params: tuple[str, ...]
    helpers: tuple[OpDef, ...]  # the derived ops that it calls


class Catalog:
    def __init__(self, parts: Sequence[_Generated], registry: Path | None = None) -> None:
        self.parts = parts
        self.registry = registry  # the user's, as it was named
        self._owners = {name: part for part in parts for name in part.files}
        self.names = tuple(self._owners)
        self.stale = any(part.stale for part in parts)
        self._overloads: dict[str, list[OpDef]] = {}

    def overloads(self, name: str) -> list[OpDef]:
        """The ops that `name` could mean. One with exactly that name comes first."""
        if not isinstance(name, str):
            raise OpError(f"the first argument must be an op's name, not {type(name).__name__}")
        if name not in self._overloads:
            if forward := self.differentiated(name):
                self._overloads[name] = self._gradient_ops(forward)
            else:
                self._overloads[name] = [self._owners[n].op(n) for n in self._matching(name)]
        return self._overloads[name]

    def differentiated(self, name: str) -> list[OpDef]:
        """The ops whose gradients the name means, if it is no op's own."""
        forward, count = re.subn(rf"{GRADIENT_SUFFIX}(?=\.|$)", "", name, count=1)
        spellings = (_spellings(known) + _dotted_spellings(known) for known in self.names)
        if not count or any(_plain(name) in each for each in spellings):
            return []
        found = self.overloads(forward)
        return found[:1] if is_exact(found[0], forward) else found

    def _gradient_ops(self, ops: Sequence[OpDef]) -> list[OpDef]:
        found = self.gradients(ops)
        if derived := [each.op for each in found.values() if isinstance(each, Gradient)]:
            return derived
        raise Unsupported(f"{ops[0].schema.short_name} has no gradient: {found[ops[0]]}")

    def gradients(self, ops: Sequence[OpDef]) -> dict[OpDef, Gradient | str]:
        """Each op's gradient, or why it has none. They are derived now, into the cache."""
        from opforge.generator.derive import derive

        found: dict[OpDef, Gradient | str] = dict.fromkeys(ops, "it is a gradient itself")
        if not (ops := [op for op in ops if op.schema.name in self._owners]):
            return found
        owner = max((self._owners[op.schema.name] for op in ops), key=self.parts.index)
        derivation = derive(owner.registry, [op.schema.name for op in ops])
        found |= {op: why for op in ops if (why := derivation.reasons.get(op.schema.name))}
        if not derivation.gradients:
            return found
        # The stamp has the generated code follow every source that the owner's does.
        text = f"# Derived by opforge from {owner.stamp}.\n{derivation.text}".encode()
        home = cache_subfolder("generated") / hashlib.sha256(text).hexdigest()[:32]
        registry = cache.folder(home, lambda at: (at / _DERIVED).write_bytes(text)) / _DERIVED
        part = _Generated(registry, fingerprint(registry), None, owner)
        for op in ops:
            if each := derivation.gradients.get(op.schema.name):
                called = [part.op(each.name)]
                for caller in called:
                    callees = caller.callees if isinstance(caller, ComposedOp) else ()
                    called += [c for c in callees if c.registry == registry and c not in called]
                found[op] = Gradient(called[0], each.results, each.params, tuple(called[1:]))
        return found

    def _matching(self, name: str) -> list[str]:
        plain = _plain(name)
        found = [known for known in self.names if plain in _spellings(known)]
        found = found or [known for known in self.names if plain in _dotted_spellings(known)]
        if not found:
            shorts = [_short(known) for known in self.names]
            spellings = [*self.names, *shorts, *(known.partition(".")[0] for known in shorts)]
            hint = did_you_mean(plain, spellings) or "; `opforge list` shows them all"
            raise OpError(f"there is no op '{name}'{hint}")
        if own := [known for known in found if self._owners[known] is not self.parts[0]]:
            # A user's op keeps its short name when one of another library becomes built in.
            found = [known for known in found if known in own or known.startswith("aten::")]
        if len({known.partition("::")[0] for known in found}) > 1:
            raise _ambiguous(name, found)
        return sorted(found, key=lambda known: not _is_whole_name(plain, known))

    def op(self, name: str) -> OpDef:
        first, *others = self.overloads(name)
        if others and not is_exact(first, name):
            raise _ambiguous(name, [op.schema.name for op in (first, *others)])
        return first

    def select(self, patterns: Sequence[str]) -> list[OpDef]:
        """By name or glob. An op's exact name selects that one overload; no pattern selects all."""
        chosen = set() if patterns else set(self.names)
        derived: list[OpDef] = []
        for pattern in patterns:
            if not set(pattern) & set("*?["):
                ops = self.overloads(pattern)
                derived += [op for op in ops if op.schema.name not in self._owners]
                chosen |= {op.schema.name for op in (ops[:1] if is_exact(ops[0], pattern) else ops)}
                continue
            matches = {
                name for name in self.names if fnmatch.filter([name, _short(name)], pattern)
            } or {
                name
                for name in self.names
                if fnmatch.filter(_dotted_spellings(name), _plain(pattern))
            }
            if not matches:
                raise BadInput(f"no op matches '{pattern}'; `opforge list` shows them all")
            chosen |= matches
        return [self._owners[name].op(name) for name in self.names if name in chosen] + derived

    def resolve(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[OpDef, Arguments]:
        """The overload that the arguments fit. A plain number prefers a Scalar to a tensor."""
        candidates = self.overloads(name)
        fitting: dict[int, list[tuple[OpDef, Arguments]]] = {}
        errors = []
        for op in candidates:
            try:
                arguments = bind(op.schema, args, kwargs)
            except OpError as error:
                errors.append(error)
                continue
            if is_exact(op, name):
                return op, arguments
            tensors = tensors_of(op.schema, arguments)
            numbers = sum(isinstance(tensor, int | float) for _, _, tensor in tensors)
            fitting.setdefault(numbers, []).append((op, arguments))
        if not fitting:
            if len(errors) == 1:
                raise errors[0]
            reasons = "".join(f"\n  {error}" for error in errors)
            raise OpError(f"{name}: the arguments fit none of its overloads:{reasons}")
        best = fitting[min(fitting)]
        if len(best) > 1:
            raise _ambiguous(name, [op.schema.name for op, _ in best])
        return best[0]


def _short(name: str) -> str:
    return name.partition("::")[2]


def _plain(name: str) -> str:
    return name.removeprefix("torch.ops.").removesuffix(".default")


def _spellings(known: str) -> tuple[str, ...]:
    """With or without the namespace, and with or without the overload."""
    return known, _short(known), known.partition(".")[0], _short(known).partition(".")[0]


def _dotted_spellings(known: str) -> tuple[str, str]:
    """As PyTorch prints it: aten.add.Tensor, or aten.add."""
    return known.replace("::", "."), known.partition(".")[0].replace("::", ".")


def _is_whole_name(plain: str, known: str) -> bool:
    return plain in (known, _short(known), known.replace("::", "."))


def is_exact(op: OpDef, name: str) -> bool:
    """Whether `name` picks this overload, whatever the arguments."""
    return _is_whole_name(_plain(name), op.schema.name)


def _ambiguous(name: str, candidates: Sequence[str]) -> OpError:
    return OpError(f"'{name}' could mean {' or '.join(candidates)}; name one of them")


_built_in: dict[str, _Generated] = {}


def load_catalog(registry: str | os.PathLike[str] | None = None) -> Catalog:
    """The built-in ops, and those of the user's registry, as the files are now. When generated/
    is behind them, what it should hold is generated into the cache and used from there."""
    stamp = fingerprint(REGISTRY)
    if stamp not in _built_in:
        _built_in[stamp] = _Generated(REGISTRY, stamp, GENERATED)
    parts = [_built_in[stamp]]
    if registry is not None and Path(registry).resolve() != REGISTRY:
        parts.append(_Generated(Path(registry), fingerprint(Path(registry)), None, parts[0]))
        parts[-1].registry = Path(registry).absolute()
    return Catalog(parts, None if registry is None else Path(registry))
