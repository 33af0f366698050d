PYTHON ?= python3
BIN := .venv/bin
# Wheels only: a missing wheel fails at once, where a build from source would take minutes.
PIP_INSTALL := pip install --quiet --no-compile --only-binary :all:
IS_SUPPORTED := -c 'import sys; sys.exit(sys.version_info < (3, 15))'

ifneq ($(shell $(PYTHON) $(IS_SUPPORTED) 2>/dev/null && echo yes),yes)
$(error gym-minegrid needs Python 3.15 or later, and $(PYTHON) is \
	$(or $(shell $(PYTHON) --version 2>/dev/null),not installed). \
	Install it and run: make PYTHON=python3.15 $(MAKECMDGOALS))
endif

.PHONY: benchmark test lint docs labs speed checks

benchmark: .venv/.train
	$(BIN)/minegrid compare

test: .venv/.dev .venv/.zoo
	$(BIN)/pytest -n auto

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs site
	@echo "Open site/index.html"

labs: .venv/.labs
	$(BIN)/python labs/build.py

# The peers get virtual environments of their own.
speed:
	$(PYTHON) -m venv .venv-speed
	.venv-speed/bin/$(PIP_INSTALL) -c constraints.txt -e ".[train]" -r benchmarks/speed/requirements.txt
	for script in agents paths environments solver quantecon_peer harness commands windows; do \
		.venv-speed/bin/python benchmarks/speed/$$script.py || exit; \
	done

checks:
	$(PYTHON) -m venv .venv-checks
	.venv-checks/bin/$(PIP_INSTALL) -e ".[train]" -r benchmarks/checks/requirements.txt
	.venv-checks/bin/python benchmarks/checks/measure.py

# RL Zoo depends on moviepy, which requires an old Pillow. Training does not import it.
.venv/.zoo: .venv/.dev
	$(BIN)/$(PIP_INSTALL) -c constraints.txt --no-deps rl_zoo3 sb3-team-hf-integration
	touch $@

# A marker file for each installed extra. A .venv made by an older Python is recreated.
.venv/.%: pyproject.toml constraints.txt
	$(BIN)/python $(IS_SUPPORTED) 2>/dev/null && test -x $(BIN)/pip || $(PYTHON) -m venv --clear .venv
	$(BIN)/$(PIP_INSTALL) -c constraints.txt -e ".[$*]"
	touch $@
