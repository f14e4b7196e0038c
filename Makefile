PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

export KEDRO_DISABLE_TELEMETRY := true
export MLFLOW_DISABLE_TELEMETRY := true

# Opens a browser once the server has had time to start.
browse = (sleep $(2); $(BIN)/python -m webbrowser -t "$(1)" >/dev/null 2>&1 </dev/null &); echo "Serving $(1)"

.PHONY: setup benchmark figures test mypy pytest mlflow viz lock

setup: $(INSTALLED)

$(INSTALLED): requirements.lock pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "evenband needs Python 3.11 or later. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -r requirements.lock
	$(BIN)/pip install --quiet --no-deps --editable .
	@# pip would compile on one core. Some libraries ship files for other versions of Python.
	$(BIN)/python -m compileall -qq -j0 -x /tests/ .venv/lib src || true
	touch $@

benchmark figures: setup
	$(BIN)/kedro run --pipeline=$@ $(ARGS)

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	@$(MAKE) --no-print-directory --jobs=2 mypy pytest

mypy: setup
	$(BIN)/mypy

# Reordering would leave the files with few, slow tests to the end, on one core.
pytest: setup
	$(BIN)/pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder -rs

mlflow: setup
	@[ ! -f data/mlflow.db ] || $(BIN)/evenband relocate || true
	@$(call browse,http://127.0.0.1:5000/#/experiments/1/runs?workflowType=machine_learning,10)
	MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false MLFLOW_MODEL_CATALOG_URI= \
	$(BIN)/mlflow ui --backend-store-uri sqlite:///data/mlflow.db --host 127.0.0.1 --workers 1

# `kedro viz run` asks PyPI for its latest version at each start, so this serves a static build.
viz: setup
	rm -rf build/api
	EVENBAND_LATEST_RUN=1 $(BIN)/kedro viz build --include-previews
	@$(call browse,http://127.0.0.1:4141,1)
	$(BIN)/python -m http.server 4141 --bind 127.0.0.1 --directory build

# Pins the newest versions that pyproject.toml allows. CUDA libraries vary by platform, so torch picks them.
lock:
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet torch==2.13.0 --editable '.[dask,dev,panels,peers,viz]'
	$(BIN)/pip freeze --exclude-editable | grep -Ev '^(nvidia-|cuda-|triton)' \
	| sed -E 's/\+cpu$$//; s/^(uvloop|gunicorn)==.*/&; sys_platform != "win32"/' > requirements.lock
