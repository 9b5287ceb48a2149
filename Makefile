# Each target does its own set-up, in .venv, except `gpu`, which downloads nothing and uses $(PYTHON) as it is.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test sweep gpu

demo: .venv/.models
	$(BIN)/fxcost plan llama-3-8b --cluster 8xh100 --batch 32 --seq 8k --dtype bf16 --master-weights --fuse -o plan.json -o plan.html

test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p fxcost
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

sweep: .venv/.dev .venv/.bench
	$(BIN)/pytest -q -m sweep
	$(BIN)/python -m benchmarks.sweep

gpu:
	$(PYTHON) -m benchmarks.gpu

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	@touch $@

.PRECIOUS: .venv/.%
