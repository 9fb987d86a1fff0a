PYTHON ?= python$(shell cat .python-version)
PORT ?= 9092
TESTS ?= tests
BIN := .venv/bin
PIP_INSTALL := $(BIN)/pip install -q $(PIP_OPTIONS) -c constraints.txt
# A third worker uses the time in which Kafka tests wait.
PYTEST := $(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder
PACKAGES := $(patsubst %/py.typed,%,$(wildcard */py.typed))

.PHONY: demo install install-dev test test-unit coverage lint docs broker

install: .venv/installed-runtime

install-dev: .venv/installed-dev $(PACKAGES:%=.venv/mypy_path/bidreplay/%)

demo: install
	$(BIN)/bidreplay demo

test: install-dev
	$(PYTEST) $(TESTS)

test-unit: install-dev
	$(PYTEST) tests/unit

coverage: install-dev
	$(PYTEST) --cov --cov-report=term --cov-report=html $(TESTS)

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports

docs: install-dev
	$(BIN)/python scripts/generate_api_reference.py > docs/api.md.tmp
	mv docs/api.md.tmp docs/api.md

broker: | $(BIN)/pip
	$(BIN)/python broker/local_broker.py --port $(PORT)

$(BIN)/pip:
	scripts/create_venv.sh '$(PYTHON)'

.venv/installed-runtime: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP_INSTALL) -e .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP_INSTALL) -e '.[dev]'
	touch $@ .venv/installed-runtime

# mypy cannot follow the import hook of an editable install, so it finds the packages through these links.
.venv/mypy_path/bidreplay/%: | $(BIN)/pip
	mkdir -p $(@D)
	ln -sfn ../../../$* $@
