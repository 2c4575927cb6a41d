BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable
CREATE_VENV := PYTHON="$(PYTHON)" sh tools/create_venv.sh
BASE ?= HEAD
PAGE_TOOLS := tools/page/node_modules/.package-lock.json

.PHONY: example test lint page benchmark replay

example: .venv/installed
	$(BIN)/npuflow run

# The tests run in several processes, so each keeps to one BLAS thread. Many start further processes,
# which would compile the source again where PYTHONDONTWRITEBYTECODE is set.
test: .venv/installed-test $(PAGE_TOOLS)
	$(BIN)/python -m compileall -q flows tasks simulator data
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

lint: .venv/installed-lint $(PAGE_TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/basedpyright
	$(BIN)/lint-imports
	npm --prefix tools/page run --silent lint

page: $(PAGE_TOOLS)
	npm --prefix tools/page run --silent build

benchmark: .venv/installed-test
	$(BIN)/python benchmarks/run_all.py $(CORPUS)

replay: .venv/installed-test
	$(BIN)/python -m tools.replay $(BASE) $(ARGS)

$(PAGE_TOOLS): tools/page/package-lock.json
	npm --prefix tools/page ci --no-audit --no-fund
	@touch $@

.venv/installed: pyproject.toml constraints.txt .python-version
	@$(CREATE_VENV) product
	@echo "Installing npuflow into .venv; the first time takes a minute or two."
	$(INSTALL) .
	@touch $@

# The tests need the Python in .python-version, as ONNX Runtime has no build for a newer one yet.
.venv/installed-%: pyproject.toml constraints.txt .python-version
	@$(CREATE_VENV) tests
	@echo "Installing npuflow and its $* tools into .venv."
	$(INSTALL) '.[$*]'
	@touch $@
