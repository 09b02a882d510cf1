"""Seeded random programs in low precision, prepared and compared with their steps run one by one.

python tests/narrow_programs.py plain|varied|chain FIRST COUNT [C FLAGS]"""

import math
import os
import sys
from unittest import mock

import numpy as np
from test_engine_low_precision import SPELLINGS, program_of

from opforge.core.arrays import NUMPY_DTYPES, aligned_bytes
from opforge.runner.backends.cpu import arena
from opforge.runner.backends.cpu.backend import TUNED_FLAGS, NativeBackend
from opforge.runner.backends.cpu.launches import Compiled
from opforge.runner.backends.cpu.prepared import PreparedProgram
from opforge.testing import working_backend

DTYPES = {short: NUMPY_DTYPES[name] for name, short in SPELLINGS.items()}
GUARD = 4096  # bytes


class Program:
    """Most methods add lines, and give the name of a value."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.arrays, self.lines, self.results = {}, [], []
        last = self.body()
        self.lines.append(f"return {', '.join([last, *self.results])}")
        self.text = "\n".join(self.lines)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def size(self, low, high):
        """Small ones are likelier."""
        return int(math.exp(self.rng.uniform(math.log(low), math.log(high + 1))))

    def step(self, call):
        self.lines.append(f"v{len(self.lines)} = {call}")
        return f"v{len(self.lines) - 1}"

    def given(self, values, dtype, is_constant):
        name = f"{'w' if is_constant else 'x'}{len(self.arrays)}"
        self.arrays[name] = np.asarray(values).astype(DTYPES[dtype])
        return name

    def whole(self, shape, dtype, is_constant, low=-4, high=4):
        return self.given(self.rng.integers(low, high + 1, shape), dtype, is_constant)

    def viewed(self, shape, make):
        """`make` gives a value of any shape, and this a view of one."""
        rank, dim = len(shape), int(self.rng.integers(len(shape)))
        kind = self.pick("dense", "dense", "last", "last", "permuted", "sliced", "flipped", "wide")
        if kind in ("last", "permuted"):
            order = self.rng.permutation(rank).tolist()
            if kind == "last" and rank > 2:
                order = [0, *range(2, rank), 1]
            base = make([shape[d] for d in order])
            return self.step(f"permute_copy({base}, {np.argsort(order).tolist()})")
        other = list(shape)
        if kind == "sliced":
            start, step = self.pick(0, 1, 4), self.pick(1, 1, 2)
            other[dim] = end = start + step * shape[dim]
            return self.step(f"slice_copy({make(other)}, {dim}, {start}, {end}, {step})")
        if kind == "wide":
            other[dim] = 1
            return self.step(f"expand_copy({make(other)}, {list(shape)})")
        return make(shape) if kind == "dense" else self.step(f"flip({make(shape)}, [{dim}])")


class Layer(Program):
    """A product or a pool. Its data is small whole numbers times powers of two, so every sum is
    exact in any order."""

    oracle = "reference"
    varied = True

    def body(self):
        self.dtype = self.pick("f32", "f32", "f32", "bf16", "f16")
        kind = self.pick(self.linear, self.linear, self.convolution, self.image_layer)
        return self.ending(*kind())

    def rarely(self):
        return self.varied and self.rng.random() < 0.15

    def scales(self, shape, is_constant):
        signs = self.rng.choice([1, -1], shape) if self.rarely() else 1
        return self.given(signs * 2.0 ** self.rng.integers(-3, -1, shape), "f32", is_constant)

    def activations(self, shape, by_row=False):
        if self.dtype != "f32" or self.rng.random() < 0.3:
            return self.viewed(shape, lambda each: self.whole(each, self.dtype, False))
        dtype, low = self.pick(("i8", -128), ("u8", 0))
        zero, limits = int(self.rng.integers(low, low + 256)), f"{low}, {low + 255}, {dtype}"

        def levels(each):
            if self.rarely():  # these may be stored with the other sign
                floats = self.whole(each, "f32", False, -300, 300)
                return self.step(f"quantize_per_tensor({floats}, 2.0, {low + 128}, {limits})")
            return self.whole(each, dtype, False, low, low + 255)

        def dequantized(q):
            if self.rarely():
                scale, point = self.scales([1], False), self.given([zero], "i64", False)
                return self.step(f"dequantize_per_tensor.tensor({q}, {scale}, {point}, {limits})")
            scale = -0.5 if self.rarely() else 0.5
            return self.step(f"dequantize_per_tensor({q}, {scale}, {zero}, {limits})")

        if by_row and self.rng.random() < 0.4:
            is_constant, rows = self.rarely(), [*shape[:-1], 1]
            points = self.whole(rows, self.pick(dtype, "i64"), is_constant, low, low + 255)
            q, scales = self.viewed(shape, levels), self.scales(rows, is_constant)
            x = self.step(f"dequantize_per_token({q}, {scales}, {points}, {limits}, f32)")
        elif self.pick(True, False):
            x = dequantized(q := self.viewed(shape, levels))
            if self.rarely() and q.startswith("x"):
                self.step(f"copy_({q}, {self.whole(shape, dtype, False, 0, 9)})")
        else:
            x = self.viewed(shape, lambda each: dequantized(levels(each)))
        if self.rarely():
            self.results.append(x)
        return x

    def weights(self, shape):
        """The first dim has the output channels."""
        if self.rng.random() < (0.25 if self.dtype == "f32" else 0.7):
            return self.viewed(shape, lambda each: self.whole(each, self.dtype, True))
        dtype, middle = self.pick(("i8", 0), ("i8", 0), ("u8", 128))
        reach, spread = self.pick(8, 8, 60, 128), self.pick(0, 0, 3)
        block = [self.pick(1, 1, 1, shape[0]), *shape[1:]]
        if len(shape) == 2 and self.pick(True, False):
            unit = 1 if self.rarely() else 8  # other groups are left to the op's own kernel
            block[1] = self.pick(
                *(n for n in range(unit, shape[1], unit) if shape[1] % n == 0), shape[1]
            )
        counts = [n // each for n, each in zip(shape, block, strict=True)]
        # A long sum of large levels would not be exact, so most of them stand for 0.
        points = middle + self.rng.integers(-spread, spread + 1, counts)
        values = self.rng.integers(middle - reach, middle + reach, shape)
        is_kept = self.rng.random(shape) < 12000 / (reach * math.prod(shape[1:]))
        values = np.where(is_kept, values, np.kron(points, np.ones(block, int)))
        q, zeros = self.given(values, dtype, True), self.given(points, dtype, True)
        return self.step(
            f"dequantize_affine({q}, {block}, {self.scales(counts, True)}, {zeros}, {dtype}, "
            f"output_dtype={self.dtype})"
        )

    def linear(self):
        rows, columns = self.size(1, 600), self.size(16, 2500)
        depth = self.size(1, min(5000, 2**27 // (rows + 40) // columns))
        depth = self.pick(depth, -(-depth // 8) * 8, -(-depth // 64) * 64)
        batch = self.pick(0, 0, 0, 2, 3)
        shape = [batch, -(-rows // batch)] if batch else [rows]
        x = self.activations([*shape, depth], by_row=True)
        k = self.step(f"permute_copy({self.weights([columns, depth])}, [1, 0])")
        if batch:
            call = f"bmm({x}, expand_copy({k}, {[batch, depth, columns]}))"
        else:
            call = f"addmm({self.whole([columns], self.dtype, True)}, {x}, {k})"
        return self.step(call), [*shape, columns]

    def windows(self, ranks, most_dilation):
        """An image's sizes, the taps, strides, padding and dilations, and the result's sizes."""
        axes, rank = [], self.pick(*ranks)
        for _ in range(rank):
            taps = self.pick(1, 2, 3, 3, 3, 5 if rank < 3 else 1)
            stride, dilation = self.pick(1, 1, 2, 3), self.pick(1, 1, 1, most_dilation)
            padding, span = self.pick(0, taps // 2), dilation * (taps - 1) + 1
            size = span + self.size(1, (300, 24, 6)[rank - 1]) - 1
            count = (size + 2 * padding - span) // stride + 1
            axes.append((size, taps, stride, padding, dilation, count))
        return map(list, zip(*axes, strict=True))

    def convolution(self, is_depthwise=False):
        sizes, taps, stride, padding, dilation, counts = self.windows((1, 2, 2, 2, 3), 2)
        images, columns = self.pick(1, 1, 2), self.size(16, 150)
        groups, depth = (columns, 1) if is_depthwise else (1, self.size(1, 130))
        x = self.activations([images, groups * depth, *sizes])
        k = self.weights([columns, depth, *taps])
        bias = None if self.rarely() else self.whole([columns], self.dtype, not self.rarely())
        call = f"convolution({x}, {k}, {bias}, {stride}, {padding}, {dilation}, False, 0, {groups})"
        return self.step(call), [images, columns, *counts]

    def image_layer(self):
        kind = self.pick("depthwise", "depthwise", "max", "avg" if self.varied else "max")
        if kind == "depthwise":
            return self.convolution(is_depthwise=True)
        sizes, taps, stride, padding, dilation, counts = self.windows((2,), 1 + (kind == "max"))
        shape = [self.pick(1, 2), self.size(16, 150)]
        arguments = f"{self.activations([*shape, *sizes])}, {taps}, {stride}, {padding}"
        if kind == "avg":
            return self.step(f"avg_pool2d({arguments}, False, True, 4)"), [*shape, *counts]
        self.lines.append(f"top, _ = max_pool2d_with_indices({arguments}, {dilation})")
        return "top", [*shape, *counts]

    def ending(self, y, shape):
        if self.rarely():
            self.results.append(y)
        if self.rarely():
            y = self.step(f"relu({y})")
        if self.rarely() and self.dtype != "bf16":  # whose sums would be added unrounded
            skip = self.viewed(shape, lambda each: self.whole(each, self.dtype, False))
            y = self.step(f"add({y}, {skip})")
        if self.rarely():
            y = self.step(f"_to_copy({y}, dtype={self.pick('f32', 'bf16', 'f16')})")
        elif self.rarely() or self.rarely():
            dim = int(self.rng.integers(len(shape)))
            other = self.whole([*shape[:dim], 3, *shape[dim + 1 :]], self.dtype, self.rarely())
            y = self.step(f"cat([{', '.join(self.rng.permutation([y, other]))}], {dim})")
        if self.rarely():
            y = self.step(f"constant_pad_nd({y}, {self.rng.integers(0, 3, 4).tolist()}, 3)")
        if self.varied and self.rng.random() < 0.3:
            y = self.step(f"quantize_per_tensor({y}, {self.pick(1.0, 16.0)}, -5, -128, 127, i8)")
        return y


class PlainLayer(Layer):
    """These need only a few formulas between them, and so little compiling."""

    varied = False


class Chain(Program):
    """Steps that have no sums, and so keep every bit of their ops' own kernels."""

    oracle = "cpu"

    def body(self):
        self.shape = [self.pick(1, 2), self.pick(3, 16, 21), self.size(2, 9), self.size(2, 40)]
        x = self.viewed(self.shape, self.pick(self.levels, self.levels, self.floats))
        links = [self.requantized] * 3 + [self.mapped] * 4 + [self.cast, self.moved, self.dynamic]
        for _ in range(self.size(2, 6)):
            x = self.pick(*links)(x)
        return self.pick(x, self.step(f"quantize_per_tensor({x}, {self.qparams()})"))

    def qparams(self, dtype=None):
        dtype = dtype or self.pick("i8", "u8")
        low = -128 if dtype == "i8" else 0
        scale = self.pick(0.013, 0.026, 0.5, -0.02, *self.rng.uniform(0.005, 0.08, 3))
        zero = self.pick(0, low, low + 128, self.rng.integers(low, low + 256))
        return f"{scale}, {zero}, {low}, {low + 255}, {dtype}"

    def levels(self, shape):
        dtype = self.pick("i8", "u8")
        q = self.whole(shape, dtype, False, 0, 255)
        return self.step(f"dequantize_per_tensor({q}, {self.qparams(dtype)})")

    def floats(self, shape):
        values = self.rng.standard_normal(shape) * 3
        values.flat[:6] = [np.nan, np.inf, -np.inf, -0.0, 1e30, 1e-40]
        return self.given(values, "f32", False)

    def requantized(self, x):
        qparams = self.qparams()
        return self.step(f"dequantize_per_tensor(quantize_per_tensor({x}, {qparams}), {qparams})")

    def dynamic(self, x):
        x, n = (
            self.step(f"clamp(where(isnan({x}), full_like({x}, 1), {x}), -9, 9)"),
            len(self.lines),
        )
        self.lines.append(f"s{n}, z{n} = choose_qparams.tensor({x}, -128, 127, 1e-6, i8)")
        qparams = f"s{n}, z{n}, -128, 127, i8"
        q = self.step(f"quantize_per_tensor.tensor({x}, {qparams})")
        return self.step(f"dequantize_per_tensor.tensor({q}, {qparams})")

    def mapped(self, x):
        number = self.pick(0, 1, -3, 6, 0.5, 100, round(self.rng.uniform(-2, 2), 3))
        kind = self.pick("unary", "number", "number", "clamp", "tensor")
        if kind == "unary":
            return self.step(f"{self.pick('relu', 'relu', 'neg', 'round', 'reciprocal')}({x})")
        if kind == "clamp":
            return self.step(f"hardtanh({x}, {number}, {number + self.pick(0, 1, 6, 2.7)})")
        if kind == "tensor":
            row = self.given(self.rng.uniform(-2, 2, self.shape[-1]), "f32", True)
            number = self.pick(row, x, self.levels(self.shape))
        return self.step(f"{self.pick('add', 'sub', 'mul', 'div')}({x}, {number})")

    def cast(self, x):
        dtype = self.pick("bf16", "f16", "i8", "u8")
        if dtype.endswith("8"):
            x = self.step(f"hardtanh({x}, {self.pick(0, -100, -300)}, {self.pick(100, 300)})")
        x = self.step(f"_to_copy({x}, dtype={dtype})")
        if dtype.endswith("16"):
            x = self.step(self.pick(f"relu({x})", f"hardtanh({x}, 0.1, 6)", f"mul({x}, {x})"))
        return self.step(f"_to_copy({x}, dtype=f32)")

    def moved(self, x):
        kind = self.pick("pad", "cat", "amax", "pool")
        if kind == "amax":
            return self.step(f"sub({x}, add(amax({x}, [-1], True), 1))")
        if kind == "pool":  # which of two zeros is the maximum is not defined
            self.lines.append(f"top, _ = max_pool2d_with_indices({x}, 3, 1, 1)")
            return self.step("add(top, 0)")
        other = self.levels(self.shape)
        self.shape = [*self.shape[:-1], self.shape[-1] * 2]
        if kind == "cat":
            return self.step(f"cat([{x}, {other}], -1)")
        sides = [1, self.shape[-1] // 2 - 1]
        return self.step(f"constant_pad_nd({x}, {sides}, {self.pick(0, 1.3, '-inf')})")


KINDS = {"plain": PlainLayer, "varied": Layer, "chain": Chain}


def assert_same(got, want, signs_matter):
    assert got.dtype == want.dtype
    got, want = got.astype(np.float32), want.astype(np.float32)
    np.testing.assert_array_equal(got, want)
    assert not signs_matter or (np.signbit(got) == np.signbit(want))[want == 0].all()


def run_guarded(program, inputs, compiled):
    """In an arena and scratch that are full of NaN, and have guard bytes after them."""
    guards = []

    def guarded(self, size):
        block = aligned_bytes(size + GUARD)
        block[:] = 255
        guards.append(block[size:])
        return block[:size], block.ctypes.data

    with (
        mock.patch.object(arena.Arenas, "take", guarded),
        mock.patch("opforge.runner.backends.cpu.prepared.Compiled", lambda _: compiled),
    ):
        results = PreparedProgram(program, compiled.backend, least=0)([x.copy() for x in inputs])
    assert guards and all((guard == 255).all() for guard in guards), "a guard byte was written"
    return results


def compare(kind, seeds, flags=()):
    working_backend("cpu")
    backend = NativeBackend("cpu")
    backend.flags = (*TUNED_FLAGS, *flags) if flags else backend.flags
    compiled = Compiled(backend)
    for seed in seeds:
        drawn = KINDS[kind](seed)
        try:
            program, inputs = program_of(drawn.text, **drawn.arrays)
            wanted = working_backend(drawn.oracle).run_program(program, [x.copy() for x in inputs])
            for backend.threads in (1, 3):
                for got, want in zip(run_guarded(program, inputs, compiled), wanted, strict=True):
                    assert_same(got, want, signs_matter=kind == "chain")
        except Exception as error:
            shapes = {name: (x.dtype.name, x.shape) for name, x in drawn.arrays.items()}
            error.add_note(f"seed {seed}: {shapes}\n{drawn.text}")
            raise


if __name__ == "__main__":
    os.environ.pop("LD_PRELOAD", None)  # a sanitizer's runtime would slow the compiler
    kind, first, count, *flags = sys.argv[1:]
    compare(kind, range(int(first), int(first) + int(count)), flags)
