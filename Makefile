PYTHON ?= python3
VENV ?= .venv
PYTEST = $(VENV)/bin/pytest -q -n auto --maxprocesses 8 --dist worksteal
FORMULA = ClaimNb ~ Area + VehPower + VehAge + DrivAge + BonusMalus + VehBrand + VehGas + np.log(Density) + Region

.PHONY: demo test test-all lint bench gpu notebooks

# With BVJAX_DATA set, the demo goes on to a real portfolio.
demo: $(VENV)/.frames
	$(VENV)/bin/bvjax demo
ifdef BVJAX_DATA
	@echo
	$(VENV)/bin/bvjax decompose "$(BVJAX_DATA)/freMTPL2freq.parquet" "$(FORMULA)" \
		--family poisson --exposure Exposure --replicates 200
endif

test: $(VENV)/.dev
	$(PYTEST) -m "not thorough"

test-all: $(VENV)/.dev
	$(PYTEST) -m "not optimized"
	XLA_FLAGS= $(PYTEST) -m optimized

notebooks: $(VENV)/.dev
	env -u BVJAX_DATA $(VENV)/bin/jupyter-execute --inplace notebooks/*.ipynb

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

bench: $(VENV)/.bench
	$(VENV)/bin/python -m benchmarks.first_answer
	$(VENV)/bin/python -m benchmarks

# CUDA names JAX's extra for your driver.
CUDA ?= cuda13
gpu: $(VENV)/.dev
	$(VENV)/bin/pip install --quiet "jax[$(CUDA)]" torch threadpoolctl
	$(VENV)/bin/python -c "import jax; print(jax.devices('gpu'))"
	-XLA_FLAGS= XLA_PYTHON_CLIENT_PREALLOCATE=false $(PYTEST) -m "not thorough"
	-XLA_FLAGS= XLA_PYTHON_CLIENT_PREALLOCATE=false $(PYTEST) tests/test_accelerators.py
	$(VENV)/bin/python -m benchmarks --float32

# The environment, with one extra installed.
$(VENV)/.%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable ".[$*]"
	touch $@
