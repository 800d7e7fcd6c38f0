PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(wildcard drivers/*.* drivers/*/*.* stubs/*.* stubs/*/*.*)
install := $(BIN)/uv pip install --quiet --python $(BIN)/python --reinstall-package fdhw --editable .
BENCHMARKS := import_time conversions sophgo_overhead paddle_mobile_overhead poros_latency poros_memory isolation pool soak

.PHONY: demo test lint bench gpu simulator clean

demo: simulator
	$(BIN)/python examples/digits/classify.py

# With ARGS, a run may select no test, which pytest's status 5 says.
pytest = $(BIN)/python -m pytest $(1) $(ARGS) $(if $(ARGS),|| [ $$? = 5 ])

# Sophgo's simulator spins a core for the rest of its process, so its tests have their own. It
# exists for x86-64 alone, and elsewhere they are skipped.
test: lint $(if $(filter x86_64,$(shell uname -m)),simulator)
	OMP_NUM_THREADS=1 $(call pytest,-n 2 --dist loadgroup -m "not simulator and not gpu")
	$(call pytest,-m simulator)
	OMP_NUM_THREADS=1 $(BIN)/fdhw-stub cuda --devices 2 -- $(call pytest,-n 2 -m gpu)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.dev
	@status=0; for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py || status=1; done; \
	$(BIN)/fdhw-stub cuda -- $(BIN)/python benchmarks/torch_on_stub.py && exit $$status

gpu: $(VENV)/.dev
	PYTHON=$(BIN)/python bash benchmarks/run_on_gpu.sh

simulator: $(VENV)/.installed
	$(BIN)/fdhw simulator install

clean:
	rm -rf $(VENV) build dist *.egg-info fdhw/_native/[a-z]*

# uv unpacks the several GB of torch and CUDA in a third of pip's time.
$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "uv>=0.7"

$(VENV)/.installed: pyproject.toml setup.py $(NATIVE) | $(BIN)/uv
	$(install)
	touch $@

$(VENV)/.dev: pyproject.toml setup.py $(NATIVE) | $(BIN)/uv
	$(install) --group dev
	touch $(VENV)/.installed $@
