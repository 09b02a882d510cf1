"""The steps of a composed op's call, as steps of a graph.

A graph has no views and no made-up tensors, so each of those becomes the op that makes the same.
The passes turn such ops back into strides."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from opforge.core.binding import Arguments, Place, bind, tensors_of, with_tensors
from opforge.core.composed import Called, ComposedOp, Copied, Steps
from opforge.core.errors import OpError, Unsupported
from opforge.core.graph import Step
from opforge.core.op import OpDef
from opforge.core.plan import Replan
from opforge.core.schema import Param
from opforge.core.seeds import takes_seed
from opforge.core.tensor import Tensor, Threshold


def steps_of(outer: Step, checks_data: bool = True) -> list[Step]:
    """They make the very values that `outer` does. Unless the caller has seen to the op's own
    rules on data, the first step checks those."""
    return _Expansion(outer).steps(checks_data)


class _Expansion:
    def __init__(self, outer: Step) -> None:
        assert isinstance(outer.op, ComposedOp)
        self._outer, self._op = outer, outer.op
        self._within = f"{outer.within}{outer.op.schema.short_name}: "
        self._steps: list[Step] = []
        self._values: dict[Tensor, Tensor] = {}  # the graph's, for those that the body made
        self._results: dict[Tensor, Tensor] = {}  # likewise, where that is one of `outer`'s

    def steps(self, checks_data: bool) -> list[Step]:
        outer = self._outer
        if checks_data and self._op.body.rules_read_data:
            with outer.blamed():
                plan = self._op.rules_alone.plan(outer.arguments, has_data=False)
            self._steps.append(replace(outer, op=self._op.rules_alone, plan=plan, is_random=False))
        body = self._body()
        self._results = dict(zip(body.results, outer.plan.outputs, strict=True))
        made = {tensor for called in body.called for tensor in called.plan.outputs}
        direct = set()
        for each in body.taken:
            is_result = isinstance(each, Copied) and each.target in body.results
            if isinstance(each, Copied) and is_result and _is_as_wanted(each, made):
                self._results[each.source] = self._results[each.target]
                made.remove(each.source)
                direct.add(each.target)
        for each in body.taken:
            if isinstance(each, Called):
                self._add_called(each)
            elif each.target not in direct:
                self._add_copied(each)
        return self._steps

    def _body(self) -> Steps:
        outer, op = self._outer, self._op
        tensors = tensors_of(op.schema, outer.arguments)
        read = {tensor for param, _, tensor in tensors if not param.mutable}
        # As for a kernel, an input that is also written keeps its old values.
        old = {tensor: self._call("clone", tensor) for tensor in outer.writes() if tensor in read}
        if outer.plan.steps and not old:
            planned: Steps = outer.plan.steps
            return planned

        def apart(param: Param, place: Place, value: Any) -> Any:
            return value if param.mutable else old.get(value, value)

        with outer.blamed():
            try:
                return op.steps(op.described(with_tensors(op.schema, outer.arguments, apart)))
            except OpError as error:  # beside `own`, whose rules alone say what is valid
                raise Unsupported(f"{error}, in the steps that stand in for its kernel") from None

    def _add_called(self, called: Called) -> None:
        arguments = with_tensors(called.op.schema, called.arguments, self._operand)
        made = self._add(called.op, arguments, called.plan.outputs)
        self._values.update(zip(called.plan.outputs, made, strict=True))

    def _add_copied(self, copied: Copied) -> None:
        source, target = self._value(copied.source), copied.target
        if target in self._outer.writes():
            self._call("copy_", target, source)
        else:
            self._values[target] = self._call("_to_copy", source, dtype=target.dtype, like=target)

    def _add(self, op: OpDef, arguments: Arguments, like: list[Tensor]) -> list[Tensor]:
        outer, plan = self._outer, Replan([self._results.get(tensor) for tensor in like])
        op.run_rules(plan, op.described(arguments))
        is_random = outer.is_random and takes_seed(op)
        self._steps.append(
            Step(op, arguments, plan, outer.location, outer.module, is_random, within=self._within)
        )
        return plan.outputs

    def _call(self, name: str, /, *args: Any, like: Tensor | None = None, **kwargs: Any) -> Any:
        op = self._op.catalog.op(f"aten::{name}")
        made = self._add(op, bind(op.schema, args, kwargs), [like] if like else [])
        return made[0] if made else None

    def _operand(self, param: Param, place: Place, value: Any) -> Any:
        return self._value(value) if isinstance(value, Tensor) else value

    def _value(self, tensor: Tensor) -> Any:
        """A view is made anew at each use, since what it shows may have been written meanwhile."""
        if tensor.number is not None:
            return self._call("full", tensor.shape, tensor.number, dtype=tensor.dtype)
        if tensor.is_positions:
            return self._made_up(tensor)
        if (view := tensor.view) is None:
            return self._values.get(tensor, tensor)
        base = self._value(view.base)
        match view.kind, view.args:
            case "permute", dims:
                return self._call("permute_copy", base, dims)
            case "flip", dims:
                return self._call("flip", base, dims)
            case "slice", (dim, start, count, step):
                end = start + (count - 1) * step + 1 if count else start
                return self._call("slice_copy.Tensor", base, dim, start, end, step)
            case "expand", _:
                return self._call("expand_copy", base, tensor.shape)
            case "strided", (offset, *strides):
                return self._call("as_strided_copy", base, tensor.shape, strides, offset)
            case "parts", _:
                return self._call("view_as_real_copy", base)
        return self._call("view_copy", base, tensor.shape)

    def _made_up(self, tensor: Tensor) -> Any:
        """Each element's offset is a sum with a term for each dim."""
        offsets = self._call("full", [], 0, dtype="int64")
        for dim, (size, stride) in enumerate(zip(tensor.shape, tensor.strides, strict=True)):
            if stride and size > 1:
                shape = [size] + [1] * (tensor.rank - 1 - dim)
                along = self._call("view_copy", self._call("arange", size), shape)
                offsets = self._call("add.Tensor", offsets, along, alpha=stride)
        if isinstance(tensor.made_from, Threshold):
            offsets = self._call("le.Scalar", offsets, tensor.made_from.limit)
        return self._call("expand_copy", offsets, tensor.shape)


def _is_as_wanted(copied: Copied, made: set[Tensor]) -> bool:
    source, target = copied.source, copied.target
    return source in made and (source.dtype, source.strides) == (target.dtype, target.strides)
