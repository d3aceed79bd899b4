# The Python package: its tests, its linters, and installs of it. They use the tools on PATH.

PYTHON_RANKS ?= 2
TORCHRUN = PYTHONPATH=lib/python OMP_NUM_THREADS=1 \
    timeout 300 torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node $(PYTHON_RANKS)

.PHONY: test-python lint-python check-wheel

test-python: all
	@$(TORCHRUN) -m pytest -q -rs
	@$(TORCHRUN) examples/moe_layer.py
	@$(TORCHRUN) examples/moe_train.py
	@PYTHONPATH=lib/python OMP_NUM_THREADS=1 \
	    timeout 300 $(BUILD)/bin/warpbell run -n 3 python examples/elastic_server.py

lint-python:
	@ruff check
	@ruff format --check
	@mypy

check-wheel:
	@bash test/python/check_wheel.sh
