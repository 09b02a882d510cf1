"""Whether an installed package is recent enough, by the lower bounds in pyproject.toml."""

from __future__ import annotations

import functools
import re

from ..errors import Unsupported
from ..paths import DATA


class TooOld(Unsupported):
    pass


@functools.cache
def lower_bounds(extra: str | None = None) -> dict[str, str]:
    """Of the core dependencies, or of what one extra adds."""
    import tomllib

    project = tomllib.loads((DATA / "pyproject.toml").read_text("utf-8"))["project"]
    listed = project["optional-dependencies"][extra] if extra else project["dependencies"]
    return dict(each.split(">=") for each in listed if not each.startswith("opforge["))


def installed_version(package: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def not_installed(extra: str) -> list[str]:
    return [package for package in lower_bounds(extra) if not installed_version(package)]


@functools.cache
def require_recent(extra: str | None = None) -> None:
    """Refuses only what is installed and too old. Ask before looking for its modules, which an
    old version may have under other names."""
    old = {
        package: (found, lowest)
        for package, lowest in lower_bounds(extra).items()
        if (found := installed_version(package)) and _release(found) < _release(lowest)
    }
    if old:
        causes = [
            f"{package} {found} is too old: opforge needs {lowest} or newer"
            for package, (found, lowest) in old.items()
        ]
        wanted = " ".join(f"'{package}>={lowest}'" for package, (_, lowest) in old.items())
        raise TooOld(f"{'; '.join(causes)}; run: pip install {wanted}")


def _release(version: str) -> list[int]:
    """A build from source, such as 2.13.0a0+git1234, counts as its release."""
    numbers = [int(part) for part in re.split(r"[^\d.]", version)[0].split(".") if part]
    return numbers + [0] * (4 - len(numbers))
