"""PyTorch as the second judge: of the references' results, and of what the rules refuse.

It is called as `opforge check --impl torch` calls it, so its table of documented differences
applies. The calls are small, because sizes mean little to a reference or a rule.
"""

import re
import zlib

import numpy as np
import pytest

import opforge
from opforge.checker.adapters.pytorch_differences import Difference, find
from opforge.checker.cases.case_files import record
from opforge.checker.cases.invalid import generate_invalid
from opforge.checker.cases.valid import generate_valid
from opforge.checker.findings import Status
from opforge.checker.runs.worker import Target
from opforge.checker.runs.workers import PATIENCE, Nursery, Worker
from opforge.core.seeds import takes_seed

CATALOG = opforge.load()
ATEN = [name.removeprefix("aten::") for name in CATALOG.names if name.startswith("aten::")]
# The steps of composed ops, which PyTorch lacks.
OUR_STEPS = ("_fft_parts", "_reduce_segments", "_scatter_combine", "_trigamma")
ATEN = [name for name in ATEN if name not in OUR_STEPS]
PYTORCH = Target("torch", is_impl=True)
VALID_CALLS, INVALID_CALLS = 12, 7

# Those of docs/findings.md that small calls meet. The checker goes on reporting them.
PYTORCH_BUGS = [
    Difference("a bug", ops, lambda _, problem, pattern=pattern: re.search(pattern, problem))
    for ops, pattern in {
        "div.*_mode avg_pool?d": "SIGFPE",
        "_native_batch_norm_legit* max_pool2d_with_indices_backward": "crashed",
        "max_pool2d_with_indices_backward": "accepted .* the index",
        "convolution_backward": "crashed",
        "native_layer_norm_backward": "crashed|accepted .* must have the shape",
        "pixel_*shuffle max_pool3d_with_indices": "Unsupported memory format",
        "pixel_unshuffle native_dropout": r"(out|mask) is \w+\[(\d+,)*0[],]",
        "_adaptive_avg_pool2d re*_pad?d": "made a tensor of shape",
        "index_put index_put_": "accepted .* values is",
        "index.Tensor index_put index_put_": "accepted .* indices cover",
        "max_pool2d_with_indices": "Expected input_depth",
        "sinh cosh": r"is -?inf, expected -?\d\.\d+e\+38",
        "erf": r"is -?0(\.0)?, expected",
    }.items()
]
PYTORCH_BUGS += [
    Difference("a bug", "_upsample_bilinear2d_aa", lambda a, _: a["output_size"][-1:] == [1]),
    Difference("a bug", "_embedding_bag*", lambda a, _: a["offsets"].size == 0 < a["indices"].size),
    Difference("a bug", "_int_mm", lambda a, _: 0 in a["self"].strides + a["mat2"].strides),
    Difference("a bug", "_weight_int8pack_mm", lambda a, _: is_ragged_bfloat16(a["self"])),
    Difference("a bug", "_weight_int8pack_mm", lambda a, _: is_strided(a["scales"])),
    Difference("a bug", "fake_quantize_per_channel_affine", lambda a, _: a["scale"].size == 0),
    Difference("a bug", "*median.dim", lambda a, _: 0 in a["self"].strides),
    Difference("a bug", "addmv", lambda a, _: a["mat"].size == 0),
    Difference("a bug", "_adaptive_avg_pool3d", lambda a, _: a["self"].itemsize == 2),
    Difference("a bug", "native_group_norm", lambda a, _: is_strided(a["weight"], a["bias"])),
]


def is_ragged_bfloat16(rows):
    """Its kernel reads whole vectors."""
    return rows.dtype.name == "bfloat16" and rows.ndim == 2 and rows.shape[1] % 16 != 0


def is_strided(*tensors):
    return any(tensor is not None and not tensor.flags.c_contiguous for tensor in tensors)


@pytest.fixture(scope="module")
def worker(torch):
    with Nursery([PYTORCH]) as nursery, Worker(nursery) as worker:
        yield worker


def calls(op):
    """The arguments of each, and whether they are valid."""
    rng = np.random.default_rng(zlib.crc32(op.schema.name.encode()))
    for _ in range(VALID_CALLS):
        yield generate_valid(op, rng), True
    for turn in range(INVALID_CALLS):
        if not (call := generate_invalid(op, rng, turn)):
            break
        yield call.arguments, False


@pytest.mark.parametrize("name", ATEN)
@pytest.mark.slow
def test_pytorch_gives_the_same_results_and_refuses_the_same_calls(worker, name):
    op, agreed = CATALOG.op(name), 0
    # Another generator's numbers can fail for their distribution, but never be ok.
    is_random = takes_seed(op) and name != "native_dropout"
    best = Status.INCONCLUSIVE if is_random else Status.PASSED
    for arguments, valid in calls(op):
        attempt = worker.attempt(PYTORCH, op, record(op, arguments, valid), PATIENCE)
        finding = attempt.finding
        if finding.failed and not find(PYTORCH_BUGS, op, arguments, finding.text):
            pytest.fail(f"{attempt.heading.call}: {finding.text}")
        agreed += valid and finding.status is best
    assert agreed >= VALID_CALLS // 4
