"""StableHLO's FFT, whose operand is the only complex value in a module."""

from __future__ import annotations

from ..ir.value import Value

_NEEDS_COMPILING = 2**40  # as work: the interpreter takes quadratic time


def fft(rows: Value, is_inverse: bool) -> Value:
    """With the parts exchanged, the transform is the inverse one without its division."""
    builder, (count, length, _) = rows.builder, rows.shape
    shape, way = (count, length), -1 if is_inverse else 1
    parts = [builder.reshape(builder.slice(rows, 2, part, 1), shape) for part in (0, 1)[::way]]
    real = builder.type_of(parts[0])
    whole = f"tensor<{count}x{length}xcomplex<{real.rpartition('x')[2]}>"
    joined = builder.op(f"stablehlo.complex %s, %s : {whole}", parts, shape, rows.dtype)
    text = f"stablehlo.fft %s, type = FFT, length = [{length}] : ({whole}) -> {whole}"
    made = builder.op(text, [joined], shape, rows.dtype, work=_NEEDS_COMPILING)
    parts = [
        builder.op(f"stablehlo.{name} %s : ({whole}) -> {real}", [made], shape, rows.dtype)
        for name in ("real", "imag")[::way]
    ]
    return builder.concat([builder.reshape(part, (*shape, 1)) for part in parts], 2)
