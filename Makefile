PYTHON ?= python3
VENV ?= .venv
PACKAGE := build/package
OPFORGE := $(VENV)/bin/opforge
# Tests start many processes, and each would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow setup dev generate lint floors types

demo: setup
	$(OPFORGE) run split_with_sizes_copy 128x2304 768,768,768 dim=1
	$(OPFORGE) run split_with_sizes_copy.out '@[[0.0,1,2],[3,4,5]]' 1,2 dim=1 out=2x4,2x2
	$(OPFORGE) run broadcast_to f16:3x1x8 -1,5,-1
	$(OPFORGE) run expand_copy i64:3x1 2,-1,4
	$(OPFORGE) run empty.memory_format 2,0,4,4 memory_format=channels_last
	$(OPFORGE) run convolution 1x32x56x56 32x1x3x3 32 1 1 1 false 0 32
	$(OPFORGE) run remap_indices_update_utils 0 i32@0,1 i64@3,4 i64@0,3 i64@2,0,2,3,1,3,3 \
		i64@10,11,12,20,21,22,23 @0,0,0,0,0,0,0 i64@0,3,7

test: setup
	$(VENV)/bin/python -m pytest -q -n auto --dist worksteal -m 'not slow'

# Other compilers and vector widths, leaks, validation layers, sanitizers and peers.
test-slow: setup
	$(VENV)/bin/python -m pytest -q -n auto -m slow

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install -q -e '.[test]'
	touch $@

# Adds the linters, the MLIR runners, and the libraries that are peers, at CI's versions.
dev: setup
	$(VENV)/bin/python -m pip install -q -c constraints.txt $$(grep '^torch==' constraints.txt)
	$(VENV)/bin/python -m pip install -q -c constraints.txt -e '.[dev]'
	$(VENV)/bin/python -m pip install -q -c constraints.txt --no-deps triton
	$(VENV)/bin/python -m pip install -q -c constraints.txt --no-deps fbgemm-gpu-cpu

# After an edit of ops.yaml, a template, the generator or the table of dtypes.
generate: setup
	$(VENV)/bin/python -m opforge.generator.dtype_macros
	$(OPFORGE) gen
	$(OPFORGE) list --markdown > docs/ops.md.new && mv docs/ops.md.new docs/ops.md

lint: floors
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(OPFORGE) gen --check
	$(OPFORGE) list --markdown | diff docs/ops.md -

floors: $(PACKAGE)
	cd $(PACKAGE) && $(abspath $(VENV))/bin/lint-imports --no-cache --config $(CURDIR)/.importlinter

# With the one template that is a whole script. The others import modules that only an export has.
types: $(PACKAGE)
	cp -p templates/export/vulkan/run.py $(PACKAGE)/opforge/exported_run.py
	cd $(PACKAGE) && $(abspath $(VENV))/bin/mypy --config-file $(CURDIR)/pyproject.toml \
		--cache-dir $(CURDIR)/.mypy_cache --exclude generated/tests -p opforge

# The folders as they are installed, under one import name.
.PHONY: $(PACKAGE)
$(PACKAGE):
	rm -rf $@ && mkdir -p $@
	cp -pr opforge $@ && cp -pr core generator generated runner checker exporter cli $@/opforge
