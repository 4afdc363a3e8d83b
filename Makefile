PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# To use another build of torch, name it: make test VENV=.venv-cpu TORCH=torch==2.13.0 EXTRAS=test
TORCH ?=
EXTRAS ?= test,models

.PHONY: demo test test-fast gpu-check check-samples baselines installs

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(TORCH) --editable .
	touch $@

$(VENV)/.installed-for-tests: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(TORCH) --editable ".[$(EXTRAS)]"
	touch $@ $(VENV)/.installed

# The demo's job does not fit its card, for which oomdoc exits with 1.
demo: $(VENV)/.installed
	@$(BIN)/oomdoc probe sample_models/resnet50.py --size 256 --batch 64 --gpu "GTX 1060"; test $$? -eq 1

# The tests start hundreds of processes. Where Python may not write bytecode, each would compile oomdoc anew.
test: $(VENV)/.installed-for-tests
	$(BIN)/python -m compileall -q oomdoc
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test-fast: $(VENV)/.installed-for-tests
	$(BIN)/pytest tests/unit --numprocesses auto --maxprocesses 4 --dist worksteal

# The baselines belong to the virtual GPU, which a torch without CUDA does not have. Any other obstacle fails.
check-samples: $(VENV)/.installed
	@cuda=$$($(BIN)/python -c 'from oomdoc.engines.virtual import build; print(build.torch_cuda_version())') && \
	if [ "$$cuda" = None ]; then echo "check-samples SKIPPED: the baselines need a torch built for CUDA."; \
	else $(BIN)/oomdoc check baselines/*.json; fi

baselines: $(VENV)/.installed
	$(BIN)/oomdoc check --update baselines/*.json

# Keeps an environment for each torch. To choose their folder: make installs ARGS="--folder DIR"
installs:
	$(PYTHON) benchmarks/installs.py $(ARGS)

# Installs nothing: it uses the Python that already has your torch. To choose parts: make gpu-check ARGS="leak fix"
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)
