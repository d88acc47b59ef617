PYTHON ?= python3
BIN := .venv/bin
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: demo test lint pytest bench

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch .venv/installed $@

demo: .venv/installed
	$(BIN)/mmtool caption samples/photos -o demo/captions.parquet --overwrite
	$(BIN)/mmtool segment samples/scenes -m mndwi -o demo/segments.parquet --masks demo/masks --preview --overwrite

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=.typing $(BIN)/mypy --strict -p mmtool
	PYTHONPATH=.typing $(BIN)/lint-imports --no-cache

test: .venv/installed-dev
	$(MAKE) --jobs=2 lint pytest

pytest: .venv/installed-dev
	$(BIN)/python -m compileall -q cli core models quant
	$(BIN)/pytest

bench: .venv/installed-dev
	set -e; for name in rates caption precision startup quality schema_accuracy features segment calibrate kv_cache memory_model large_jobs large_datasets storage ray_driver faults; do \
		$(BIN)/python benchmarks/$$name.py; \
	done
