"""Chats with SmolLM2-135M on opforge. It needs torch and transformers, and for int4, torchao.

    python examples/chat.py [float32|bfloat16|int4]

The first run downloads the model, and saves it with a KV cache in the current folder.
"""

import sys
from pathlib import Path

import numpy as np
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import opforge

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT, LONGEST_REPLY = 2048, 256  # in tokens


def export(path: Path, precision: str) -> None:
    import torch
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype, use_kernels=False).eval()
    model.generation_config = GenerationConfig(use_cache=True, cache_implementation="static")
    if precision == "int4":
        from torchao import quantization as q
        from torchao.utils import unwrap_tensor_subclass

        groups = q.granularity.PerGroup(32)
        q.quantize_(model, q.Int8DynamicActivationIntxWeightConfig(torch.int4, groups))
        unwrap_tensor_subclass(model)
    cached = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=CONTEXT)
    inputs = {"input_ids": torch.zeros(1, 8, dtype=torch.long), "cache_position": torch.arange(8)}
    length = torch.export.Dim("length", min=1, max=CONTEXT - 1)
    shapes = {"input_ids": {1: length}, "cache_position": {0: length}}
    with torch.no_grad():
        exported = torch.export.export(cached, (), inputs, dynamic_shapes=shapes)
    torch.export.save(exported, partial := path.with_suffix(".partial.pt2"))
    partial.rename(path)


def main(precision: str = "bfloat16") -> None:
    if precision not in ("float32", "bfloat16", "int4"):
        sys.exit(f"the precision is {precision}, but must be float32, bfloat16 or int4")
    if not (path := Path(f"smollm2-{precision}.pt2")).exists():
        export(path, precision)
    tokenizer, net = AutoTokenizer.from_pretrained(NAME), opforge.program(path)
    messages: list[dict[str, str]] = []
    cached: list[int] = []  # the tokens whose keys and values `net.state` holds
    print("> ", end="", flush=True)
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        if (asked := len(tokens)) + LONGEST_REPLY > CONTEXT:
            sys.exit(f"the conversation no longer fits {CONTEXT} tokens")
        pairs = enumerate(zip(cached, tokens[:-1], strict=False))
        start = next((at for at, (old, new) in pairs if old != new), min(len(cached), asked - 1))
        reply = ""
        while len(tokens) < asked + LONGEST_REPLY:
            positions = np.arange(start, len(tokens))
            logits = net(input_ids=np.array([tokens[start:]]), cache_position=positions)
            cached, start = tokens.copy(), len(tokens)
            if (token := int(logits[0, -1].astype(np.float32).argmax())) == tokenizer.eos_token_id:
                break
            tokens.append(token)
            text = tokenizer.decode(tokens[asked:]).rstrip("\N{REPLACEMENT CHARACTER}")
            print(text[len(reply) :], end="", flush=True)
            reply = text
        messages.append({"role": "assistant", "content": reply})
        print("\n> ", end="", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:2])
