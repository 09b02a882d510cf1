"""What the tests of lowering share."""

import re
import textwrap

import pytest
from conftest import missing

from opforge.runner.catalog import load_catalog
from opforge.runner.lowering import DIALECTS, tool_status
from opforge.runner.programs.parse import parse_program

dialects = pytest.mark.parametrize("dialect", DIALECTS)


def installed(dialect):
    return dialect if tool_status()[dialect] else missing(f"the tool for {dialect}")


def program(parameters, body, catalog=None):
    text = f"def main({parameters}):\n{textwrap.indent(textwrap.dedent(body).strip(), '    ')}\n"
    return parse_program(text, "p.ops", catalog or load_catalog())


def ops_of(text):
    """The module's ops in order, without their dialect."""
    return re.findall(r'^ +%\w+ = "?\w+\.(\w+)', text, re.MULTILINE)
