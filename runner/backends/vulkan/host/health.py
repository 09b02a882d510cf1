"""What `opforge doctor` says about Vulkan."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field

from opforge.core.errors import BadInput, Unsupported

from .device import open_device
from .errors import ValidationError
from .instance import has_validation_layers
from .shaders import find_compiler


@dataclass
class Status:
    device: str | None = None
    kind: str | None = None
    driver: str | None = None
    api_version: str | None = None
    all_devices: tuple[str, ...] = ()
    limits: dict[str, object] = field(default_factory=dict)
    features: dict[str, bool] = field(default_factory=dict)
    compiler: str | None = None
    validation_layers: bool = False
    missing: list[str] = field(default_factory=list)  # why nothing can run, each with its remedy

    def summary(self) -> str:
        if self.missing:
            return "; ".join(self.missing)
        return f"{self.device}, {self.kind}, Vulkan {self.api_version}, {self.driver}"


def status() -> Status:
    """Never raises: what went wrong is in `missing`."""
    found = Status()
    try:
        device = open_device()
        found.device, found.kind, found.driver = device.name, device.kind, device.driver
        found.api_version, found.all_devices = device.api_version, device.all_devices
        found.limits, found.features = asdict(device.limits), asdict(device.features)
        found.validation_layers = has_validation_layers()
    except (Unsupported, BadInput, ValidationError, OSError) as error:
        found.missing.append(str(error))
    try:
        found.compiler = str(find_compiler())
    except Unsupported as error:
        found.missing.append(str(error))
    return found
