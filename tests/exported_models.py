"""Builds a model's C export and calls it, and the small models that its tests use."""

import ctypes
import json
import re
import subprocess
import warnings

import numpy as np

import opforge
from opforge.core.arrays import aligned_bytes

STRICT = ["-Wall", "-Wextra", "-Werror", "-fno-strict-aliasing"]
OK, REFUSED, BAD_SIZE, BAD_POINTER, BAD_ARENA, DAMAGED_WEIGHTS, OTHER_WEIGHTS = range(7)


def run(*words):
    answer = subprocess.run([*map(str, words)], capture_output=True, text=True)
    assert answer.returncode == 0, answer.stdout + answer.stderr
    return answer.stdout


class Loaded:
    """An export's shared library, with an arena that starts full of NaN."""

    def __init__(self, folder, name, library):
        self.folder, self.name, self.library = folder, name, ctypes.CDLL(str(library))
        header = (folder / f"include/{name}.h").read_text()
        self.arena = aligned_bytes(int(re.search(r"_ARENA_BYTES (\d+)", header)[1]))
        self.arena[:] = 255
        assert self.call("init", self.arena) == OK

    def call(self, function, *args):
        words = [x.ctypes.data if isinstance(x, np.ndarray) else x for x in args]
        return self.library[f"{self.name}_{function}"](*map(ctypes.c_int64, words))

    def message(self):
        function = self.library[f"{self.name}_message"]
        function.restype = ctypes.c_char_p
        return function(ctypes.c_void_p(self.arena.ctypes.data)).decode()

    def results(self, *args, like):
        results = [np.full_like(x, 77, order="C") for x in like]
        assert self.call("run", self.arena, *args, *results) == OK, self.message()
        return results


class Net:
    """An export as one object file, from simply compiling its sources."""

    def __init__(self, model, folder, *flags, compiler="cc", ops=opforge, **options):
        self.name = ops.export(model, to="c", output=folder, **options).name
        self.folder, self.object = folder, folder.with_suffix(".o")
        self.command = [compiler, *STRICT, *flags, f"-I{folder}/include"]
        sources = sorted(folder.glob("src/**/*.c"))
        run(*self.command, "-fPIC", "-r", "-nostdlib", *sources, "-o", self.object)

    def program(self, *words, suffix=".run"):
        run(*self.command, *words, self.object, "-lm", "-o", self.folder.with_suffix(suffix))
        return self.folder.with_suffix(suffix)

    def self_test(self, *flags):
        return self.program(*flags, *self.folder.glob("test/*.c"))

    def load(self):
        return Loaded(self.folder, self.name, self.program("-shared", suffix=".so"))


def saved(torch, path, module, *inputs, **options):
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        exported = torch.export.export(module.eval(), inputs, **options)
        torch.export.save(exported.run_decompositions(), path)
    return path


def decoder(torch, words=40, width=32, heads=2, cache=48):
    """One layer of a language model, which keeps its keys and values."""
    nn, functional = torch.nn, torch.nn.functional

    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.places = nn.Embedding(words, width), nn.Embedding(cache, width)
            self.mix, self.head = nn.Linear(width, 3 * width), nn.Linear(width, words)
            for name in ("keys", "values"):
                self.register_buffer(name, torch.zeros(1, heads, cache, width // heads))

        def forward(self, ids, positions):
            x = self.words(ids) + self.places(positions)
            parts = self.mix(functional.rms_norm(x, [width])).view(1, -1, 3, heads, width // heads)
            query, key, value = parts.permute(2, 0, 3, 1, 4)
            self.keys[:, :, positions], self.values[:, :, positions] = key, value
            seen = torch.arange(cache) <= positions[:, None]
            mixed = functional.scaled_dot_product_attention(query, self.keys, self.values, seen)
            return self.head(x + 4 * mixed.transpose(1, 2).reshape(-1, width))

    return Decoder()


def c_array(array):
    return json.dumps(np.asarray(array).ravel().tolist())[1:-1]
