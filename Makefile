# ARGS goes to pytest or to the report: make check ARGS="--backend TRITON_ATTN"
PYTHON ?= python3
ARGS ?=
# The checkout's own code runs, whether or not it is installed.
export PYTHONPATH := $(CURDIR)/harness$(if $(PYTHONPATH),:$(PYTHONPATH))

RUN_NEEDS := vllm torch triton transformers pytest xdist msgspec pynvml psutil packaging jinja2 \
	filelock tomli_w tree_sitter tree_sitter_bash yaml dotenv
TEST_NEEDS := $(RUN_NEEDS) ruff mypy importlinter hypothesis hatchling markdown_it playwright
REPORT_NEEDS := msgspec jinja2 packaging pynvml psutil tomli_w

# The active Python if it has these modules, and else the one in .venv, which is then set up.
has = $(shell $(PYTHON) -c 'import sys, importlib.util as u; \
	print("yes" * all(map(u.find_spec, sys.argv[1:])))' $(1))
python_for = $(if $(call has,$(1)),$(PYTHON),.venv/bin/python)
setup_for = $(if $(call has,$(1)),,.venv/ready)

.PHONY: check test report baseline pairs faults rare-faults watch-faults real releases bench \
	bench-report bench-watch

check: $(call setup_for,$(RUN_NEEDS))
	$(call python_for,$(RUN_NEEDS)) -m pytest -n auto cases $(ARGS)

test: $(call setup_for,$(TEST_NEEDS))
	$(call python_for,$(TEST_NEEDS)) -m ruff check .
	$(call python_for,$(TEST_NEEDS)) -m ruff format --check .
	$(call python_for,$(TEST_NEEDS)) -m mypy
	$(call python_for,$(TEST_NEEDS)) -c 'from importlinter.cli import lint_imports_command as c; c()'
	$(call python_for,$(TEST_NEEDS)) -m pytest -n 3 --dist loadfile tests $(ARGS)

report: $(call setup_for,$(REPORT_NEEDS))
	@$(call python_for,$(REPORT_NEEDS)) -m cgcheck report \
		--markdown results/latest/report.md --html results/latest/report.html $(ARGS)

baseline: $(call setup_for,$(REPORT_NEEDS))
	@$(call python_for,$(REPORT_NEEDS)) -m cgcheck baseline $(ARGS)

pairs: $(call setup_for,$(RUN_NEEDS))
	@$(call python_for,$(RUN_NEEDS)) -m tests.pair_cover

faults: $(call setup_for,$(RUN_NEEDS))
	@$(call python_for,$(RUN_NEEDS)) -m tests.fault_table $(FAULTS) -- $(ARGS)

rare-faults: $(call setup_for,$(RUN_NEEDS))
	@$(call python_for,$(RUN_NEEDS)) -m tests.rare_table $(ARGS)

watch-faults: $(call setup_for,$(RUN_NEEDS))
	@$(call python_for,$(RUN_NEEDS)) -m tests.watch_table $(ARGS)

real: $(call setup_for,$(RUN_NEEDS))
	@$(call python_for,$(RUN_NEEDS)) -m tests.real_table $(ARGS)

releases: $(call setup_for,$(REPORT_NEEDS) uv)
	@$(call python_for,$(REPORT_NEEDS) uv) -m tests.release_table $(ARGS)

bench-watch: $(call setup_for,$(RUN_NEEDS))
	@$(call python_for,$(RUN_NEEDS)) -m benchmarks.watch $(ARGS)

bench: $(call setup_for,$(RUN_NEEDS))
	@$(call python_for,$(RUN_NEEDS)) -m benchmarks.gate $(ARGS)

bench-report: $(call setup_for,$(REPORT_NEEDS))
	@$(call python_for,$(REPORT_NEEDS)) -m benchmarks.report $(ARGS)

# Without bytecode, a Python that may not write it would compile vLLM and PyTorch at every run.
.venv/ready: requirements-dev.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("cgcheck needs Python 3.11")'
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --constraint requirements-dev.txt uv
	.venv/bin/uv pip install --quiet --python .venv --compile-bytecode -r requirements-dev.txt
	.venv/bin/uv pip install --quiet --python .venv --no-deps --no-build-isolation --editable .
	touch $@
