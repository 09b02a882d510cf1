"""Gives subscripts to a scan that is written with none, over a dim of broadcast tensors."""

from __future__ import annotations

import ast
import copy
from collections.abc import Sequence
from dataclasses import replace

from opforge.core.errors import Mistake
from opforge.core.schema import Kind

from ..registry.source import moved_to
from ..rules.lists import is_a, unwrapped
from ..rules.op_rules import OpRules
from ..rules.scope import Scope
from .lines import Line
from .tensors import Tensors

STEP = "STEP"  # the position along the dim
_OUTER, _INNER = "scan_outer", "scan_inner"


class PlainScan:
    """Every tensor is viewed as [outer, length, inner]. If inner would be 1 the two trade places,
    so that vector lanes, which run along the last dim, go across rows."""

    def __init__(self, rules: OpRules, over: ast.expr, steps: Sequence[Line], scope: Scope) -> None:
        self._tensors = Tensors(rules, str)
        self._place = over
        self.scope = scope
        shapes = [f"{name}.shape" for name in self._domain(steps)]
        if not shapes:
            raise Mistake("a scan's steps must read or write a tensor")
        self._bind("scan_shape", shapes[0])
        for shape in shapes[1:]:
            self._bind("scan_shape", f"broadcast(scan_shape, {shape})")
        self._bind("scan_dim", f"axis({ast.unparse(over)}, len(scan_shape))")
        self._bind("scan_rows", "prod(scan_shape[:scan_dim])")
        self._bind("scan_length", "prod(scan_shape[scan_dim : scan_dim + 1])")
        self._bind("scan_columns", "prod(scan_shape[scan_dim + 1 :])")
        self._bind("scan_across", "scan_rows if scan_columns == 1 else scan_columns")
        self._bind("scan_down", "1 if scan_columns == 1 else scan_rows")

    def _is_tensor(self, name: str) -> bool:
        return is_a(unwrapped(self.scope.values.get(name)), Kind.TENSOR)

    def _domain(self, steps: Sequence[Line]) -> list[str]:
        """The first tensor that a step writes gives the shape, or else all that the steps read."""
        written = [line.name for line in steps if self._is_tensor(line.name)]
        names = (node.id for line in steps for node in line.nodes() if isinstance(node, ast.Name))
        read = [name for name in names if is_a(self.scope.values.get(name), Kind.TENSOR)]
        return written[:1] or list(dict.fromkeys(read))

    def _bind(self, name: str, text: str) -> None:
        self.scope = self.scope.bind(name, self._tensors.rule(text, self._place, self.scope, name))

    def with_subscripts(self, line: Line, is_step: bool) -> Line:
        target = self._rewritten(line.target, is_step)
        assert isinstance(target, ast.Name | ast.Subscript)
        name = line.name if isinstance(target, ast.Name) else ast.unparse(target.value)
        for block in line.blocks:
            block.value = self._rewritten(block.value, is_step)
        return replace(line, target=target, name=name, value=self._rewritten(line.value, is_step))

    def _rewritten(self, node: ast.expr, is_step: bool) -> ast.expr:
        match node:
            case ast.Name(name) if self._is_tensor(name):
                view = self._view(name, is_step)
                indices = [_OUTER, STEP, _INNER] if is_step else [_OUTER, _INNER]
                element = ast.parse(f"{view}[{', '.join(indices)}]", mode="eval").body
                moved_to(element, node.lineno, node.col_offset)
                return element
            case ast.Attribute() | ast.Compare(ops=[ast.Is() | ast.IsNot()]) | ast.Subscript():
                return node
            case ast.Call(ast.Name(name)) if name.isupper():
                cause = f"{name} needs subscripts and a range, as in SUM(h[b, n] for n in range(N))"
                raise Mistake(f"{cause}; then 'over' names an index, as in 'over: t'")
        node = copy.copy(node)
        for key, value in ast.iter_fields(node):
            if isinstance(value, ast.expr) and key != "func":
                setattr(node, key, self._rewritten(value, is_step))
            elif isinstance(value, list) and all(isinstance(each, ast.expr) for each in value):
                setattr(node, key, [self._rewritten(each, is_step) for each in value])
        return node

    def _view(self, name: str, is_step: bool) -> str:
        """Outside the steps, a tensor lacks the scanned dim or has it with size 1."""
        view = f"{name}_{'steps' if is_step else 'state'}"
        if view in self.scope.values:
            return view
        shape, merged = "scan_shape", "[scan_rows, scan_length, scan_columns]"
        if not is_step:
            kept = f"[1] * (1 if {name}.rank == len(scan_shape) > 0 else 0)"
            shape = f"scan_shape[:scan_dim] + {kept} + scan_shape[scan_dim + 1 :]"
            merged = "[scan_down, scan_across]"
        is_written = self._tensors.is_writable(self._tensors.root_of(self.scope.values[name]))
        whole = name if is_written else f"expand({name}, {shape})"
        value = self._tensors.regrouped(name, whole, merged, self._place, self.scope)
        self.scope = self.scope.bind(view, value)
        if is_step:
            turned = f"permute({view}, [2, 1, 0] if scan_columns == 1 else [0, 1, 2])"
            self._bind(view, f"reshape({turned}, [scan_down, scan_length, scan_across])")
        return view
