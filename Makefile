# Each of these can be overridden, as in `make serve MODEL=model.gguf FLAGS='--port 8000'`.
PYTHON = python3
MODEL = ibm-granite/granite-3.1-1b-a400m-instruct
FLAGS = --quantize q8_0
# For `make trial`: a folder of wheels to use instead of the network, and the flags of `python -m benchmarks.trial`.
WHEELS =
TRIAL_FLAGS =
# For `make trial-wheels`: the Python of the machine with the card, and any further packages that it lacks.
WHEELS_PYTHON = 3.12
WHEELS_ALSO =

BIN = .venv/bin
PIP_INSTALL = $(BIN)/python -m pip install --disable-pip-version-check --constraint constraints.txt
INSTALLED = .venv/installed
INSTALLED_SLOW = .venv/installed-slow
# Folders are listed too, so that deleting a file counts as a change.
NATIVE_SOURCES := cpp_ext/CMakeLists.txt $(wildcard cpp_ext/*.cmake) $(shell find cpp_ext/src)
# The tests start hundreds of processes, and without cached bytecode each would compile the sources again.
PYTEST = env -u PYTHONDONTWRITEBYTECODE $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --durations 25
RUN_NATIVE = PATH="$(CURDIR)/$(BIN):$$PATH" tests/native/run

.PHONY: install serve test test-slow lint build-native-checks check-native check-tools trial trial-wheels

install: $(INSTALLED)

serve: install
	$(BIN)/ktserve run $(MODEL) $(FLAGS)

test: install
	$(PYTEST) -m 'not slow'

test-slow: $(INSTALLED_SLOW)
	$(PYTEST) -m slow

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	git ls-files -z '*.h' '*.cpp' | xargs -0 $(BIN)/clang-format --dry-run -Werror

build-native-checks: install
	$(RUN_NATIVE) --build-only

check-native: install
	$(RUN_NATIVE)

# It builds in a temporary folder, so it does not depend on `install`.
trial:
	$(CHECKED_PYTHON) -m benchmarks.trial $(if $(WHEELS),--wheels '$(WHEELS)') $(TRIAL_FLAGS)

trial-wheels:
	@test -n '$(WHEELS)' || { echo "name a folder: make trial-wheels WHEELS=wheels" >&2; exit 1; }
	$(CHECKED_PYTHON) -m pip download --quiet --disable-pip-version-check --dest '$(WHEELS)' --no-deps --only-binary :all: \
	  --python-version $(WHEELS_PYTHON) $(foreach glibc,2014 _2_17 _2_26 _2_28 _2_31,--platform manylinux$(glibc)_x86_64) \
	  --constraint constraints.txt --requirement benchmarks/trial/wheels.txt $(WHEELS_ALSO)

# The build tools live in the environment, where the constraints reach them and a rebuild is incremental.
$(INSTALLED): pyproject.toml constraints.txt $(NATIVE_SOURCES)
	@$(MAKE) --no-print-directory check-tools
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP_INSTALL) --quiet scikit-build-core nanobind cmake ninja
	@echo "Installing the packages and compiling the kernels, which takes a few minutes the first time."
	$(PIP_INSTALL) --no-build-isolation --editable '.[dev]'
	touch $@

$(INSTALLED_SLOW): $(INSTALLED)
	$(PIP_INSTALL) --quiet --no-build-isolation --editable '.[dev,cuda,slow]'
	touch $@

# An environment that exists keeps its own Python, whatever PYTHON says.
CHECKED_PYTHON = $(if $(wildcard $(BIN)/pip),$(BIN)/python,$(PYTHON))
require = $(1) >/dev/null 2>&1 || { echo "ktserve needs $(2)" >&2; exit 1; }
HAS_VERSION = $(CHECKED_PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))'
HAS_VENV = $(CHECKED_PYTHON) -c 'import ensurepip'
HAS_HEADERS = test -f "$$($(CHECKED_PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h"
HAS_COMPILER = echo 'consteval int probe() { return 0; }' | $${CXX:-c++} -std=c++20 -fsyntax-only -x c++ -

check-tools:
	@$(call require,$(HAS_VERSION),Python 3.11 or later and $(CHECKED_PYTHON) is not that: try make PYTHON=python3.11)
	@$(call require,$(HAS_VENV),Python's venv module: on Debian or Ubuntu install python3-venv)
	@$(call require,$(HAS_HEADERS),Python's C headers: on Debian or Ubuntu install python3-dev)
	@$(call require,$(HAS_COMPILER),a C++20 compiler: install g++ 12 or later or name one in CXX)
