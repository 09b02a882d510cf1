"""Tokens a second of a decoder with a KV cache, beside llama.cpp on a GGUF file of the same model.

    python benchmarks/decode_speed.py smollm2-int4.pt2 smollm2-q4_0.gguf --threads 2

The .pt2 file is one such as examples/chat.py saves. It needs llama-cpp-python, built for this CPU.
The two take turns, and the best turn counts.
"""

import argparse
import os
import time
from collections.abc import Callable

import numpy as np

PROMPT, REPLY, TURNS = 128, 32, 5
Feed = Callable[[int, int], object]  # takes the first position, and a count of tokens


def ours(path: str) -> Feed:
    import opforge

    net = opforge.program(path)

    def feed(start: int, count: int) -> object:
        positions = np.arange(start, start + count)
        return net(input_ids=positions[None], cache_position=positions)

    return feed


def llama_cpp(path: str, threads: int) -> Feed:
    import llama_cpp as c

    c.llama_backend_init()
    options = c.llama_context_default_params()
    options.n_ctx, options.n_threads, options.n_threads_batch = 1024, threads, threads
    model = c.llama_model_load_from_file(os.fsencode(path), c.llama_model_default_params())
    context = c.llama_init_from_model(model, options)

    def feed(start: int, count: int) -> object:
        if start == 0:
            c.llama_memory_clear(c.llama_get_memory(context), False)
        tokens = (c.llama_token * count)(*range(start, start + count))
        if c.llama_decode(context, c.llama_batch_get_one(tokens, count)):
            raise RuntimeError("llama.cpp could not decode")
        return c.llama_get_logits(context)

    return feed


def seconds(feed: Feed, start: int, count: int) -> float:
    began = time.perf_counter()
    feed(start, count)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("gguf")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    os.environ["OPFORGE_THREADS"] = str(options.threads)
    feeds = {"opforge": ours(options.model), "llama.cpp": llama_cpp(options.gguf, options.threads)}
    rates = {name: np.zeros(2) for name in feeds}
    for _ in range(TURNS):
        for name, feed in feeds.items():
            prompt = seconds(feed, 0, PROMPT)
            reply = sum(seconds(feed, PROMPT + n, 1) for n in range(REPLY))
            rates[name] = np.maximum(rates[name], [PROMPT / prompt, REPLY / reply])
            time.sleep(0.2)  # until its threads stop spinning
    for part, own, peer in zip(("prompt", "decoding"), *rates.values(), strict=True):
        print(f"{part}: {own:.0f} tokens/s against {peer:.0f}, {own / peer:.2f}x")
    feed = feeds["opforge"]
    extra = (seconds(feed, 0, n) - seconds(feed, 0, n) for n in (5, 12, 21, 30, 43))
    print(f"a new prompt length adds {1e3 * np.median([*extra]):.1f} ms")


if __name__ == "__main__":
    main()
