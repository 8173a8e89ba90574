PYTHON ?= python3
VENV ?= .venv
PYTEST = $(VENV)/bin/pytest -q -n auto --maxprocesses 8 --dist worksteal
FORMULA = ClaimNb ~ Area + VehPower + VehAge + DrivAge + BonusMalus + VehBrand + VehGas + np.log(Density) + Region

.PHONY: demo test test-all lint bench notebooks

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

# The environment, with one extra installed.
$(VENV)/.%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable ".[$*]"
	touch $@
