PYTHON ?= python3
BIN := .venv/bin
export HF_HUB_DISABLE_TELEMETRY := 1

BROWSER := $(shell command -v chromium || command -v chromium-browser || command -v google-chrome)
MISSING := $(if $(BROWSER),,chromium) $(if $(shell command -v exiftool),,libimage-exiftool-perl)
MISSING += $(if $(shell command -v qemu-aarch64-static),,qemu-user-static binutils binutils-aarch64-linux-gnu)
MISSING := $(strip $(MISSING))

.PHONY: programs demo docs quick test lint pytest engines bench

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

# For the tests of the pages, of XMP and of the ARM kernels. Where one cannot be installed, its tests skip and say so.
programs:
	-[ -z "$(MISSING)" ] || [ "$$(id -u)" != 0 ] || { apt-get update -qq && apt-get install -qq --no-install-recommends $(MISSING); } > /dev/null

test: .venv/installed-dev programs
	$(MAKE) --jobs=2 lint pytest

quick: .venv/installed-dev
	$(BIN)/pytest -m "not slow"

pytest: .venv/installed-dev
	$(BIN)/python -m compileall -q cli core models quant
	$(BIN)/pytest

.peers/vllm/vllm: | .venv/installed-dev
	tests/engines/build-vllm .peers/vllm

.peers/llama.cpp/model/mmproj-SmolVLM-256M-f32.gguf: | .venv/installed-dev
	tests/engines/build-llama-cpp $(CURDIR)/.peers/llama.cpp

engines: .peers/vllm/vllm .peers/llama.cpp/model/mmproj-SmolVLM-256M-f32.gguf
	$(BIN)/pytest -n0 -v -s tests/engines/real_*.py

docs: .venv/installed-dev
	set -e; for way in wheel git; do $(BIN)/python -u -m tests.release.run_docs $$way; done

bench: .venv/installed-dev
	set -e; for name in rates caption precision startup quality schema_accuracy labels dataset_loop features documents embed segment combine calibrate kv_cache memory_model large_jobs large_datasets storage server_client ray_driver faults; do \
		$(BIN)/python benchmarks/$$name.py; \
	done
