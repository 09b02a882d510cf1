"""Compute pipelines, made once each and checked against the device's limits and features."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from ctypes import c_uint64
from dataclasses import dataclass
from math import prod
from pathlib import Path

from opforge.core.errors import Unsupported

from . import structs
from .errors import past_limit
from .handles import Handles
from .properties import FEATURE_NAMES, LIMIT_NAMES
from .reflection import Needs, reflect
from .shaders import Defines, compile_shader

DESCRIPTOR = struct.Struct("QQQ")  # a VkDescriptorBufferInfo, or a VkDescriptorImageInfo
_KEPT_PIPELINES = 1024


@dataclass(frozen=True)
class Layout:
    """Shared by all pipelines that bind the same types of things."""

    set_layouts: object  # a C array of the one descriptor set layout
    pipeline_layout: int
    update_template: int


@dataclass(eq=False)
class Pipeline:
    name: str
    needs: Needs
    layout: Layout
    code: bytes
    constants: tuple[int, ...]
    handle: int = 0  # 0 while it has given way to more recent pipelines
    checked_against: tuple[object, object] | None = None


def _bits(constant: int) -> int:
    if not -(2**31) <= constant < 2**32:
        raise ValueError(f"the specialisation constant {constant} does not fit 32 bits")
    return int(constant) & 0xFFFFFFFF


class Pipelines:
    """Used under the device's lock."""

    def __init__(self, handles: Handles, finish_commands: Callable[[], None]) -> None:
        self._handles = handles
        self._finish_commands = finish_commands
        self._code: dict[object, bytes] = {}
        self._layouts: dict[object, Layout] = {}
        self._pipelines: dict[object, Pipeline] = {}
        self._alive: dict[Pipeline, None] = {}  # the least recently used first

    def get(self, source: Path, defines: Defines, constants: Sequence[int]) -> Pipeline:
        shader, bits = (source, *defines.items()), tuple(map(_bits, constants))
        pipeline = self._pipelines.get((shader, bits))
        if pipeline is None:
            if shader not in self._code:
                self._code[shader] = compile_shader(source, defines)
            needs = reflect(self._code[shader], bits)
            self._check(source.stem, needs)
            pipeline = Pipeline(source.stem, needs, self._layout(needs), self._code[shader], bits)
            self._pipelines[shader, bits] = pipeline
        self.ready(pipeline)
        return pipeline

    def ready(self, pipeline: Pipeline) -> None:
        """Makes sure that it may run, and has a handle."""
        offered = self._handles.limits, self._handles.features
        if pipeline.checked_against != offered:
            self._check(pipeline.name, pipeline.needs)
            pipeline.checked_against = offered
        if not pipeline.handle:
            if len(self._alive) >= _KEPT_PIPELINES:
                self._evict()
            pipeline.handle = self._create(pipeline)
        self._alive.pop(pipeline, None)
        self._alive[pipeline] = None
        self._handles.instance.raise_messages()

    def _evict(self) -> None:
        self._finish_commands()
        for old in list(self._alive)[: -(-_KEPT_PIPELINES // 4)]:
            self._handles.destroy("Pipeline", old.handle)
            old.handle = 0
            del self._alive[old]

    def _check(self, name: str, needs: Needs) -> None:
        limits = self._handles.limits
        for feature in needs.features:
            if not getattr(self._handles.features, feature):
                spelled, meaning = FEATURE_NAMES[feature]
                raise Unsupported(
                    f"the shader {name} needs {meaning} ({spelled}), which this device lacks"
                )
        size = needs.workgroup_size
        if any(need > most for need, most in zip(size, limits.workgroup_size, strict=True)):
            limit = "workgroup size limit (maxComputeWorkGroupSize)"
            need = f"the shader {name} has workgroups of {size}"
            raise past_limit(need, limit, limits.workgroup_size)
        bound = [slot.descriptor_type for slot in needs.slots].count
        for count, what, field in (
            (prod(size), "invocations in a workgroup", "workgroup_invocations"),
            (needs.shared_memory, "bytes of shared memory", "shared_memory"),
            (bound(structs.STORAGE_BUFFER), "storage buffers", "storage_buffers"),
            (bound(structs.UNIFORM_BUFFER), "uniform buffers", "uniform_buffers"),
            (bound(structs.STORAGE_IMAGE), "storage images", "storage_images"),
            (bound(structs.COMBINED_IMAGE_SAMPLER), "sampled images", "sampled_images"),
        ):
            if count > (allowed := getattr(limits, field)):
                need = f"the shader {name} needs {count} {what}"
                raise past_limit(need, f"limit ({LIMIT_NAMES[field]})", allowed)

    def _layout(self, needs: Needs) -> Layout:
        if not needs.slots:
            raise ValueError("a shader must bind a buffer or an image")
        key = tuple((slot.binding, slot.descriptor_type) for slot in needs.slots)
        if key not in self._layouts:
            self._layouts[key] = self._create_layout(key)
        return self._layouts[key]

    def _create_layout(self, slots: tuple[tuple[int, int], ...]) -> Layout:
        create = self._handles.create
        bindings = [
            structs.DescriptorSetLayoutBinding(
                binding=binding,
                descriptorType=kind,
                descriptorCount=1,
                stageFlags=structs.STAGE_COMPUTE,
            )
            for binding, kind in slots
        ]
        set_info = structs.DescriptorSetLayoutCreateInfo(
            bindingCount=len(slots), pBindings=structs.array(bindings)
        )
        set_layouts = (c_uint64 * 1)(create("DescriptorSetLayout", set_info))
        pipeline_info = structs.PipelineLayoutCreateInfo(setLayoutCount=1, pSetLayouts=set_layouts)
        entries = [
            structs.DescriptorUpdateTemplateEntry(
                dstBinding=binding,
                descriptorCount=1,
                descriptorType=kind,
                offset=place * DESCRIPTOR.size,
                stride=DESCRIPTOR.size,
            )
            for place, (binding, kind) in enumerate(slots)
        ]
        template_info = structs.DescriptorUpdateTemplateCreateInfo(
            descriptorUpdateEntryCount=len(slots),
            pDescriptorUpdateEntries=structs.array(entries),
            descriptorSetLayout=set_layouts[0],
        )
        return Layout(
            set_layouts,
            create("PipelineLayout", pipeline_info),
            create("DescriptorUpdateTemplate", template_info),
        )

    def _create(self, pipeline: Pipeline) -> int:
        count = len(pipeline.constants)
        entries = [
            structs.SpecializationMapEntry(constantID=i, offset=4 * i, size=4) for i in range(count)
        ]
        specialisation = structs.SpecializationInfo(
            mapEntryCount=count,
            pMapEntries=structs.array(entries),
            dataSize=4 * count,
            pData=struct.pack(f"{count}I", *pipeline.constants),
        )
        code = structs.ShaderModuleCreateInfo(codeSize=len(pipeline.code), pCode=pipeline.code)
        module = self._handles.create("ShaderModule", code)
        try:
            self._handles.instance.raise_messages()  # invalid SPIR-V could crash the driver
            stage = structs.PipelineShaderStageCreateInfo(
                stage=structs.STAGE_COMPUTE,
                module=module,
                pName=b"main",
                pSpecializationInfo=specialisation if count else None,
            )
            info = structs.ComputePipelineCreateInfo(
                stage=stage, layout=pipeline.layout.pipeline_layout
            )
            return self._handles.create("Pipeline", info)
        finally:
            self._handles.destroy("ShaderModule", module)
