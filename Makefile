# demo, the tests and lint set up their own virtual environment. gpu-check uses the Python that is there.
PYTHON ?= python3
VENV ?= .venv
OUT ?= gpu-check-results
JOBS ?= auto

# The tests start many processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
PYTEST := $(BIN)/python -m pytest --quiet --numprocesses=$(JOBS) --maxprocesses=8 --dist=worksteal
EMULATE := $(PYTEST) --on=emulator tests/contract tests/emulator
# The oldest that is supported, and the newest, which is what pip gives a user.
OLDEST_TRITON := $(VENV)/triton-3.6.0
NEWEST_TRITON := $(VENV)/triton-3.9.0
OTHER_TRITONS := $(OLDEST_TRITON) $(NEWEST_TRITON)
# The Python layers alone: their extensions need CUDA.
TE := $(VENV)/te-2.12.0 $(VENV)/te-2.21.0
FLASH := $(VENV)/flash-2.7.3 $(VENV)/flash-2.8.3
# torch, Triton and transformers at both ends of the supported range, each in its own environment.
ENDS := $(VENV)/oldest $(VENV)/newest
# Triton 3.6's interpreter needs that numpy.
oldest := torch==2.11.0 triton==3.6.0 transformers==5.17.0 'numpy<2.4'
newest := --upgrade --upgrade-strategy=eager
AT_BOTH_ENDS := $(addprefix tests/,intercept/test_hooks.py intercept/test_inductor.py \
	test_torch_private.py test_short_run.py)

.PHONY: demo test test-kernels test-matrix test-slow lint gpu-check

demo: $(VENV)/.core
	$(BIN)/corechecker demo $(ARGS)

# By file, so that the jobs which a file's tests share run once.
test: $(VENV)/.dev
	$(PYTEST) --dist=loadfile --no-loadscope-reorder -m 'not (kernels or matrix or slow)'

# The report comes first: the tests find most of their kernels in Triton's cache after it.
test-kernels: $(VENV)/.dev
	$(BIN)/python kernels/compile_report.py
	$(PYTEST) -m 'kernels and not slow'
	$(EMULATE)

test-matrix: $(VENV)/.dev $(addsuffix /.installed,$(ENDS) $(OTHER_TRITONS) $(TE) $(FLASH))
	for end in $(ENDS); do $$end/bin/python -m pytest --quiet $(AT_BOTH_ENDS) || exit; done
	$(PYTEST) -m matrix tests/te
	for flash in $(abspath $(FLASH)); do PYTHONPATH=$$flash $(BIN)/python -m pytest --quiet --flash tests/flash || exit; done
	PYTHONPATH=$(abspath $(OLDEST_TRITON)) $(PYTEST) -m 'oldest_triton or other_tritons' tests/kernels
	PYTHONPATH=$(abspath $(NEWEST_TRITON)) $(PYTEST) -m other_tritons tests/kernels
	for triton in $(abspath $(OTHER_TRITONS)); do PYTHONPATH=$$triton $(EMULATE) -m other_tritons || exit; done

test-slow: $(VENV)/.dev $(addsuffix /.installed,$(OTHER_TRITONS))
	$(PYTEST) -m slow
	$(EMULATE) -m slow
	for triton in $(abspath $(OTHER_TRITONS)); do PYTHONPATH=$$triton \
		$(EMULATE) -m 'slow_to_emulate or not slow' || exit; done

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gpu-check:
	$(PYTHON) -m scripts.gpu_check "$(OUT)" $(if $(ONLY),--only $(ONLY)) $(if $(SECONDS),--seconds $(SECONDS))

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

# With no constraint from pip's own configuration either, so that the newest is the index's.
$(addsuffix /.installed,$(ENDS)): $(VENV)/%/.installed: pyproject.toml | $(VENV)/.core
	$(PYTHON) -m venv --without-pip $(@D)
	PIP_CONSTRAINT=/dev/null $(BIN)/python -m pip --python $(@D)/bin/python install --quiet \
		--no-compile $($*) --editable . accelerate hypothesis pytest
	touch $@

$(VENV)/triton-%/.installed: | $(VENV)/.core
	$(PIP) --no-deps --upgrade --target $(@D) triton==$*
	touch $@

$(VENV)/te-%/.installed: | $(VENV)/.core
	$(PIP) --no-deps --upgrade --target $(@D) transformer-engine==$*
	touch $@

$(VENV)/flash-%/.installed: | $(VENV)/.dev
	FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE FLASH_ATTENTION_FORCE_BUILD=TRUE \
		$(PIP) --no-deps --no-build-isolation --upgrade --target $(@D) flash-attn==$*
	touch $@
