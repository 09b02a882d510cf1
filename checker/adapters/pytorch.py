"""PyTorch's CPU kernels, each called through its exact overload."""

from __future__ import annotations

import importlib
import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from opforge.core.binding import Arguments
from opforge.core.errors import OpError, Unsupported
from opforge.core.op import OpDef
from opforge.core.system.settings import thread_count
from opforge.core.torch_tensors import as_array

from ..implementation import Implementation
from ..tensors import tensors_in
from . import pytorch_differences as differences
from .attention_calls import ATTENTION_DEPARTURES, require_executorch_takes
from .call import as_written
from .pytorch_answers import DEPARTURES
from .quantized_calls import QUANTIZED_DEPARTURES, is_written_in_python
from .sparse_calls import SPARSE_DEPARTURES, as_fbgemm_takes, is_given_row_major, with_flat_rows
from .torch_calls import as_our_results, as_torch, imported_call, torch_function

# Their first argument: two would address its storage, and the others' callers make it dense.
_GIVEN_ROW_MAJOR = (
    *("aten::as_strided_copy", "aten::as_strided_scatter"),
    *("aten::native_group_norm", "aten::_pdist_forward", "aten::view_as_complex_copy"),
)
# They read their tensors as if those were row-major.
_IGNORING_STRIDES = ("aten::native_layer_norm_backward", "aten::native_group_norm_backward")
_REFUSALS = RuntimeError, IndexError, TypeError, ValueError, OverflowError, AssertionError


class PyTorch(Implementation):
    departures = (*DEPARTURES, *QUANTIZED_DEPARTURES, *SPARSE_DEPARTURES, *ATTENTION_DEPARTURES)

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._torch = importlib.import_module("torch")
        self._torch.set_num_threads(thread_count())

    def checks_calls(self, op: OpDef) -> bool:
        """FBGEMM trusts its offsets and lengths, and reads or writes wherever they point.
        ExecuTorch's cache ops abort, or only log. The FFT ops leave their checks to torch.fft."""
        name = op.schema.name
        return not (
            name.startswith(("fbgemm::", "llama::", "aten::_fft_")) or is_written_in_python(name)
        )

    def may_accept(self, op: OpDef, arguments: Arguments, refusal: str) -> str | None:
        return super().may_accept(op, arguments, refusal) or differences.find(
            differences.ONLY_WE_REFUSE, op, arguments, refusal
        )

    def may_refuse(self, op: OpDef, arguments: Arguments, words: str) -> str | None:
        return differences.find(differences.ONLY_IT_REFUSES, op, arguments, words)

    def call(self, op: OpDef, arguments: Arguments) -> Any:
        call = as_written(op, arguments)
        if (function := torch_function(self._torch, call.name)) is None:
            raise Unsupported(f"PyTorch has no {call.name}")
        if call.name in _GIVEN_ROW_MAJOR:
            call = replace(call, args=(call.args[0].copy(), *call.args[1:]))
        call, function = as_fbgemm_takes(call), with_flat_rows(function, call)
        if is_executorchs := call.name.startswith("llama::"):
            require_executorch_takes(call)
        is_dense = is_executorchs or is_given_row_major(call) or call.name in _IGNORING_STRIDES
        convert = self._row_major if is_dense else self._imported
        try:
            theirs = imported_call(call, convert)
            with warnings.catch_warnings(action="ignore"):
                answer = as_our_results(theirs, function(*theirs.args, **theirs.kwargs))
        except _REFUSALS as error:
            words = str(error).strip().partition("\n")[0]
            if "not implemented for" in words:
                raise Unsupported(f"PyTorch says: {words}") from error
            raise OpError(words) from error
        for place in call.written:
            written = theirs.argument(place)
            listed = written if isinstance(written, list) else [written]
            for array, tensor in zip(tensors_in(call.argument(place)), listed, strict=False):
                array[...] = self._exported(tensor)
        if isinstance(answer, list | tuple):
            return [self._exported(tensor) for tensor in answer]
        return self._exported(answer)

    def _row_major(self, value: Any) -> Any:
        theirs = as_torch(self._torch, value)
        if not isinstance(value, np.ndarray):
            return theirs
        return self._torch.empty(value.shape, dtype=theirs.dtype).copy_(theirs)

    def _imported(self, value: Any) -> Any:
        """Strides choose among PyTorch's kernels, so they are kept; it has no negative ones."""
        if not isinstance(value, np.ndarray) or not value.size or value.flags.c_contiguous:
            return as_torch(self._torch, value)
        if any(step < 0 or step % value.itemsize for step in value.strides):
            return as_torch(self._torch, value)
        distinct = value[tuple(slice(None if step else 1) for step in value.strides)]
        dense = as_torch(self._torch, distinct)
        strides = [step // value.itemsize for step in value.strides]
        laid_out = self._torch.empty_strided(distinct.shape, strides, dtype=dense.dtype)
        return laid_out.copy_(dense).expand(value.shape)

    def _exported(self, tensor: Any) -> Any:
        if tensor is None:
            return None
        if min(tensor.shape, default=0) < 0:
            raise RuntimeError(f"PyTorch made a tensor of shape {list(tensor.shape)}")
        return as_array(tensor).copy()
