"""Hints for quantization, made of the lines that several ops share."""


def _lines(*parts: str) -> str:
    return "\n".join(line.strip() for part in parts for line in part.strip().splitlines())


def _names(names: str) -> str:
    return " ".join(f"quantized_decomposed::{name}" for name in names.split())


_LEVELS = """
    T, low, high = pick([i8, -128, 127], [u8, 0, 255], [i8, -8, 7], [i8, -127, 127], [i16, -2048, 2047])
"""
_WIDE_LEVELS = _lines(
    _LEVELS, "T, low, high = pick(*[[T, low, high]] * 6, [i32, -2**31, 2**31 - 1])"
)
_RANGE = "quant_min, quant_max = [low, high]"
_OPTIONAL_RANGE = """
    is_whole = low == lowest_level(T) and high == highest_level(T)
    quant_min, quant_max = pick([low, high], [None, None]) if is_whole else [low, high]
"""
# Whole numbers over a scale of 2 are exact ties, which show the rounding mode.
_STEPS = """
    is_tied = pick(False, False, True)
    least, most = [2.0, 2.0] if is_tied else pick([0.004, 0.05], [0.01, 0.3], [0.5, 0.5])
    first, end = [max(low, -128), min(high, 255) + 1]
"""
_FLOATS = """
    input = tensor(S)
    input = ints(S, -300, 300, input.dtype) if is_tied else input
"""
_INTEGERS = "input = tensor(S, T)"
_SCALE_DTYPE = "F = pick(f32, f32, f64, input.dtype if is_float(input.dtype) else pick(f16, bf16))"

_TENSOR = "S = shape()"
_CHANNEL = """
    S = shape() or [size()]
    axis = between(-len(S), len(S) - 1)
    P = [S[axis]]
"""
_TOKEN = """
    S = shape() or [size()]
    P = S[:-1] + [1]
"""
_GROUP = """
    rows, groups, length = pick([size(), pick(1, 2, 3), pick(2, 5, 32)], [pick(1, 3), size(), 2], [2, 2, size() + 2])
    S = [rows, groups * length]
    P = [rows, groups]
    group_size = length + pick(0, 7) if groups == 1 else length
"""
_BLOCKS = """
    outer = shape()[:4] or [size()]
    kinds = [pick("each", "whole", "split") for n in outer]
    block_size = [1 if kind == "each" else n if kind == "whole" else pick(2, 3, 4) for n, kind in zip(outer, kinds)]
    S = [n * b if kind == "split" else n for n, b, kind in zip(outer, block_size, kinds)]
    counts = [1 if b == n else n // b for n, b in zip(S, block_size)]
    P = pick(counts, [n for n in counts if n != 1])
"""

_NUMBERS = """
    scale = pick(least, most)
    zero_point = pick(0, between(first, end - 1))
"""
_ELEMENTS = """
    scale = uniform(pick([1], []), least, most, F)
    zero_point = ints(pick([1], []), first, end, pick(i32, i32, i32, i64))
"""
_SCALES = "scales = uniform(P, least, most, F)"
_USUAL_SCALES = "scales = uniform(P, least, most, pick(f32, F))"  # PT2E's are float32
_ZEROS = "zero_points = ints(P, first, end, pick(i64, i32))"
# The command line draws floats afresh, around 0, so only signed levels get float zero points.
_REAL_ZEROS = "zero_points = ints(P, first, end, pick(i64, i32, f32, F) if low < 0 else i32)"
_MAYBE = "zero_points = pick(zero_points, zero_points, None)"
_AFFINE = """
    scale = uniform(P, least, most, F)
    zero_point = pick(ints(P, first, end, i32), ints(P, first, end, T), ints(P, first, end, f32 if low < 0 else T), None)
"""
_OUT = "out_dtype = pick(None, f32, f16, bf16, f64)"
_OUTPUT = "output_dtype = pick(f32, f32, f16, bf16)"


def _hint(shape: str, values: str, *rest: str) -> str:
    return _lines(_WIDE_LEVELS, _RANGE, _STEPS, shape, values, _SCALE_DTYPE, *rest)


def _of_fake(shape: str, *rest: str) -> str:
    floats = _FLOATS.replace("input", "self")
    return _lines(_LEVELS, _RANGE, _STEPS, shape, floats, "F = f32", *rest)


def _of_table(levels: str, bytes_per_row: str) -> str:
    return _lines(
        levels,
        f"""
        weight_quant_min, weight_quant_max = [low, high]
        rows, groups, length = [size() + 1, pick(1, 2, 3), 2 * pick(1, 3, 16, size() + 1)]
        weight = tensor([rows, {bytes_per_row}], T)
        weight_scales = uniform(pick([rows], [rows, 1]) if groups == 1 else [rows, groups], 0.004, 0.3)
        weight_zero_points = pick(None, ints(weight_scales.shape, low, high + 1, weight_scales.dtype)) if low < 0 else None
        indices = ints(shape()[:2], 0, rows)
        """,
    )


_DTYPE = "dtype = T"
_BYTES = _of_table("T, low, high = pick([i8, -128, 127], [u8, 0, 255])", "groups * length")
_NIBBLES = _of_table("T, low, high = [u8, -8, 7]", "groups * length // 2")
_ROWS_DTYPE = "dtype = pick(None, f32, f16, bf16)"

HINTS = {
    _names("quantize_per_tensor"): _hint(_TENSOR, _FLOATS, _NUMBERS, _DTYPE),
    _names("quantize_per_tensor.tensor"): _hint(_TENSOR, _FLOATS, _ELEMENTS, _DTYPE),
    _names("quantize_per_channel"): _hint(_CHANNEL, _FLOATS, _SCALES, _ZEROS, _DTYPE),
    _names("quantize_per_token"): _hint(_TOKEN, _FLOATS, _SCALES, _REAL_ZEROS, _DTYPE),
    _names("quantize_per_channel_group"): _hint(_GROUP, _FLOATS, _SCALES, _REAL_ZEROS, _DTYPE),
    _names("dequantize_per_tensor"): _hint(_TENSOR, _INTEGERS, _NUMBERS, _DTYPE, _OUT),
    _names("dequantize_per_tensor.tensor"): _hint(_TENSOR, _INTEGERS, _ELEMENTS, _DTYPE, _OUT),
    _names("dequantize_per_channel"): _hint(
        _CHANNEL, _INTEGERS, _USUAL_SCALES, _REAL_ZEROS, _MAYBE, _DTYPE, _OUT
    ),
    _names("dequantize_per_token"): _hint(_TOKEN, _INTEGERS, _SCALES, _REAL_ZEROS, _DTYPE, _OUTPUT),
    _names("dequantize_per_channel_group"): _hint(
        _GROUP, _INTEGERS, _SCALES, _REAL_ZEROS, _MAYBE, _DTYPE, _OUTPUT
    ),
    "torchao::quantize_affine": _hint(
        _BLOCKS, _FLOATS, _AFFINE, _OPTIONAL_RANGE, "output_dtype = T"
    ),
    "torchao::dequantize_affine": _hint(
        _BLOCKS, _INTEGERS, _AFFINE, _OPTIONAL_RANGE, "input_dtype = T", _OUTPUT
    ),
    _names("choose_qparams.tensor choose_qparams_symmetric.tensor"): _lines(
        _LEVELS, _RANGE, _DTYPE, "eps = pick(2.0**-12, 2.0**-23, 0.01)"
    ),
    _names("choose_qparams_per_token choose_qparams_per_token_asymmetric"): "dtype = i8",
    "torchao::choose_qparams_affine": _lines(
        _LEVELS,
        _OPTIONAL_RANGE,
        _BLOCKS,
        """
        input = tensor(S)
        target_dtype = T
        eps = pick(None, 2.0**-23, 0.01)
        scale_dtype = pick(None, f32, bf16)
        zero_point_dtype = pick(None, T, i32, f32)
        """,
    ),
    _names("embedding_byte"): _BYTES,
    _names("embedding_byte.dtype"): _lines(_BYTES, _ROWS_DTYPE),
    _names("embedding_4bit"): _NIBBLES,
    _names("embedding_4bit.dtype"): _lines(_NIBBLES, _ROWS_DTYPE),
    "_int_mm": """
        self = tensor(tuned([size(), size()], [between(20, 40), between(1600, 1800)], [pick(1, 4), 320]), pick(i8, u8))
        mat2 = tuned(mat2, tensor([K, between(65, 100)], i8), laid_out(tensor([K, between(17, 40)], i8), [1, 0]))
    """,
    "_weight_int8pack_mm": """
        self = tensor(tuned([size(), pick(size(), 16, 64)], [between(7, 20), 832], [pick(1, 3), 96]))
        mat2 = tuned(mat2, tensor([between(65, 100), K], i8))
        scales = uniform(mat2.shape[:1], 0.004, 0.3, self.dtype)
    """,
    "_scaled_mm": """
        # Weights are usually stored by column. Large scales make a float8 result overflow.
        mat2 = pick(mat2, laid_out(mat2, [1, 0]))
        shapes = pick([[M, 1], [1, N]], [[M, 1], [1, N]], [[], []], [[1, 1, 1], [1]])
        most = pick(0.3, 2, 2, 300)
        scale_a = uniform(shapes[0], most / 8, most)
        scale_b = uniform(shapes[1], most / 8, most)
        bias = pick(None, tensor([N]), tensor([N]), tensor([1, N]))
        scale_result = pick(None, uniform([], 2, 4), uniform([1], 0.1, 0.4))
        out_dtype = pick(f32, f32, f32, bf16, f16, None, f8e4m3, f8e5m2)
    """,
    "fake_quantize_per_tensor_affine": _of_fake(_TENSOR, _NUMBERS),
    "fake_quantize_per_tensor_affine.tensor_qparams": _of_fake(_TENSOR, _ELEMENTS),
    "fake_quantize_per_channel_affine": _of_fake(
        _CHANNEL, "scale = uniform(P, least, most, F)", "zero_point = ints(P, first, end, i32)"
    ),
}
