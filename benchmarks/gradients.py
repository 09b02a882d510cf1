"""Exports the examples to PyTorch, and then checks or times their gradients there.

    python benchmarks/gradients.py check FOLDER [OP ...]  # gradcheck, opcheck and training
    python benchmarks/gradients.py speed FOLDER           # both ways, beside eager autograd

The packages are built in FOLDER, and are used again while their sources are the same.
"""

import argparse
import copy
import importlib
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import opforge

EXAMPLES = Path(__file__).parents[1] / "examples"
TIMED = ["rms_norm", "swiglu"]
TRAINED = [*TIMED, "rotary"]


def installed(registry, names, dtypes, folder):
    """The ops, as `torch.ops` has them."""
    done = opforge.load(EXAMPLES / registry).export(
        names, to="torch", dtypes=dtypes, namespace=folder.name, output=folder
    )
    if done.written or not (folder / "built").exists():
        build = [sys.executable, "setup.py", "-q", "build", "--build-lib", "built"]
        subprocess.run(build, cwd=folder, check=True)
    sys.path.insert(0, str(folder / "built"))
    importlib.import_module(f"{folder.name}_ops")
    return getattr(torch.ops, folder.name)


def floats(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def example_calls():
    offsets, packed = torch.tensor([0, 2, 2, 5]), torch.randint(256, (3, 4), dtype=torch.uint8)
    x, scales = floats((5, 8), (3, 2))
    return {
        "ops.yaml": {
            "rms_norm": floats((2, 3, 8), (8,)),
            "swiglu": floats((3, 5), (3, 5)),
            "rotary": floats((2, 3, 8), (3, 4), (3, 4)),
            "capped_attention": [*floats((2, 3, 4), (2, 5, 4), (2, 5, 3)), 2.0],
        },
        "kernels.yaml": {
            "add_rms_norm": floats((2, 3, 8), (2, 3, 8), (8,)),
            "causal_attention": floats((1, 4, 3, 4), (1, 2, 5, 4), (1, 2, 5, 3)),
            "int4_linear": [x, packed, scales, 4],
            "quantize_per_token": floats((3, 8)),
            "embedding_bag": [*floats((6, 3)), torch.tensor([1, 4, 4, 0, 1]), offsets],
            "jagged_to_padded": [*floats((5, 3)), offsets, 2],
            "selective_scan": floats((2, 4, 3), (2, 4, 3), (3, 2), (2, 4, 2), (2, 4, 2), (3,)),
            "cross_entropy": [*floats((4, 7)), torch.tensor([0, 6, 3, 3])],
            "linear_recurrence": floats((2, 3, 5), (2, 3, 5)),
        },
    }


class Eager:
    @staticmethod
    def rms_norm(x, weight):
        return functional.rms_norm(x, weight.shape, weight, 1e-6)

    @staticmethod
    def swiglu(gate, up):
        return functional.silu(gate) * up

    @staticmethod
    def rotary(x, cos, sin):
        first, second = x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Transformer(nn.Module):
    def __init__(self, width=32, words=50):
        super().__init__()
        self.embed, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(2 * width, width)
        self.gains = nn.Parameter(torch.ones(2, width))

    def forward(self, ops, tokens):
        x = self.embed(tokens)
        angles = torch.arange(tokens.shape[1])[:, None] * 0.5 ** torch.arange(4)
        heads = self.qkv(ops.rms_norm(x, self.gains[0])).unflatten(-1, (3, -1, 8))
        q, k, v = heads.permute(2, 0, 3, 1, 4)
        q, k = (ops.rotary(each, angles.cos(), angles.sin()) for each in (q, k))
        seen = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(seen.transpose(1, 2).flatten(2))
        return self.head(
            x + self.down(ops.swiglu(*self.up(ops.rms_norm(x, self.gains[1])).chunk(2, -1)))
        )


def losses(model, ops, tokens, steps=50):
    optimiser, found = torch.optim.AdamW(model.parameters(), 3e-3), []
    for _ in range(steps):
        optimiser.zero_grad()
        loss = functional.cross_entropy(model(ops, tokens[:, :-1]).mT, tokens[:, 1:])
        loss.backward()
        optimiser.step()
        found.append(loss.item())
    return torch.tensor(found)


def training_gap(ops):
    """Eager mode's losses, and the largest relative difference of ours from them."""
    torch.manual_seed(0)
    model, tokens = Transformer(), torch.randint(50, (4, 17))
    ours, eager = losses(copy.deepcopy(model), ops, tokens), losses(model, Eager, tokens)
    return eager, float((ours / eager - 1).abs().max())


def check_op(op, arguments):
    if "quantize_per_token" in op.name():
        # Neither tool can differentiate an op whose first result is integers. The other is float32.
        torch.autograd.gradcheck(lambda x: op(x)[1], arguments, eps=1e-3)
        torch.library.opcheck(op, arguments, test_utils="test_autograd_registration")
        torch.library.opcheck(op, [x.detach() for x in arguments])
    else:
        torch.autograd.gradcheck(op, arguments)
        torch.library.opcheck(op, arguments)


def check(folder, chosen):
    torch.manual_seed(0)
    for registry, calls in example_calls().items():
        if not (names := [name for name in calls if name in chosen or not chosen]):
            continue
        ops = installed(
            registry, names, ["float32", "float64"], folder / f"{Path(registry).stem}_checked"
        )
        for name in names:
            check_op(getattr(ops, name).default, calls[name])
            print(f"{name}: gradcheck and opcheck pass", flush=True)
        if set(TRAINED) <= set(names):
            eager, gap = training_gap(ops)
            print(
                f"transformer: loss {eager[0]:.3f} to {eager[-1]:.3f}, within {gap:.1e} of eager's"
            )
            assert gap < 1e-3


def seconds(function, arguments, seed):
    times = []
    for _ in range(15):
        start = time.perf_counter()
        torch.autograd.grad(function(*arguments), arguments, seed)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def speed(folder):
    ops = installed("ops.yaml", TIMED, ["float32"], folder / "ops_timed")
    for name, rows, width in [
        (n, *s) for n in TIMED for s in ((128, 768), (512, 2048), (2048, 4096))
    ]:
        shapes = [(rows, width), (width,) if name == "rms_norm" else (rows, width)]
        arguments = [torch.randn(shape, requires_grad=True) for shape in shapes]
        functions, seed = (getattr(ops, name), getattr(Eager, name)), torch.randn(rows, width)
        rounds = [[seconds(each, arguments, seed) for each in functions] for _ in range(3)]
        ours, eager = map(min, zip(*rounds, strict=True))
        print(f"{name} {rows}x{width}: {ours * 1e6:.0f} us, {eager / ours:.2f} times eager's speed")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command", choices=["check", "speed"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("ops", nargs="*")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    if options.command == "check":
        check(options.folder, options.ops)
    else:
        speed(options.folder)


if __name__ == "__main__":
    main()
