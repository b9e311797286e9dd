VENV ?= .venv
BIN := $(VENV)/bin
PYTHON ?= $(shell cat .python-version)
EXTRAS := dev
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# uv finds an installed Python of that version, or downloads one. If uv is missing, any Python installs it.
UV := $(or $(shell command -v uv),.venv-uv/bin/uv)

# uv does not precompile packages, so without this every process would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

# A strict editable install is a tree of links that mypy and import-linter can follow. It is repeated when a
# source directory gains or loses a file.
INSTALL = $(UV) pip install --quiet --python $(VENV) --reinstall-package covey \
	--config-settings-package covey:editable_mode=strict --editable
SOURCES := pyproject.toml $(shell find api core distributed envs learners -type d -not -name __pycache__)

# gymnax, Brax and Playground need older releases of JAX, Gymnasium and MuJoCo, so they get a second environment.
SIMULATORS := VENV=$(VENV)-simulators EXTRAS=dev,brax,gymnax,playground

.PHONY: demo test test-all test-simulators lint docs bench setup setup-simulators

demo: $(VENV)/.covey
	$(BIN)/covey train ppo CartPole-v1 --workers 2

test: $(VENV)/.covey-dev
	$(PYTEST) -m "not slow"

test-all: $(VENV)/.covey-dev
	$(PYTEST) $(TESTS)

test-simulators:
	$(MAKE) test-all $(SIMULATORS) TESTS="tests/envs --ignore=tests/envs/datasets"

lint: $(VENV)/.covey-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p covey
	$(BIN)/lint-imports
	$(BIN)/python docs/generate_reference.py --check

docs: $(VENV)/.covey-dev
	$(BIN)/python docs/generate_reference.py

bench: $(VENV)/.covey
	$(INSTALL) '.[atari,mujoco]'
	$(BIN)/python benchmarks/speed.py

setup: $(VENV)/.covey-dev

setup-simulators:
	$(MAKE) setup $(SIMULATORS)

# Outside this directory, where pyenv's python3 does not follow .python-version to a version that may be missing.
.venv-uv/bin/uv:
	cd / && python3 -m venv "$(CURDIR)/.venv-uv"
	.venv-uv/bin/pip install --quiet uv

$(VENV)/pyvenv.cfg: | $(UV)
	$(UV) venv --quiet --seed --python $(PYTHON) $(VENV)

$(VENV)/.covey: $(SOURCES) | $(VENV)/pyvenv.cfg $(UV)
	$(INSTALL) .
	touch $@

$(VENV)/.covey-dev: $(SOURCES) | $(VENV)/pyvenv.cfg $(UV)
	$(INSTALL) '.[$(EXTRAS)]'
	touch $@ $(VENV)/.covey
