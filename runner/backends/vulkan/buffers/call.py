"""One step of a program, as its launcher sees it."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opforge.core import dtypes
from opforge.core.checks import Plan
from opforge.core.op import OpDef
from opforge.core.tensor import Tensor

from .interface import ShaderInterface
from .kernels import Bound, Shader
from .tensors import DeviceTensor

if TYPE_CHECKING:
    from opforge.core.layout import Layout

    from .execution import BufferExecution


def shader_file(op: OpDef, variant: str = "") -> Path | None:
    """What NAME.comp.j2, or NAME.VARIANT.comp.j2, made for the op."""
    name = f"{op.identifier}.{variant}.comp" if variant else f"{op.identifier}.comp"
    return next((path for path in op.files if path.name == name), None)


class Call:
    def __init__(
        self,
        execution: BufferExecution,
        interface: ShaderInterface,
        plan: Plan,
        source_of: Callable[[str], Path | None],
    ) -> None:
        self.execution = execution
        self.kernels = execution.kernels
        self.interface = interface
        self.plan = plan
        self._source_of = source_of

    def arguments(self) -> list[Any]:
        """A routine's, in order, as the rules made them; `tensor` puts a Tensor on the device."""
        return [self.plan.operands[name] for name in self.interface.arguments]

    def shader(self, variant: str = "", **defines: int | str) -> Shader:
        source = self._source_of(variant)
        assert source is not None, f"{self.interface.launcher} has no shader '{variant}'"
        if self.plan.compute == "float64" and self.interface.needs_doubles:
            defines["OF_NEEDS_DOUBLES"] = 1
        return Shader(source, self.plan.compute, self.interface.uniform_rows(self.plan), defines)

    def tensor(self, which: str | Tensor, *number_dtypes: str) -> DeviceTensor:
        """An operand by name, or any tensor of the plan. If it stands for a number, that is
        converted to each of `number_dtypes` in turn, or else to the tensor's own dtype."""
        view = self.view(which, *number_dtypes)
        runs_backwards = any(step < 0 for step in view.strides_in(len(view.shape)))
        return self.kernels.dense(view) if runs_backwards else view

    def view(self, which: str | Tensor, *number_dtypes: str) -> DeviceTensor:
        """Like `tensor`, but with any negative strides left as they are."""
        tensor: Tensor | Layout = self.plan.operands[which] if isinstance(which, str) else which
        if not isinstance(tensor, Tensor):  # an operand of a fused shader
            return self.execution.laid_out(tensor)
        if packed := self.execution.packed_view(tensor):
            return packed
        layout = tensor.dtype, tensor.shape, tensor.strides
        if tensor.is_positions:
            return DeviceTensor(None, *layout, made_from=tensor.made_from)
        if tensor.number is not None:
            number = self.kernels.number(tensor.number, *number_dtypes or [tensor.dtype])
            return number.expanded(tensor.shape)
        if tensor.view is None:
            return DeviceTensor(self.execution.value(tensor).buffer, *layout)
        base = self.view(tensor.view.base)
        if tensor.view.kind == "flat" and not base.is_row_major:
            base = self.kernels.dense(base)
        offset = (base.viewed_like(tensor) or base).offset
        if tensor.view.kind == "parts":
            offset *= base.item_size // dtypes.ITEM_SIZE[tensor.dtype]
        return DeviceTensor(base.buffer, *layout, offset)

    def operand(self, name: str, may_reverse: bool = False) -> Bound:
        """A formula's operand, rounded as the C kernels round it."""
        through, dtype = self.interface.conversions(self.plan, name)
        return Bound((self.view if may_reverse else self.tensor)(name, through, dtype), through)
