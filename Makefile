PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
TRAINERS := .venv-trainers
# These cannot share an environment, so each has one inside that.
RECIPES := $(patsubst tests/trainers/recipes/%.txt,$(TRAINERS)/%/.installed,$(wildcard tests/trainers/recipes/*.txt))
# Extra arguments for pytest, as in: make bench ARGS="--memkit-gpu rtx4090 -k bf16"
ARGS ?=
# What `make bench-against` compares with.
REV ?= main

# The oldest and the newest that memkit supports, each as PYTHON-TORCH.
STACKS := 3.11-2.9.1 3.13-2.16.0
# What `make stacks` runs on them: all that reaches into torch, without the slowest.
ON_STACKS := tests/backends tests/compat tests/probes tests/worker tests/distributed tests/run \
	tests/techniques tests/optim tests/workloads
# These have CUDA 12.8, 13.0 and 13.2.
WHEEL_STACKS := 3.11-2.9.1 3.11-2.14.1 3.11-2.16.0

# The cases that CI gates.
QUICK := (test_optimizer and bf16 and (adamw-fused or sgd)) or gpt-tiny or (test_saved and GELU)

.PHONY: bench bench-against test test-fast gate lint overheads accuracy trainers kills operators plans
.PHONY: step-times kernel-curves docs stacks wheel

bench: $(VENV)/.installed
	$(BIN)/pytest benchmarks/ --benchmark-json $(ARGS)

bench-against: $(VENV)/.installed
	$(BIN)/python -m benchmarks.against_revision $(REV) $(ARGS)

test: $(VENV)/.installed
	$(BIN)/pytest tests/ -n auto --maxprocesses 8 --dist loadfile $(ARGS)

test-fast: $(VENV)/.installed
	$(BIN)/pytest tests/ -q -n auto --maxprocesses 8 --dist loadfile -m "not slow" $(ARGS)

gate: $(VENV)/.installed
	$(BIN)/pytest benchmarks/ -q -k "$(QUICK)" --memkit-gpu a100-80gb \
		--memkit-baseline=benchmarks/baseline.json $(ARGS)

docs: $(VENV)/.installed
	$(BIN)/python -m docs.generate

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

overheads: $(VENV)/.installed
	$(BIN)/python -m benchmarks.overheads $(ARGS)

accuracy: $(VENV)/.installed
	$(BIN)/python accuracy/check.py $(ARGS)

plans: $(VENV)/.installed
	$(BIN)/python -m benchmarks.plans $(ARGS)

step-times: $(VENV)/.installed
	$(BIN)/python -m accuracy.step_times $(ARGS)

kernel-curves: $(VENV)/.installed
	$(BIN)/python -m accuracy.kernels $(FOLDER)

operators: $(VENV)/.installed
	$(BIN)/python -m benchmarks.operators $(ARGS)

trainers: $(TRAINERS)/.installed $(RECIPES)
	MEMKIT_TEST_ALL_TRAINERS=$(abspath $(TRAINERS)) $(TRAINERS)/bin/pytest -n auto --maxprocesses 4 $(ARGS) \
		tests/trainers tests/sandbox/test_network.py::test_comet_goes_on

stacks: $(STACKS:%=.venv-stacks/%/.installed)
	for stack in $(^D); do \
		$$stack/bin/pytest -q -n auto --maxprocesses 8 --dist loadfile $(ON_STACKS) $(ARGS) || exit; \
	done

wheel: $(WHEEL_STACKS:%=.venv-stacks/%/.installed)
	rm -rf build/prebuilt
	for stack in $(^D); do $$stack/bin/python -m memkit.backends.null.build build/prebuilt || exit; done
	MEMKIT_PREBUILT=build/prebuilt $(BIN)/python -m build --wheel --no-isolation

kills: $(VENV)/.installed
	MEMKIT_TEST_KILLS=100 $(BIN)/pytest tests/sandbox -k no_kill $(ARGS)

$(TRAINERS)/.installed: pyproject.toml tests/trainers/requirements.txt
	test -x $(TRAINERS)/bin/pip || $(PYTHON) -m venv $(TRAINERS)
	$(TRAINERS)/bin/pip install --quiet --editable . --requirement tests/trainers/requirements.txt
	touch $@

$(TRAINERS)/%/.installed: tests/trainers/recipes/%.txt | $(TRAINERS)/.installed
	$(TRAINERS)/bin/uv venv --quiet --clear --python $(TRAINERS)/bin/python $(@D)
	$(TRAINERS)/bin/uv pip install --quiet --python $(@D) --editable . --requirement $< \
		--override tests/trainers/recipes/torch.overrides
	touch $@

# Later releases cannot be imported with that torch.
.venv-stacks/3.11-2.9.1/.installed: PINS := torchao==0.15.0
.venv-stacks/%/.installed: pyproject.toml | $(VENV)/.installed
	$(BIN)/uv venv --quiet --clear --python $(firstword $(subst -, ,$*)) $(@D)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(@D) --editable ".[optimizers,hf,notebook]" \
		torch==$(lastword $(subst -, ,$*)) expecttest hypothesis lightning pytest-xdist setuptools $(PINS)
	touch $@

$(VENV)/.installed: pyproject.toml
	@echo "Setting up $(VENV). The first time, torch is a download of several GB."
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[optimizers,hf,notebook,dev]"
	touch $@
