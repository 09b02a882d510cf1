"""Recordings as manifest.json. templates/export/vulkan/README.md.j2 is its specification."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping

from opforge.checker.verdict.model.results import demanded_ranges
from opforge.core.graph import Step
from opforge.runner.backends.vulkan.host import structs
from opforge.runner.backends.vulkan.host.properties import FEATURE_NAMES, LIMIT_NAMES
from opforge.runner.backends.vulkan.host.reflection import Needs, reflect

from .. import Files
from ..selection import Selection
from .buffers import Buffers, unique
from .parameters import Json, Parameters, binding_names, described_constants, one_at_a_time
from .recording import GUARANTEED, Dispatch, Fill, Recording, Specialised, Variant
from .shaders import Module

FORMAT, VERSION = "opforge-vulkan", 1
_DESCRIPTORS = {structs.UNIFORM_BUFFER: "uniform_buffer", structs.STORAGE_BUFFER: "storage_buffer"}
_LINE_WIDTH = 160


class Manifest:
    def __init__(self, selection: Selection, modules: Mapping[Variant, Module]) -> None:
        self._selection = selection
        self._modules = modules
        self._pipeline_names: dict[Specialised, str] = {}
        self._layout_names: dict[str, str] = {}
        self._data: Files = {}
        self.calls: Json = {}
        self.pipelines: Json = {}
        self.layouts: Json = {}
        self.ops: Json = {}

    @property
    def requires(self) -> Json:
        return _all_of(call["requires"] for call in self.calls.values())

    def files(self, left_out: Mapping[str, str]) -> Files:
        whole = {
            "format": FORMAT,
            "version": VERSION,
            "name": self._selection.name,
            "requires": self.requires,
            "calls": self.calls,
            "pipelines": self.pipelines,
            "layouts": self.layouts,
            "ops": self.ops,
            "left_out": left_out,
        }
        files = {"manifest.json": f"{_json_text(whole)}\n".encode(), **self._data}
        for module in self._modules.values():
            files[f"glsl/{module.name}.comp"] = module.text.encode()
            files[f"spirv/{module.name}.spv"] = module.code
        return files

    def add(self, name: str, recording: Recording) -> None:
        name, program = unique(name, self.calls), recording.program
        results = _result_names(recording)
        buffers = Buffers(recording, results, f"data/{name}.bin")
        commands = self._commands(recording, buffers)
        used = [self.pipelines[each["pipeline"]] for each in commands if "pipeline" in each]
        written = program.written_inputs()
        self.calls[name] = {
            "requires": _all_of(pipeline["requires"] for pipeline in used),
            "inputs": [buffers.port(t, t.name) | {"written": t in written} for t in program.inputs],
            "outputs": list(map(buffers.port, program.outputs, results)),
            "host_checks": list(_host_checks(recording)),
            "steps": [self._step(step) for step in program.steps],
            "buffers": buffers.listed,
            "commands": commands,
        }
        if buffers.data:
            self._data[f"data/{name}.bin"] = bytes(buffers.data)

    def _step(self, step: Step) -> Json:
        name, schema = self._selection.name_of(step.op), step.op.schema
        self.ops[name] = {"schema": str(schema), "doc": schema.doc, "entry": schema.entry}
        self.ops[name]["rules"] = schema.rules
        return {"op": name, "call": str(step), **({"module": step.module} if step.module else {})}

    def _commands(self, recording: Recording, buffers: Buffers) -> list[Json]:
        positions = {id(step): position for position, step in enumerate(recording.program.steps)}
        commands: list[Json] = []
        read, written = set[str](), set[str]()  # since the last barrier
        for recorded in recording.commands:
            command: Json = {"kind": "fill", "step": positions[id(recorded.step)]}
            if isinstance(recorded, Fill):
                name = buffers.name(recorded.buffer)
                command |= {"buffer": name, "word": 0}
                reads, writes = set[str](), {name}
            else:
                command |= self._dispatch(recorded, buffers)
                slots = self.pipelines[command["pipeline"]]["bindings"]
                targets = {slot["binding"] for slot in slots if slot["written"]}
                reads = {each["buffer"] for each in command["bindings"]}
                writes = {b["buffer"] for b in command["bindings"] if b["binding"] in targets}
            if (reads | writes) & written or writes & read:
                commands.append({"kind": "barrier"})
                read, written = set(), set()
            read |= reads
            written |= writes
            commands.append(command)
        return commands

    def _dispatch(self, dispatch: Dispatch, buffers: Buffers) -> Json:
        parameters = Parameters(dispatch, self._modules[dispatch.pipeline.variant])
        pipeline = self._pipeline(dispatch.pipeline)
        slots = [slot["binding"] for slot in self.pipelines[pipeline]["bindings"]]
        return {
            "kind": "dispatch",
            "pipeline": pipeline,
            "groups": dispatch.groups,
            "bindings": [buffers.binding(dispatch, slot) for slot in slots if slot],
            "layout": self._layout(parameters),
            "values": parameters.values,
            "words": parameters.words,
        }

    def _layout(self, parameters: Parameters) -> str:
        size = 4 * len(parameters.words)
        layout = {"bytes": size, "groups": parameters.groups, "fields": parameters.fields}
        if (key := repr(layout)) not in self._layout_names:
            name = self._layout_names[key] = unique(parameters.kind, self.layouts)
            self.layouts[name] = layout
        return self._layout_names[key]

    def _pipeline(self, pipeline: Specialised) -> str:
        if pipeline in self._pipeline_names:
            return self._pipeline_names[pipeline]
        module = self._modules[pipeline.variant]
        needs, names = reflect(module.code, pipeline.constants), binding_names(module)
        name = self._pipeline_names[pipeline] = unique(module.name, self.pipelines)
        self.pipelines[name] = {
            "spirv": f"spirv/{module.name}.spv",
            "glsl": f"glsl/{module.name}.comp",
            "entry_point": "main",
            "workgroup_size": needs.workgroup_size,
            "shared_memory_bytes": needs.shared_memory,
            "push_constants": [],
            "requires": _requirements(needs),
            "specialization": described_constants(module, pipeline.constants),
            "bindings": [
                {"binding": n, "name": names[n], "type": _DESCRIPTORS[kind], "written": written}
                for n, kind, written in needs.slots
            ],
        }
        general = pipeline._replace(constants=one_at_a_time(module, pipeline.constants))
        if general != pipeline:
            self.pipelines[name]["any_shape"] = self._pipeline(general)
        return name


def _host_checks(recording: Recording) -> Iterator[Json]:
    """What opforge would check of the data, or work out from it, and no shader does."""
    program = recording.program
    for tensor, (kind, value) in recording.shaped_by.items():
        if kind == "shapes":
            op = program.steps[value].op.schema.short_name
            text = (
                f"By the rules of {op}, in `ops`, {tensor.name} must give the sizes recorded here."
            )
            yield {"kind": kind, "tensor": tensor.name, "step": value, "text": text}
            continue
        must = f"add up to {value}" if kind == "sum" else f"have {value} elements that are not 0"
        text = f"{tensor.name} must {must}: shapes and dispatches follow from that number."
        yield {"kind": kind, "tensor": tensor.name, "value": value, "text": text}
    for position in recording.unchecked:
        step = program.steps[position]
        ranges = [each for each in demanded_ranges(step) if each[0] not in program.constants]
        for tensor, low, high in dict.fromkeys(ranges):
            name = tensor.name or str(tensor)
            whose = "" if tensor in program.inputs else ", which an earlier step computes,"
            text = f"Every value of {name}{whose} must be from {low} to {high}."
            yield {"kind": "range", "tensor": name, "range": [low, high], "text": text}
        if not (ranges and step.op.schema.family in ("gather", "scatter")):
            name = step.op.schema.short_name
            text = f"The rules of {name}, in `ops`, may limit values; no shader enforces them."
            yield {"kind": "rules", "step": position, "text": text}


def _result_names(recording: Recording) -> list[str]:
    program = recording.program
    declared = program.steps[0].op.schema.results if len(program.steps) == 1 else ()
    if len(declared) != len(program.outputs):
        declared = tuple(f"out{position}" for position in range(len(program.outputs)))
    names: Json = {}
    for tensor, name in zip(program.outputs, declared, strict=True):
        names[unique(tensor.name or name, names)] = tensor
    return list(names)


def _requirements(needs: Needs) -> Json:
    """Beyond what every Vulkan 1.1 device has."""
    extensions = ["VK_KHR_8bit_storage"] * ("storage8" in needs.features)
    extensions += ["VK_KHR_shader_float_controls"] * bool(needs.float_controls)
    buffers = sum(slot.descriptor_type == structs.STORAGE_BUFFER for slot in needs.slots)
    limits = {"storage_buffers": buffers, "shared_memory": needs.shared_memory}
    return {
        "features": sorted(FEATURE_NAMES[name][0] for name in needs.features),
        "extensions": extensions,
        "properties": sorted(needs.float_controls),
        "limits": {
            LIMIT_NAMES[key]: n for key, n in limits.items() if n > getattr(GUARANTEED, key)
        },
    }


def _all_of(requirements: Iterable[Json]) -> Json:
    each = list(requirements)
    joined: Json = {
        key: sorted({name for one in each for name in one[key]})
        for key in ("features", "extensions", "properties")
    }
    # Of the needs for one limit, the highest comes last.
    return joined | {"limits": dict(sorted(pair for one in each for pair in one["limits"].items()))}


def _json_text(value: object, indent: str = "") -> str:
    """Whatever is short, or holds only numbers, stays on one line."""
    line, inner = json.dumps(value, allow_nan=False), indent + " "
    if len(line) > _LINE_WIDTH and isinstance(value, dict):
        items = [f"{inner}{json.dumps(k)}: {_json_text(v, inner)}" for k, v in value.items()]
        return "{\n" + ",\n".join(items) + f"\n{indent}}}"
    if len(line) > _LINE_WIDTH and isinstance(value, list) and not isinstance(value[0], int):
        return "[\n" + ",\n".join(inner + _json_text(v, inner) for v in value) + f"\n{indent}]"
    return line
