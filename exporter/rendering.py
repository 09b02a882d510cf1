"""Renders the templates under templates/export/."""

from __future__ import annotations

import functools
import re
from typing import Any

import jinja2

from opforge.core.paths import TEMPLATES
from opforge.generator.render import comment, new_environment
from opforge.generator.rules.printing import c_number, c_string

FOLDER = TEMPLATES / "export"


def render(template: str, /, **context: Any) -> bytes:
    """`template` is relative to templates/export/. Users' text must pass through a filter:
    `comment` for one line of a comment in any language, `c_string`, or `markdown`."""
    return _environment().get_template(f"export/{template}").render(context).encode()


def _markdown(text: object) -> str:
    """Shown as it is, in a table's cell too, except that a name in backticks is code."""
    return re.sub(
        r"`\w+`|([`*_\[\]<>|&#~$])", lambda m: f"\\{m[1]}" if m[1] else m[0], comment(text)
    )


@functools.cache
def _environment() -> jinja2.Environment:
    environment = new_environment()
    environment.filters.update(c_number=c_number, c_string=c_string, markdown=_markdown)
    environment.filters["format_with"] = lambda value, pattern: pattern % value
    return environment
