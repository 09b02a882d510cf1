"""The sweep's variations of the catalogue's calls."""

import importlib
from pathlib import Path

import numpy as np
import pytest

from opforge.runner.catalog import load_catalog


@pytest.fixture
def vary(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    cases = importlib.import_module("sweep.cases")
    lines = {cases.label(line): line for line in cases.catalogue()}

    def arguments(name, dtype, size, layout="contiguous"):
        item = cases.sized(load_catalog(None), lines[name], dtype, size, 0)
        item = item and cases.laid_out(item, layout, np.ndarray.copy)
        return item and item.arguments

    return arguments


def test_only_the_data_changes_dtype(vary):
    where = vary("where.self", "int8", "small")
    assert [x.dtype.name for x in where.values()] == ["bool", "int8", "int8"]
    gather = vary("gather", "float16", "small")
    assert gather["self"].shape == (32, 128) and gather["self"].dtype == np.float16
    assert gather["index"].dtype == np.int64 and gather["index"].max() < 128
    assert vary("gelu", "int8", "small") is None


def test_sizes_among_the_arguments_shrink_too(vary):
    assert list(vary("native_layer_norm", "float32", "small")["normalized_shape"]) == [128]


def test_layouts_are_what_they_say(vary):
    assert vary("neg", "float32", "small", "transposed")["self"].T.flags.c_contiguous
    images = vary("neg", "float32", "small", "channels-last")["self"]
    assert images.transpose(0, 2, 3, 1).flags.c_contiguous and images.size == 32 * 128
    assert vary("mm", "float32", "small", "channels-last") is None
    assert vary("arange", "float32", "small", "transposed") is None
