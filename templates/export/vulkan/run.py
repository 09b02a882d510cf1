"""Runs one call of ../manifest.json on tensors in raw files. It needs cc and Vulkan's headers.

    python example/run.py CALL x=x.bin weight=weight.bin out=out.bin

Name a file for each input, and for each output that you want. An input that the call writes in
place is written back. Parameters and workgroup counts are made from each dispatch's `values`, so
after editing those and the buffers' sizes it runs other shapes. It does none of the `host_checks`.
"""

import argparse
import ctypes
import json
import math
import os
import re
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import Any

Entry = dict[str, Any]  # an object of the manifest
HERE = Path(__file__).resolve().parent
DESCRIPTOR_TYPES = {"uniform_buffer": 6, "storage_buffer": 7}
FORMATS = {"uint": "I", "int": "i", "float": "f", "double": "d", "int64_t": "q"}
FORMATS |= {f"{kind}vec{n}": code * n for kind, code in ("uI", "ii") for n in (2, 3, 4)}
ALIGNMENT, MOST_GROUPS = 256, 65535  # which suit every device


class Buffer(ctypes.Structure):
    _fields_ = (("mapped", ctypes.c_void_p), ("handle", ctypes.c_uint64))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def parameter_block(layout: Entry, values: Entry) -> bytes:
    block = bytearray(layout["bytes"])
    for field in layout["fields"]:
        value = values[field["name"]]
        value = float(value) if isinstance(value, str) else value  # "inf", "-inf" or "nan"
        numbers = value if isinstance(value, list) else [value]
        struct.pack_into("<" + FORMATS[field["type"]], block, field["offset"], *numbers)
    return bytes(block)


def workgroups(layout: Entry, pipeline: Entry, values: Entry) -> list[int]:
    names = {each["name"]: each["value"] for each in pipeline["specialization"]}
    count = eval(layout["groups"], {"__builtins__": {}, "ceil_div": ceil_div}, names | values)
    lines = max(ceil_div(count, MOST_GROUPS), 1)
    return [ceil_div(count, lines), lines, 1]


def tensor_bytes(port: Entry) -> int:
    bits = re.search(r"\d+", port["dtype"])  # bool has none, and takes a byte
    return int(math.prod(port["shape"])) * (int(bits[0]) // 8 if bits else 1)


def pairs(items: list[tuple[int, int]]) -> tuple[bytes, int]:
    return struct.pack(f"{2 * len(items)}I", *(n for pair in items for n in pair)), len(items)


def built_host() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "host.so")
        command = [*os.environ.get("CC", "cc").split(), "-shared", "-fPIC", f"{HERE}/host.c"]
        subprocess.run([*command, "-o", library, "-lvulkan"], check=True)
        host = ctypes.CDLL(str(library))
    host.host_pipeline.restype = ctypes.c_void_p
    return host


def run(
    host: ctypes.CDLL,
    folder: Path,
    manifest: Entry,
    call: Entry,
    inputs: dict[str, bytes],
    device: int = 0,
) -> dict[str, bytes]:
    """From each input's bytes, by name, to those of each output and of each written input."""
    needs = call["requires"]
    wanted = " ".join(needs["features"] + needs["extensions"]).encode()
    host.host_open(device, wanted, needs["limits"].get("maxPerStageDescriptorStorageBuffers", 0))

    def new_buffer(size: int, data: bytes = b"") -> Buffer:
        buffer = Buffer()
        host.host_buffer(ctypes.byref(buffer), ctypes.c_uint64(size))
        ctypes.memmove(buffer.mapped, data, min(len(data), size))
        return buffer

    buffers, given = {}, {port["buffer"]: inputs[port["name"]] for port in call["inputs"]}
    for name, entry in call["buffers"].items():
        data = given.get(name, b"")
        if "words" in entry:
            data = struct.pack(f"<{len(entry['words'])}I", *entry["words"])
        elif "file" in entry:
            with open(folder / entry["file"], "rb") as file:
                file.seek(entry["file_offset"])
                data = file.read(entry["bytes"])
        buffers[name] = new_buffer(entry["bytes"], data)

    dispatches = [command for command in call["commands"] if command["kind"] == "dispatch"]
    largest = max((manifest["layouts"][each["layout"]]["bytes"] for each in dispatches), default=1)
    step, at = ceil_div(largest, ALIGNMENT) * ALIGNMENT, 0
    parameters = new_buffer(step * max(len(dispatches), 1))
    pipelines = {}
    for name in {each["pipeline"] for each in dispatches}:
        entry = manifest["pipelines"][name]
        code = (folder / entry["spirv"]).read_bytes()
        slots = pairs([(b["binding"], DESCRIPTOR_TYPES[b["type"]]) for b in entry["bindings"]])
        constants = pairs([(each["id"], each["value"]) for each in entry["specialization"]])
        pipelines[name] = host.host_pipeline(code, ctypes.c_size_t(len(code)), *slots, *constants)

    for command in call["commands"]:
        if command["kind"] == "barrier":
            host.host_barrier()
        elif command["kind"] == "fill":
            host.host_fill(ctypes.byref(buffers[command["buffer"]]), command["word"])
        else:
            layout, name = manifest["layouts"][command["layout"]], command["pipeline"]
            block = parameter_block(layout, command["values"])
            ctypes.memmove(parameters.mapped + at, block, len(block))
            bound = struct.pack("3Q", parameters.handle, at, len(block))
            for each in command["bindings"]:
                handle = buffers[each["buffer"]].handle
                bound += struct.pack("3Q", handle, each["offset"], each["range"])
            groups = workgroups(layout, manifest["pipelines"][name], command["values"])
            host.host_dispatch(ctypes.c_void_p(pipelines[name]), bound, *groups)
            at += step
    host.host_submit()
    results = [*call["outputs"], *(port for port in call["inputs"] if port["written"])]
    return {
        port["name"]: ctypes.string_at(buffers[port["buffer"]].mapped, tensor_bytes(port))
        for port in results
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("call")
    parser.add_argument("files", nargs="*", metavar="NAME=FILE")
    parser.add_argument("--device", type=int, default=0)
    options = parser.parse_args()
    manifest = json.loads((HERE.parent / "manifest.json").read_bytes())
    if (manifest["format"], manifest["version"]) != ("opforge-vulkan", 1):
        parser.error("the manifest is of another format or version")
    if options.call not in manifest["calls"]:
        parser.error(f"the calls are {', '.join(manifest['calls'])}")
    call = manifest["calls"][options.call]
    files = {name: Path(file) for name, _, file in (word.partition("=") for word in options.files)}
    names = [port["name"] for port in call["inputs"] + call["outputs"]]
    if not set(files) <= set(names):
        parser.error(f"the call's tensors are {', '.join(names)}")
    inputs = {}
    for port in call["inputs"]:
        name, size = port["name"], tensor_bytes(port)
        if not (name in files and files[name].is_file() and files[name].stat().st_size == size):
            parser.error(f"{name} needs a file of {size} bytes: {port['dtype']}{port['shape']}")
        inputs[name] = files[name].read_bytes()
    for name, data in run(
        built_host(), HERE.parent, manifest, call, inputs, options.device
    ).items():
        if name in files:
            files[name].write_bytes(data)


if __name__ == "__main__":
    main()
