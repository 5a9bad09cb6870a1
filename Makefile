PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
READY := .venv/ready
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4

.PHONY: setup demo docs examples test slow conformance bench lint

setup: $(READY)

$(READY): pyproject.toml $(wildcard plugins/*/pyproject.toml)
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -e '.[dev]' $(addprefix -e ,$(wildcard plugins/*))
	touch $@

demo: $(READY)
	mkdir -p demo
	$(BIN)/astroinfer case run hd164922 --seed 1 -o demo/hd164922.nc --plots demo --force
	$(BIN)/astroinfer plan demo/hd164922.nc --start 2457300 --end 2458500 --step 1 --plots demo --force
	$(BIN)/astroinfer report demo/hd164922.nc --start 2457300 --end 2458500 --step 1 -o demo/hd164922.html --force
	@echo "The run and its plots are in $(CURDIR)/demo. Open $(CURDIR)/demo/hd164922.html"

docs: $(READY)
	$(BIN)/python -m pip install --quiet -e '.[docs]'
	$(BIN)/python -m sphinx --quiet --fail-on-warning --keep-going docs build/docs
	@echo "Open $(CURDIR)/build/docs/index.html"

examples: $(READY)
	ASTROINFER_EXAMPLES=1 $(PYTEST) tests/test_manual.py

test: $(READY)
	$(PYTEST) --dist loadfile

slow: $(READY)
	$(PYTEST) -m slow

conformance: $(READY)
	printf '%s\n' core $(notdir $(wildcard plugins/*)) | xargs -n 1 -P 2 $(BIN)/astroinfer plugins check

bench: $(READY)
	$(BIN)/python benchmarks/everything.py $(DATA)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/ty check --python .venv
	$(BIN)/lint-imports
