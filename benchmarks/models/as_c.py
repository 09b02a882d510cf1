"""Exports pretrained models as C, builds them, and compares them with PyTorch and opforge.program.

    pip install transformers
    python benchmarks/models/as_c.py FOLDER [resnet50 minilm smollm2] [--compilers gcc,clang]

What is already in FOLDER is used again, so a second run only times. SmolLM2 is quantized to 8da4w,
has a KV cache, and also generates text from a C `main`. OPFORGE_THREADS sets both sides' threads.
"""

import argparse
import ctypes
import os
import sys
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

import opforge
from opforge.core.paths import DATA
from opforge.runner.backends import get_backend
from opforge.runner.frontends.pt2.model import Model

sys.path.insert(0, str(DATA / "tests"))
from exported_models import Loaded, run

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION, CACHE, NEW_TOKENS = "What is the capital of France?", 1024, 24
# Of the results' norm. Activations that are quantized as they come make close calls in each layer.
ALLOWED = {"resnet50": 1e-4, "minilm": 1e-4, "smollm2": 0.15}


def save_smollm2(path):
    import quantize
    import torch
    import transformers
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    class Decoder(TorchExportableModuleWithStaticCache):
        def forward(self, ids, positions):
            return super().forward(input_ids=ids, cache_position=positions)

    module, _, quantized = quantize.smollm2_8da4w()
    model = quantized(module).model
    cache = {"batch_size": 1, "max_cache_len": CACHE}
    model.generation_config = transformers.GenerationConfig(
        use_cache=True, cache_implementation="static", cache_config=cache
    )
    chat = [{"role": "user", "content": QUESTION}]
    ids = tokenizer().apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ids, length = ids["input_ids"], torch.export.Dim("length", max=CACHE - 1)
    with torch.no_grad():
        logits = model(ids, use_cache=False).logits
        example, dims = (ids, torch.arange(ids.shape[1])), ({1: length}, {0: length})
        exported = torch.export.export(Decoder(model, **cache), example, dynamic_shapes=dims)
    torch.export.save(exported, path)
    save_file({"out": logits.numpy()}, path.with_suffix(".safetensors"))


def tokenizer():
    import transformers

    return transformers.AutoTokenizer.from_pretrained(SMOLLM2)


def built(source, compiler):
    build = source.with_name(f"{source.name}-{compiler}")
    if build.exists():
        return build
    settings = [f"-DCMAKE_C_COMPILER={compiler}", "-DCMAKE_C_FLAGS=-Wall -Wextra -Werror"]
    began, used = time.perf_counter(), sum(os.times()[2:4])
    run("cmake", "-S", source, "-B", build, *settings, "-DBUILD_SHARED_LIBS=ON")
    run("cmake", "--build", build, "-j", os.cpu_count())
    took = f"{time.perf_counter() - began:.0f} s ({sum(os.times()[2:4]) - used:.0f} s of CPU)"
    print(f"  {compiler} built it in {took}", flush=True)
    run("ctest", "--test-dir", build, "--output-on-failure")
    return build


def distance(got, expected):
    pairs = zip(got, expected, strict=True)
    return max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs)


def least_seconds(calls, seconds):
    """Of each, taking turns."""
    least, end = [float("inf")] * len(calls), time.perf_counter() + seconds
    while time.perf_counter() < end:
        for place, call in [*enumerate(calls)] * 2:
            for _ in range(2):  # the first brings its weights back into the cache
                began = time.perf_counter()
                call()
                least[place] = min(least[place], time.perf_counter() - began)
    return least


def compare(name, folder, options):
    path = folder / f"{name}.pt2"
    if not path.with_suffix(".safetensors").exists():
        import export

        save_smollm2(path) if name == "smollm2" else export.export(name, folder, False, None)
    space, kind = "lm" if name == "smollm2" else name, "portable" if options.portable else "tuned"
    source = folder / f"{name}-{kind}"
    if not source.exists():
        opforge.export(path, to="c", output=source, namespace=space, tuned=not options.portable)
    expected = [*dict(sorted(load_file(path.with_suffix(".safetensors")).items())).values()]
    inputs = [*Model(path, opforge.load()).examples().values()]
    dims, timed = ([len(inputs[1])], [inputs[0][:, :1]]) if name == "smollm2" else ([], inputs)
    timed += [np.array(dims)] * len(dims)  # a decoder is timed on the token after its prompt
    program, cpu, passed = None, get_backend("cpu"), True
    threads = ctypes.c_int(cpu.threads)
    print(f"{name}, {kind}:", flush=True)
    for compiler in options.compilers.split(","):
        build = built(source, compiler)
        net = Loaded(source, space, build / f"lib{space}.so")
        if not options.portable:
            pool = cpu.loaded([])[1], ctypes.addressof(threads)
            assert net.call("set_threads", net.arena, threads.value, *pool) == 0
        got = net.results(*dims, *inputs, like=expected)
        error = distance(got, expected)
        print(f"  {compiler}: {error:.1e} from PyTorch", flush=True)
        passed &= error < ALLOWED[name]
        if options.seconds and not options.portable:
            if program is None:
                results = (program := opforge.program(path))(*inputs)
                results = results if isinstance(results, tuple) else [results]
                print(f"  opforge.program: {distance(results, expected):.1e} from PyTorch")
            words = net.arena, *[1] * len(dims), *timed, *got
            calls = [lambda n=net, w=words: n.call("run", *w), lambda p=program: p(*timed)]
            ours, theirs = (1e3 * each for each in least_seconds(calls, options.seconds))
            ratio = f"{ours / theirs:.3f} of opforge.program's time"
            print(f"  {compiler}: {ours:.2f} ms, {ratio}", flush=True)
    if name == "smollm2":
        main, library = build / "generate", [f"-L{build}", "-llm", f"-Wl,-rpath,{build}"]
        run("cc", DATA / "tests/generate_tokens.c", f"-I{source}/include", *library, "-o", main)
        tokens = run(main, NEW_TOKENS, *inputs[0].ravel()).split()
        print(f"  {QUESTION} {(answer := tokenizer().decode([*map(int, tokens)]))!r}")
        passed &= "Paris" in answer
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=list(ALLOWED), help=", ".join(ALLOWED))
    parser.add_argument("--compilers", default="gcc,clang")
    parser.add_argument("--portable", action="store_true", help="export without --tuned")
    parser.add_argument("--seconds", type=float, default=3, help="for each timing, or 0 for none")
    options = parser.parse_intermixed_args()
    (folder := options.folder.resolve()).mkdir(parents=True, exist_ok=True)
    wrong = [name for name in options.models if not compare(name, folder, options)]
    sys.exit(f"not matched: {', '.join(wrong)}" if wrong else 0)


if __name__ == "__main__":
    main()
