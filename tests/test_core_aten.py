"""Core ATen is covered, and `opforge list` says by how much."""

import json
import re
import subprocess
import sys

import opforge
from opforge.cli.main import main
from opforge.runner.frontends.pt2.core_aten import CORE_ATEN


def test_the_list_is_pytorchs(torch):
    from opforge.runner.frontends.pt2.torch_calls import overload

    overloads = (
        name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")
    )
    assert {name for name in overloads if torch.Tag.core in overload(name).tags} == set(CORE_ATEN)


def test_the_cpu_lacks_nothing_and_textures_lack_what_they_cannot_run():
    lacking = opforge.coverage().lacking
    assert lacking["cpu"] == lacking["portable"] == lacking["reference"] == []
    assert {"aten::mm", "aten::permute"} <= set(lacking["vulkan-texture"])
    assert {"aten::add.Tensor", "aten::sym_size.int"}.isdisjoint(lacking["vulkan-texture"])


def test_list_ends_with_the_coverage_unless_ops_are_named(capsys):
    total = len(CORE_ATEN)
    assert main(["list"]) == 0
    printed = capsys.readouterr().out
    assert re.search(rf"(?m)^cpu +{total} of {total}$", printed)
    assert re.search(rf"(?m)^vulkan-texture +\d+ of {total} +\S+, .* and \d+ more$", printed)
    assert main(["list", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["core_aten"]["lacking"]["cpu"] == []
    assert main(["list", "mm"]) == 0
    assert "Core ATen" not in capsys.readouterr().out


def test_coverage_needs_no_pytorch():
    code = "import sys; sys.modules['torch'] = None; import opforge; print(opforge.coverage().ops)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "aten::col2im" in done.stdout
