PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(CURDIR)/.tools/bin:$(PATH)

.PHONY: demo test test-slow lint docs sweep chaos bench gpu-report install redis tools triton bytecode

demo: install redis  ## Start a stack, and send real text through it
	.venv/bin/python examples/demo.py

test: install redis tools bytecode  ## ARGS="tests/store -k cancel" picks some
	.venv/bin/pytest -n 2 --dist loadfile -m "not slow" $(ARGS)

test-slow: install redis tools triton bytecode  ## The long tests, such as those that install a whole environment
	@scripts/ensure-tools.sh llama-server
	.venv/bin/pytest -n 2 --dist loadfile -m slow $(ARGS)

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	PYTHONPATH=src .venv/bin/lint-imports

docs: install  ## Rewrite the generated parts of docs/reference
	.venv/bin/python -m scripts.reference

sweep: install  ## Every text architecture of transformers, as each kind. ARGS="--kind embed bert" picks some
	.venv/bin/python -m tests.sweep $(ARGS)

chaos: install redis  ## 1,000,000 requests under 500 faults, memory under load, and Sentinel failovers. ARGS="--help" for fewer
	.venv/bin/python -m tests.chaos $(ARGS)
	.venv/bin/python -m tests.chaos.memory
	.venv/bin/python -m tests.chaos --failovers --faults 16 --requests 40000

bench: install redis triton  ## ARGS="--help" lists the benchmarks
	.venv/bin/python -m benchmarks $(ARGS)

gpu-report: install  ## The GPU's tests, doctor and benchmarks, in one report and under eight minutes
	.venv/bin/python -m benchmarks.gpu $(ARGS)

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "busload needs Python 3.11 or later; try make PYTHON=python3.11")'
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

# The tests start hundreds of processes, and under PYTHONDONTWRITEBYTECODE each would compile the source again.
bytecode: install
	@.venv/bin/python -m compileall -q src batching producers workers tests/support

# CUDA builds of torch bring it. Beside a CPU build, it interprets and compiles the GPU's kernels.
triton: install
	.venv/bin/pip install --quiet -c constraints.txt triton

redis:
	@scripts/ensure-redis.sh

tools:
	@scripts/ensure-tools.sh
