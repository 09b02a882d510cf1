"""Times the sparse ops beside FBGEMM's own, and the embedding bag beside PyTorch's.

Exits 1 unless the geometric mean of the ratios is 1.5 and none is under 0.9. Each library runs in
a process of its own, since idle threads that spin would slow the other.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from functools import partial

import numpy as np

WANTED_MEAN, WANTED_LEAST = 1.5, 0.9
SIZES = {"small": 0, "large": 1}
SECONDS_PER_CASE = 0.06
SPARSE_TYPES = {"float32": (0, 32), "float16": (1, 16), "int8": (2, 8), "int4": (3, 4)}
HOST = 3


def offsets_of(lengths, dtype=np.int64):
    return np.concatenate([[0], np.cumsum(lengths)]).astype(dtype)


def floats(rng, *shape):
    return rng.random(shape, np.float32) * 2 - 1


def quantized_rows(rng, rows, code_bytes, header_dtype, header_first=False):
    codes = rng.integers(256, size=(rows, code_bytes), dtype=np.uint8)
    header = floats(rng, rows, 2).astype(header_dtype).view(np.uint8)
    return np.hstack([header, codes] if header_first else [codes, header])


def jagged_cases(rng, size):
    """26 features, as in DLRM, with 10 ids to a bag on average."""
    features, batch = 26, (128, 4096)[size]
    lengths = rng.integers(21, size=(features, batch), dtype=np.int32)
    flat, offsets = lengths.ravel(), offsets_of(lengths, np.int32)
    total = int(offsets[-1])
    ids, weights = rng.integers(2**40, size=total), floats(rng, total)
    for kind in ("inclusive", "exclusive", "complete"):
        yield f"{kind}_cumsum", f"fbgemm::asynchronous_{kind}_cumsum", (flat,)
    yield "offsets_range", "fbgemm::offsets_range", (offsets[:-1], total)
    yield "lengths_range", "fbgemm::lengths_range", (flat,)
    yield "segment_sum_csr", "fbgemm::segment_sum_csr", (1, offsets, weights)
    shuffle = rng.permutation(len(flat)).astype(np.int32)
    yield "invert_permute", "fbgemm::invert_permute", (shuffle,)
    yield "permute_1D", "fbgemm::permute_1D_sparse_data", (shuffle, flat, ids, None, total)
    order = rng.permutation(features).astype(np.int32)
    yield "permute_2D", "fbgemm::permute_2D_sparse_data", (order, lengths, ids, weights, total)


def padding_cases(rng, size):
    """Users' histories, as sequences of embeddings."""
    batch, longest, width = ((32, 50, 64), (256, 200, 128))[size]
    offsets = offsets_of(rng.integers(longest + 1, size=batch))
    values, dense = floats(rng, offsets[-1], width), floats(rng, batch, longest, width)
    yield "jagged_to_padded", "fbgemm::jagged_to_padded_dense", (values, [offsets], [longest])
    yield "dense_to_jagged", "fbgemm::dense_to_jagged", (dense, [offsets], len(values))


def rowwise_cases(rng, size):
    rows, width = ((256, 64), (32768, 128))[size]
    table = floats(rng, rows, width)
    yield "to 8 bits", "fbgemm::FloatToFused8BitRowwiseQuantized", (table,)
    packed = quantized_rows(rng, rows, width, np.float32)
    yield "from 8 bits", "fbgemm::Fused8BitRowwiseQuantizedToFloat", (packed,)
    for bits in (4, 2):
        yield f"to {bits} bits", "fbgemm::FloatToFusedNBitRowwiseQuantizedSBHalf", (table, bits)
        packed = quantized_rows(rng, rows, width * bits // 8, np.float16)
        yield f"from {bits} bits", "fbgemm::FusedNBitRowwiseQuantizedSBHalfToFloat", (packed, bits)


def bag_cases(rng, size):
    rows, width, batch = ((10_000, 64, 64), (200_000, 128, 2048))[size]
    weight, offsets = floats(rng, rows, width), offsets_of(rng.integers(41, size=batch))
    indices = rng.integers(rows, size=offsets[-1])
    for mode, name in enumerate(("sum", "mean", "max")):
        arguments = weight, indices, offsets[:-1], False, mode
        yield f"bag {name}", "aten::_embedding_bag_forward_only", arguments


def table_batched_cases(rng, size):
    tables, rows, width, batch = ((4, 5000, 64, 32), (8, 25_000, 128, 512))[size]
    offsets = offsets_of(rng.integers(41, size=tables * batch), np.int32)
    indices = rng.integers(rows, size=offsets[-1], dtype=np.int32)
    for name, (kind, bits) in SPARSE_TYPES.items():
        if bits > 8:
            memory = floats(rng, tables * rows, width).astype(name).view(np.uint8)
        else:
            memory = quantized_rows(rng, tables * rows, width * bits // 8, np.float16, True)
        arguments = (
            *(memory.ravel(), np.zeros(0, np.uint8), np.full(tables, HOST, np.int32)),
            *(np.arange(tables) * (memory.size // tables), np.full(tables, kind, np.uint8)),
            *(np.arange(tables + 1, dtype=np.int32) * width, tables * width, *[width] * 5),
            *(indices, offsets, 0, None, 0),
        )
        op = "fbgemm::int_nbit_split_embedding_codegen_lookup_function"
        yield f"tables {name}", op, arguments


def aligned(value):
    """On a cache line, as PyTorch's tensors are. Both sides get their arguments this way."""
    if not isinstance(value, np.ndarray):
        return [*map(aligned, value)] if isinstance(value, list | tuple) else value
    memory = np.empty(value.nbytes + 64, np.uint8)
    copy = memory[-memory.ctypes.data % 64 :][: value.nbytes].view(value.dtype).reshape(value.shape)
    copy[...] = value
    return copy


def cases(only, batches):
    """Lengths that were short and repeated would be learned by the branch predictor."""
    makers = jagged_cases, padding_cases, rowwise_cases, bag_cases, table_batched_cases
    for size_name, size in SIZES.items():
        for make in makers:
            count = batches if (make, size_name) == (jagged_cases, "small") else 1
            made = (make(np.random.default_rng(seed), size) for seed in range(count))
            for calls in zip(*made, strict=True):
                name, op, _ = calls[0]
                if not only or any(word in name for word in only):
                    yield f"{name}, {size_name}", op, [aligned(call[2]) for call in calls]


def with_opforge(threads):
    os.environ["OPFORGE_THREADS"] = str(threads)
    import opforge

    return lambda op, arguments: partial(opforge.call, op, *arguments)


def with_fbgemm(threads):
    import fbgemm_gpu  # noqa: F401
    import torch

    from opforge.checker.adapters.torch_calls import exact_overload, start_torch

    start_torch(threads)

    def imported(value):
        if isinstance(value, list):
            return [*map(imported, value)]
        return torch.from_numpy(value) if isinstance(value, np.ndarray) else value

    return lambda op, arguments: partial(exact_overload(torch, op), *map(imported, arguments))


def microseconds(calls, clock):
    """The least of several runs, each of enough turns through the calls to last 0.5 ms."""

    def run(turns):
        start = clock()
        for call in calls * turns:
            call()
        return (clock() - start) / turns

    turns = int(5e-4 / run(2)) + 1
    end = clock() + SECONDS_PER_CASE
    times = [run(turns) for _ in range(3)]
    while clock() < end:
        times.append(run(turns))
    return min(times) / len(calls) * 1e6


def fingerprint(answer):
    """A weighted sum of the main result, to show that both sides did the same work."""
    results = answer if isinstance(answer, tuple) else [answer]
    main = np.asarray(results[len(results) == 3]).ravel()[::7]
    return float((np.abs(main.astype(np.float64)) * (np.arange(main.size) % 11)).sum())


def measure(side, threads, options):
    prepare = {"opforge": with_opforge, "fbgemm": with_fbgemm}[side](threads)
    clock = time.thread_time if options.cpu_time else time.perf_counter
    found = {}
    for name, op, batches in cases(options.only, options.batches):
        calls = [prepare(op, arguments) for arguments in batches]
        found[name] = fingerprint(calls[0]()), microseconds(calls, clock)
    return found


def in_own_process(side, threads):
    command = [sys.executable, __file__, *sys.argv[1:], "--side", side, "--threads", str(threads)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="parts of the names of the cases to run")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--batches", type=int, default=8, help="of lengths, for small jagged cases")
    parser.add_argument("--cpu-time", action="store_true", help="for 1 thread on a busy machine")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        print(json.dumps(measure(options.side, options.threads[0], options)))
        return False
    ratios = []
    print(f"{'case':28}{'threads':>8}{'opforge, us':>13}{'FBGEMM, us':>12}{'ratio':>7}")
    for threads in options.threads:
        ours, theirs = (in_own_process(side, threads) for side in ("opforge", "fbgemm"))
        for name, (answer, our_time) in ours.items():
            expected, their_time = theirs[name]
            np.testing.assert_allclose(answer, expected, rtol=1e-6, err_msg=name)
            ratios.append(their_time / our_time)
            print(f"{name:28}{threads:8}{our_time:13.1f}{their_time:12.1f}{ratios[-1]:7.2f}")
    mean = statistics.geometric_mean(ratios)
    print(f"geometric mean {mean:.2f}, least {min(ratios):.2f}")
    return mean < WANTED_MEAN or min(ratios) < WANTED_LEAST


if __name__ == "__main__":
    sys.exit(main())
