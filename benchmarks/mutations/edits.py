"""The small edits that make mutants, and the ops that run each file of C."""

from __future__ import annotations

import re
from collections.abc import Iterator

Change = tuple[int, str, str]  # the number of a line, the line, and what it becomes
Edits = dict[str, list[tuple[str, str]]]  # by name: patterns, each with its replacement


def _swaps(*pairs: str) -> list[tuple[str, str]]:
    """Each pair is two words, and either may replace the other."""
    words = [pair.split() for pair in pairs]
    return [
        (rf"\b{a}\b" if a[0].isalpha() else f"(?<= ){re.escape(a)}(?= )", b)
        for pair in words
        for a, b in (pair, pair[::-1])
    ]


ANY_CODE: Edits = {
    "boundary": _swaps("< <=", "> >="),
    "condition": _swaps("== !=", "< >", "&& ||", "and or"),
    "arithmetic": [*_swaps("+ -", "<< >>", "& |"), (r"(?<=[\w)] )\*(?= )", "+"), (" // ", " % ")],
    "off by one": [(r" [+-] 1\b(?!\.)", ""), (r"(?<=[=<>] )0\b(?!\.)", "1")],
    "constant": [(r"\b(?!0\.0\b)(\d+\.\d+)", r"(1.001 * \1)"), (r"(?<![\w.])2(?![\w.])", "3")],
}
REGISTRY_CODE: Edits = {
    **ANY_CODE,
    "function": [
        *_swaps(
            "min max", "MIN MAX", "SUM PROD", "ANY ALL", "all any", "floor trunc", "ceil round"
        ),
        *_swaps("sin cos", "sinh tanh", "log2 log10", "sqrt rsqrt", "f32 f64", "True False"),
        (r"\bexpm1\(([^()]*)\)", r"(exp(\1) - 1)"),
        (r"\blog1p\(([^()]*)\)", r"log(1 + \1)"),
        (r"\b(?:abs|sign|as_float)\(", "("),
    ],
    "operand": [*_swaps("self other"), (r"(?<=[( ])-(?=\w)", ""), (r"\bnot ", "")],
}
RULES: Edits = {**REGISTRY_CODE, "lost rule": [(r"^\s*(?:assert |check_\w+\().*", "")]}
TYPES: Edits = {
    "looser type": [(r"\bReal\b|\bFloat\b", "Any"), (r"\bNat\b", "int"), (r"\bPos\b", "Nat")],
    "narrower type": [(r"\bAny\b", "Real"), (r"\bReal\b", "Float"), (r"\bNat\b", "Pos")],
}
C_CODE: Edits = {
    **ANY_CODE,
    "function": _swaps("of_min of_max", "true false"),
    "lost stride": [(r" \* [\w.>-]*(?:strides?|steps?)\b(?:\[[^\]]*\])*", "")],
    "lost sum": [(r" \+= ", " = ")],
    "lost statement": [(r"^\s+[\w.>*\[\]-]+(?: [-+*]?= |\().*;$", ";")],
    "narrow integer": [(r"\bconst int64_t (?=\w+ = )", "const int16_t ")],
}
# The ops that run each file under templates/c. A header also serves its namesakes: gemm*.
OPS_OF_FILE = {
    "elementwise.c.j2": ["add.Tensor", "where.self"],
    "reduce": ["_softmax", "max.dim", "var.correction", "native_group_norm"],
    "matmul.c.j2": ["addmm"],
    "runtime/bytes": ["cat", "index.Tensor", "embedding"],
    "runtime/convert": ["_to_copy", "mul.Tensor", "tril", "arange"],
    "runtime/copy": ["permute_copy", "cat", "broadcast_to", "constant_pad_nd"],
    "runtime/count": ["nonzero", "masked_select"],
    "runtime/flat": ["as_strided_copy"],
    "runtime/gather": ["gather", "embedding", "index_select"],
    "runtime/gemm": ["addmm", "bmm", "convolution"],
    "runtime/lanes": ["_softmax", "max.dim", "where.self", "lt.Tensor"],
    "runtime/loops": ["add.Tensor", "permute_copy"],
    "runtime/map": ["add.Tensor"],
    "runtime/maths_exp": ["exp", "expm1", "sinh", "cosh"],
    "runtime/maths_float": ["exp", "sinh", "log", "sin", "tan", "asin", "atan", "erf"],
    "runtime/maths_fmod": ["fmod.Tensor"],
    "runtime/maths_integer": [
        "floor_divide",
        "pow.Tensor_Tensor",
        "bitwise_right_shift.Tensor",
        "bitwise_left_shift.Tensor",
        "bitwise_not",
        "abs",
    ],
    "runtime/maths_log": ["log", "log1p", "log2", "log10", "asinh", "acosh", "atanh"],
    "runtime/maths_pow": ["pow.Tensor_Tensor"],
    "runtime/maths_saturating": ["tanh", "erf"],
    "runtime/maths_trig": ["sin", "cos", "tan", "asin", "acos", "atan", "atan2"],
    "runtime/noise": ["rand"],
    "runtime/rectangle": ["t_copy", "permute_copy", "cat"],
    "runtime/reduce": ["sum.dim_IntList", "max.dim"],
    "runtime/reduce_positions": ["max.dim", "min.dim"],
    "runtime/reducers": ["sum.dim_IntList", "max.dim", "native_group_norm"],
    "runtime/rules": ["sub.Tensor", "index_select", "view_copy", "split_with_sizes_copy.out"],
    "runtime/shares": ["avg_pool2d", "scatter_add"],
    "runtime/rules_data": ["index_select", "masked_scatter", "fbgemm::remap_indices_update_utils"],
    "runtime/rules_tensors": ["mean.dim", "addmm", "gather", "avg_pool2d"],
    "runtime/rules_views": [
        "roll",
        "unfold_copy",
        "split_with_sizes_copy",
        "flip",
        "_conj_physical",
    ],
    "runtime/scatter": ["scatter_add", "scatter.src"],
    "runtime/window": ["avg_pool2d", "max_pool2d_with_indices", "upsample_bilinear2d.vec"],
    "runtime/window_points": [
        "avg_pool2d",
        "max_pool2d_with_indices",
        "_adaptive_avg_pool2d",
        "_upsample_bilinear2d_aa",
    ],
    "runtime/window_pick": ["upsample_nearest2d.vec"],
    "runtime/winograd": ["convolution"],
    "own/batch_norm": ["_native_batch_norm_legit"],
    "own/bincount": ["bincount"],
    "own/bisect": ["searchsorted.Tensor"],
    "own/convolution": ["convolution"],
    "own/convolution_backward": ["convolution_backward"],
    "own/cummax": ["cummax", "cummin"],
    "own/cumprod": ["cumprod"],
    "own/cumsum": ["cumsum"],
    "own/fft": ["_fft_parts"],
    "own/grid_sample": ["grid_sampler_2d"],
    "own/index": ["index.Tensor", "index_put"],
    "own/index_mask": ["nonzero", "masked_select", "masked_scatter", "index.Tensor"],
    "own/masked_scatter": ["masked_scatter"],
    "own/masked_select": ["masked_select"],
    "own/multinomial": ["multinomial"],
    "own/nonzero": ["nonzero"],
    "own/pieces": ["cumsum", "_native_batch_norm_legit", "_pdist_forward"],
    "own/repeat_interleave": ["repeat_interleave.Tensor"],
    "own/distances": ["_pdist_forward", "_cdist_forward"],
    "own/cdist": ["_cdist_forward"],
    "own/pdist": ["_pdist_forward"],
    "own/remap": ["fbgemm::remap_indices_update_utils"],
    "own/pick": ["kthvalue", "median.dim", "nanmedian.dim", "mode"],
    "own/randint": ["randint.low"],
    "own/randperm": ["randperm"],
    "own/running": ["cummax", "cumprod"],
    "own/topk": ["topk"],
}


def edited(text: str, edits: Edits) -> Iterator[tuple[str, Change]]:
    """Messages, comments and Jinja's own statements are left alone."""
    blanked = re.sub(
        r'/\*.*?\*/|\{#.*?#\}|\{%.*?%\}|\{\{.*?\}\}|"[^"\n]*"|(?:^|  )#[^\n]*',
        lambda match: re.sub(r"[^\n]", "\0", match[0]),
        text,
        flags=re.DOTALL | re.MULTILINE,
    )
    for number, (line, code) in enumerate(zip(text.split("\n"), blanked.split("\n"), strict=True)):
        for name, pairs in edits.items():
            for pattern, replacement in pairs:
                for match in re.finditer(pattern, code):
                    if "\0" not in match[0] or name in ("lost rule", "lost statement"):
                        after = line[: match.start()] + match.expand(replacement)
                        yield name, (number, line, after + line[match.end() :])
