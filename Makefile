# demo, test and lint set up their own virtual environment. gpu-check uses the Python that is there.
PYTHON ?= python3
VENV ?= .venv
OUT ?= gpu-check-results
JOBS ?= auto

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
PYTEST := $(BIN)/python -m pytest --quiet --numprocesses=$(JOBS) --maxprocesses=8 --dist=worksteal
INTERPRET := TRITON_INTERPRET=1 CORECHECKER_INTERPRET=1
# The oldest that is supported, and the newest, which is what pip gives a user.
OLDEST_TRITON := $(VENV)/triton-3.6.0
NEWEST_TRITON := $(VENV)/triton-3.9.0
OTHER_TRITONS := $(OLDEST_TRITON) $(NEWEST_TRITON)
# The interpreter takes minutes over these, and the emulator runs them on the compiled kernels.
SWEEPS := each_accumulator_bit or any_one_sm or two_sms or weights_end_healthy or selftest_passes
# The emulator's time goes to compiling, so CI leaves it the tests that need few kernels.
EMULATED := $(addprefix tests/contract/test_,training.py voting.py detection.py fused.py) tests/emulator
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

.PHONY: demo test test-versions test-slow lint gpu-check

demo: $(VENV)/.core
	$(BIN)/corechecker demo $(ARGS)

test: $(VENV)/.dev $(addsuffix /.installed,$(OTHER_TRITONS) $(TE) $(FLASH))
	$(PYTEST)
	for flash in $(abspath $(FLASH)); do PYTHONPATH=$$flash $(BIN)/python -m pytest --quiet --flash tests/flash || exit; done
	$(BIN)/python kernels/compile_report.py
	$(INTERPRET) $(PYTEST) tests/contract -k 'not ($(SWEEPS))'
	$(PYTEST) --on=emulator $(EMULATED) -k 'not (selftest_passes or fp16 or tf32) or wgmma'
	for triton in $(abspath $(OTHER_TRITONS)); do PYTHONPATH=$$triton \
		$(PYTEST) --on=emulator tests/contract tests/emulator -k 'first_and_last or flaw_in or schedules' || exit; done
	PYTHONPATH=$(abspath $(OLDEST_TRITON)) $(PYTEST) tests/kernels/test_compile.py -k '(90 and not (fp16 or medium or fifty)) or fused_product or launcher'
	PYTHONPATH=$(abspath $(NEWEST_TRITON)) $(PYTEST) tests/kernels/test_compile.py -k launcher

test-versions: $(addsuffix /.installed,$(ENDS))
	for end in $(ENDS); do $$end/bin/python -m pytest --quiet $(AT_BOTH_ENDS) || exit; done

test-slow: $(VENV)/.dev $(addsuffix /.installed,$(OTHER_TRITONS))
	$(PYTEST) -m slow
	$(PYTEST) -m slow --on=emulator tests/contract
	$(INTERPRET) $(PYTEST) tests/contract -k '$(SWEEPS)'
	$(INTERPRET) PYTHONPATH=$(abspath $(OLDEST_TRITON)) $(PYTEST) tests/contract
	for triton in '' $(abspath $(OTHER_TRITONS)); do PYTHONPATH=$$triton \
		$(PYTEST) --on=emulator tests/contract tests/emulator || exit; done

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
