"""A failing call as a few lines of Python, which need no opforge."""

from __future__ import annotations

import hashlib
import io
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from opforge.core.arrays import Array, is_from_ml_dtypes
from opforge.core.system.atomic import replacing
from opforge.core.system.settings import cache_subfolder

from ..adapters.torch_tensors import COTANGENT
from ..adapters.traced_arrays import is_inexact
from ..adapters.triton_interpreter import uses_triton
from ..tensors import equal
from . import trees
from .calls import Call, Held
from .outcomes import Fault, Outcome, Traits
from .shrinking import pattern
from .sides import Pair

_MOST_LISTED = 100  # values; more go into a file
_MARGIN = 64  # elements of poison on each side of a tensor


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


def variable(name: str) -> str:
    return re.sub(r"\W+", "_", name).strip("_")


def _number(value: Any) -> str:
    text = str(value)
    return f"float('{text}')" if text in ("nan", "inf", "-inf") else text


def _literal(values: Array) -> str:
    if not values.ndim:
        return _number(values[()])
    return f"[{', '.join(_literal(np.asarray(row)) for row in values)}]"


class Reproducer:
    def __init__(
        self, pair: Pair, call: Call, outcome: Outcome, traits: Traits, folder: Path | None
    ) -> None:
        self._pair, self._call, self._outcome, self._traits = pair, call, outcome, traits
        self._folder, self._is_torch = folder, pair.kind.name == "torch"
        self._lib = "torch" if self._is_torch else "np"
        self.saved: list[Path] = []
        text = outcome.finding.text
        self._shows_memory = outcome.fault is Fault.STRAY_WRITE or "poison" in text

    def __str__(self) -> str:
        body = "\n".join([*self._set_up(), *self._steps()])
        modules = {
            "ml_dtypes": "ml_dtypes",
            "np": "numpy as np",
            "runpy": "runpy",
            "torch": "torch",
        }
        sources = [side.source for side in (self._pair.kernel, self._pair.reference)]
        text = "\n".join([*dict.fromkeys(filter(None, sources)), body])
        lines = [
            f"import {full}" for name, full in modules.items() if re.search(rf"\b{name}\.", text)
        ]
        if uses_triton(self._pair.kernel.function) and self._pair.kind.device == "cpu":
            lines.insert(0, "import os; os.environ['TRITON_INTERPRET'] = '1'")
        return "\n".join([*lines, text])

    def _set_up(self) -> list[str]:
        lines, names = [], (self._pair.kernel.name, self._pair.reference.name)
        if "poison" in self._outcome.finding.text and self._is_torch:
            lines.append(
                "torch.use_deterministic_algorithms(True, warn_only=True)  # fills `empty`"
            )
        if self._traits.evaluates:
            lines.append("; ".join(f"{name}.eval()" for name in names))
        for name, values in self._call.parameters.items():
            lines.append(f"for module in {', '.join(names)}:")
            lines.append(f"    module.state_dict()[{name!r}].copy_({self._dense(values)})")
        return lines

    def _steps(self) -> list[str]:
        call, fault, lines = self._call, self._outcome.fault, []
        kernel, reference = self._pair.kernel.name, self._pair.reference.name
        if call.earlier:
            lines += self._tensors(call.earlier)
            lines.append(f"{self._invocation(kernel, call.earlier)}  # an earlier call")
        ours, theirs = self._invocation(kernel, call), self._invocation(reference, call)
        lines += self._tensors(call.primer())
        if call.primed:
            lines.append(f"earlier = {ours}")
            if fault is Fault.OVERWRITTEN:
                lines.append(f"kept = {self._copy(self._part('earlier'))}")
            for name in call.primed:
                lines.append(f"{variable(name)}[...] = {self._dense(call.tensors[name].values)}")
        name = variable(self._outcome.tensor or "")
        if fault is Fault.OVERWRITTEN:
            return [*lines, ours, self._same(self._part("earlier"), "kept")]
        if fault is Fault.UNSTEADY:
            return [*lines, self._same(self._part(ours), self._part(ours))]
        if fault is Fault.CHANGED:
            return [*lines, f"before = {self._copy(name)}", ours, self._same(name, "before")]
        if fault is Fault.ALIAS:
            lines += [f"out = {ours}", "results = out if isinstance(out, tuple | list) else [out]"]
            shares = f"np.shares_memory(y, {name})"
            if self._is_torch:
                shares = f"y.untyped_storage().data_ptr() == {name}.untyped_storage().data_ptr()"
            return [*lines, f"assert not any({shares} for y in results)"]
        if fault is Fault.STRAY_WRITE and name:
            lines += [f"before = {self._copy(f'{name}_memory')}", ours]
            lines.append(
                f"{name}[...] = {self._dense(call.tensors[str(self._outcome.tensor)].values)}"
            )
            return [*lines, self._same(f"{name}_memory", "before")]
        if fault is Fault.STRAY_WRITE:
            return [*lines, f"{ours}  # writes out of bounds, as a sanitizer will show"]
        if fault in (Fault.RAISED, Fault.LOST):
            return lines + (self._backward("got", ours) if call.gradients else [ours])
        return lines + self._comparison(ours, theirs)

    def _comparison(self, ours: str, theirs: str) -> list[str]:
        call, name = self._call, self._outcome.tensor or "out"
        if name.endswith(".grad"):
            lines = [*self._backward("got", ours), *self._backward("expected", theirs)]
        elif name in call.tensors:
            lines = [ours, f"got = {variable(name)}", *self._tensors(call), theirs]
            lines.append(f"expected = {variable(name)}")
        else:
            lines = [f"got = {self._part(ours)}"]
            lines += self._tensors(call) if self._traits.written or self._pair.mutable else []
            lines.append(f"expected = {self._part(theirs)}")
        if self._outcome.fault is Fault.STRUCTURE:
            return [*lines, "assert type(got) is type(expected) and len(got) == len(expected)"]
        return [*lines, self._close("got", "expected", self._outcome.tolerances)]

    def _backward(self, result: str, invocation: str) -> list[str]:
        floats = [name for name, held in self._call.tensors.items() if is_inexact(held.values)]
        name = (self._outcome.tensor or f"{floats[0]}.grad").removesuffix(".grad")
        owner = invocation.partition("(")[0]
        leaf = variable(name) if name in floats else f"{owner}.get_parameter({name!r})"
        given = COTANGENT.format(y="y")
        if any(held.layout for held in self._call.tensors.values()):
            given = f"torch.stack([{given}] * 2, -1)[..., 0]"
        lines = ["; ".join(f"{variable(each)}.requires_grad_()" for each in floats)]
        return [
            *lines * (result == "got"),
            f"ys = [y for y in torch.utils._pytree.tree_leaves({invocation}) if y.requires_grad]",
            f"{result} = torch.autograd.grad(ys, {leaf}, [{given} for y in ys])[0]",
        ]

    def _part(self, result: str) -> str:
        name = self._outcome.tensor or "out"
        return result + name.removeprefix("out") * (not name.endswith(".grad"))

    def _copy(self, code: str) -> str:
        return f"{code}.{'clone' if self._is_torch else 'copy'}()"

    def _same(self, ours: str, theirs: str) -> str:
        return self._close(ours, theirs, (0, 0))

    def _close(self, ours: str, theirs: str, tolerances: tuple[float, float] | None) -> str:
        given = ", rtol={:.2g}, atol={:.2g}".format(*tolerances) if tolerances else ""
        if self._is_torch:
            return f"torch.testing.assert_close({ours}, {theirs}{given}, equal_nan=True)"
        if any(is_from_ml_dtypes(held.values.dtype) for held in self._call.tensors.values()):
            ours, theirs = (f"np.float32({code})" for code in (ours, theirs))
        return f"np.testing.assert_allclose({ours}, {theirs}{given}, strict=True)"

    def _invocation(self, function: str, call: Call) -> str:
        tensors = {name: _Code(variable(name)) for name in call.tensors}
        numbers = {
            n: _Code(_number(x)) if isinstance(x, float) else x for n, x in call.numbers.items()
        }
        args, kwargs = self._pair.forms[call.example].filled(tensors, numbers)
        words = [*map(_spelled, args), *(f"{k}={_spelled(v)}" for k, v in kwargs.items())]
        return f"{function}({', '.join(words)})"

    def _tensors(self, call: Call) -> list[str]:
        return [
            line for n, held in call.tensors.items() for line in self._tensor(variable(n), held)
        ]

    def _tensor(self, name: str, held: Held) -> list[str]:
        values = held.values
        if (held.is_dense and not self._shows_memory) or not values.size:
            return [f"{name} = {self._dense(values)}"]
        spans = [(n - 1) * step for n, step in zip(held.shape, held.strides, strict=True)]
        margin = _MARGIN * self._shows_memory
        start = held.offset + margin - sum(span for span in spans if span < 0)
        size = start + sum(span for span in spans if span > 0) + 1 + margin
        memory = self._full((size,), math.nan if is_inexact(values) else 1, values)
        if self._is_torch:
            view = f"{name}_memory.as_strided({held.shape}, {held.strides}, {start})"
        else:
            strides = tuple(step * values.itemsize for step in held.strides)
            view = (
                f"np.lib.stride_tricks.as_strided({name}_memory[{start}:], {held.shape}, {strides})"
            )
        distinct = [slice(None if step else 1) for step in held.strides]
        index = (
            ", ".join(":" if step else ":1" for step in held.strides)
            if 0 in held.strides
            else "..."
        )
        filling = f"{name}[{index}] = {self._dense(values[(*distinct, ...)])}"
        return [f"{name}_memory = {memory}", f"{name} = {view}", filling]

    def _typed(self, values: Array) -> str:
        """The arguments that give a new tensor this dtype."""
        if not self._is_torch:
            owner = "ml_dtypes" if is_from_ml_dtypes(values.dtype) else "np"
            return f"dtype={owner}.{values.dtype.name}"
        device = self._pair.kind.device
        return f"dtype=torch.{values.dtype.name}" + f", device={device!r}" * (device != "cpu")

    def _full(self, shape: tuple[int, ...], value: Any, like: Array) -> str:
        return f"{self._lib}.full({shape}, {_number(value)}, {self._typed(like)})"

    def _dense(self, values: Array) -> str:
        lib, typed = self._lib, self._typed(values)
        cast = f".to({typed})" if self._is_torch else f".astype({typed.removeprefix('dtype=')})"
        if not values.size or (values.size > 4 and equal(values, values.flat[0]).all()):
            return self._full(values.shape, values.flat[0] if values.size else 0, values)
        if values.size > 7 and np.array_equal(values, pattern(values.shape, values.dtype)):
            return f"({lib}.arange({values.size}) % 7 + 1).reshape({values.shape}){cast}"
        if values.size <= _MOST_LISTED:
            return f"{lib}.{'tensor' if self._is_torch else 'array'}({_literal(values)}, {typed})"
        loaded = f"np.load({str(self._save(values))!r})"
        return (f"torch.from_numpy({loaded})" if self._is_torch else loaded) + cast

    def _save(self, values: Array) -> Path:
        stream = io.BytesIO()
        portable = values.astype(np.float32) if is_from_ml_dtypes(values.dtype) else values
        np.save(stream, np.ascontiguousarray(portable))
        if self._folder:
            self._folder.mkdir(parents=True, exist_ok=True)
        name = f"{hashlib.sha256(stream.getvalue()).hexdigest()[:10]}.npy"
        path = (self._folder or cache_subfolder("failures")).absolute() / name
        with replacing(path) as file:
            file.write(stream.getvalue())
        self.saved.append(path)
        return path


def _spelled(value: Any) -> str:
    def leaf(name: str, item: Any) -> Any:
        return _Code(f"np.{item.name}") if isinstance(item, np.dtype) else item

    return repr(value if type(value).__name__ == "Size" else trees.rebuilt(value, "", leaf))
