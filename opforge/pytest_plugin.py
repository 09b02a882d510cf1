"""Options for `opforge.testing.assert_matches`. pytest loads this in every run, so it is light."""

from __future__ import annotations

from typing import Any

chosen: dict[str, int] = {}  # what the command line or the ini file set

_OPTIONS = {
    "seed": (0, "Seeds the calls that assert_matches generates."),
    "count": (1, "The number of calls that each assert_matches makes."),
}


def pytest_addoption(parser: Any) -> None:
    group = parser.getgroup("opforge")
    for name, (_, text) in _OPTIONS.items():
        group.addoption(f"--opforge-{name}", metavar="N", help=text)
        parser.addini(f"opforge_{name}", text, default=None)


def pytest_configure(config: Any) -> None:
    import pytest

    earlier = dict(chosen)
    for name, (least, _) in _OPTIONS.items():
        if word := config.getoption(f"opforge_{name}") or config.getini(f"opforge_{name}"):
            if not (word.isascii() and word.isdigit() and int(word) >= least):
                cause = f"must be a whole number of at least {least}"
                raise pytest.UsageError(f"--opforge-{name} is '{word}', but {cause}")
            chosen[name] = int(word)

    def restore() -> None:
        chosen.clear()
        chosen.update(earlier)

    config.add_cleanup(restore)


def pytest_report_header() -> str | None:
    return "opforge: " + ", ".join(f"{k} {v}" for k, v in chosen.items()) if chosen else None
