# demo, test and lint set up their own virtual environment. gpu-check uses the Python that is there.
PYTHON ?= python3
VENV ?= .venv
OUT ?= gpu-check-results
JOBS ?= auto

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
PYTEST := $(BIN)/python -m pytest --quiet --numprocesses=$(JOBS) --maxprocesses=8 --dist=worksteal
INTERPRET := TRITON_INTERPRET=1 CORECHECKER_INTERPRET=1
OLDEST_TRITON := $(VENV)/triton-3.6
# These run the kernels of other tests many times over.
SWEEPS := each_accumulator_bit or any_one_sm or two_sms or weights_end_healthy
# The Python layers alone: their extensions need CUDA.
TE := $(VENV)/te-2.12.0 $(VENV)/te-2.21.0
FLASH := $(VENV)/flash-2.7.3 $(VENV)/flash-2.8.3

.PHONY: demo test test-slow lint gpu-check

demo: $(VENV)/.core
	$(BIN)/corechecker demo $(ARGS)

test: $(VENV)/.dev $(addsuffix /.installed,$(OLDEST_TRITON) $(TE) $(FLASH))
	$(PYTEST)
	for flash in $(abspath $(FLASH)); do PYTHONPATH=$$flash $(BIN)/python -m pytest --quiet tests/flash || exit; done
	$(BIN)/python kernels/compile_report.py
	$(INTERPRET) $(PYTEST) tests/contract
	$(INTERPRET) PYTHONPATH=$(abspath $(OLDEST_TRITON)) $(PYTEST) tests/contract -k 'not ($(SWEEPS))'
	PYTHONPATH=$(abspath $(OLDEST_TRITON)) $(PYTEST) tests/test_compile.py -k '(90 and not (fp16 or medium)) or launcher'

test-slow: $(VENV)/.dev $(OLDEST_TRITON)/.installed
	$(PYTEST) -m slow
	$(INTERPRET) PYTHONPATH=$(abspath $(OLDEST_TRITON)) $(PYTEST) tests/contract -k '$(SWEEPS)'

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gpu-check:
	$(PYTHON) -m scripts.gpu_check "$(OUT)" $(if $(ONLY),--only $(ONLY))

$(VENV)/.core: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	@echo "Installing torch and the rest into $(VENV). The first time, this takes some minutes."
	$(PIP) --constraint constraints.txt torch==2.13.0
	$(PIP) --constraint constraints.txt --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.core
	$(PIP) --constraint constraints.txt --editable '.[all,dev]'
	touch $@

$(OLDEST_TRITON)/.installed: | $(VENV)/.core
	$(PIP) --no-deps --upgrade --target $(OLDEST_TRITON) triton==3.6.0
	touch $@

$(VENV)/te-%/.installed: | $(VENV)/.core
	$(PIP) --no-deps --upgrade --target $(@D) transformer-engine==$*
	touch $@

$(VENV)/flash-%/.installed: | $(VENV)/.dev
	FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE FLASH_ATTENTION_FORCE_BUILD=TRUE \
		$(PIP) --no-deps --no-build-isolation --upgrade --target $(@D) flash-attn==$*
	touch $@
