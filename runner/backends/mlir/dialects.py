"""The dialects, and the package that runs each."""

from __future__ import annotations

from importlib.util import find_spec

from opforge.core.errors import Unsupported
from opforge.core.system.requirements import installed_version, require_recent

_PACKAGES = {"tosa": "tosa-tools", "stablehlo": "jaxlib"}
DIALECTS = tuple(_PACKAGES)


def tool_status() -> dict[str, str | None]:
    """The version of each dialect's tool, or None when it is missing."""
    return {
        dialect: f"{package} {installed_version(package) or ''}".strip()
        if _is_installed(dialect)
        else None
        for dialect, package in _PACKAGES.items()
    }


def require_tool(dialect: str, purpose: str | None = None) -> None:
    require_recent(dialect)
    if not _is_installed(dialect):
        raise Unsupported(
            f"{purpose or f'the {dialect} backend'} needs {_PACKAGES[dialect]}, which is not "
            f"installed; run: pip install 'opforge[{dialect}]'"
        )


def _is_installed(dialect: str) -> bool:
    return find_spec(_PACKAGES[dialect].replace("-", "_")) is not None
