"""The hints of the built-in ops, which lie beside their references."""

import json
import subprocess
import sys
import textwrap

from opforge.checker.cases.coverage import rules_of
from opforge.checker.cases.sequence import valid_call
from opforge.runner.catalog import load_catalog
from opforge.runner.references.hints import HINTS


def test_each_hint_names_an_op_and_the_registry_has_none():
    catalog = load_catalog()
    assert set(HINTS) <= set(catalog.names)
    assert [op for op in catalog.select([]) if op.schema.sample] == []


def test_an_entry_copied_from_show_brings_its_hint(tmp_path):
    command = [sys.executable, "-m", "opforge", "show", "pixel_shuffle", "--json"]
    entry = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["entry"]
    registry = tmp_path / "mine.yaml"
    registry.write_text("ops:\n" + textwrap.indent(f"acme::{entry}", "  "))
    op = load_catalog(registry).op("acme::pixel_shuffle")
    assert op.schema.sample.strip() == HINTS["aten::pixel_shuffle"]
    op.plan(valid_call(op, 0, 1))


def test_a_rule_may_span_lines():
    texts = [rule.text for rule in rules_of(load_catalog().op("split_with_sizes_copy"))]
    assert any(text.startswith("{split_sizes=} add up") and "{dim} has" in text for text in texts)
