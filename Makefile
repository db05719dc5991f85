BIN := .venv/bin
UV := .tools/bin/uv

.PHONY: install demo test test-quick test-long test-all drill lint

install: .venv/installed

# uv lives in a folder of ours, so that nothing is installed into the system's Python.
$(UV):
	python3 -m venv .tools
	.tools/bin/pip install --quiet uv

.venv/installed: pyproject.toml constraints.txt | $(UV)
	$(UV) venv --allow-existing .venv
	$(UV) pip install --python .venv --compile-bytecode --constraints constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/megarl train recipes/cpu/demo.yaml run.dir=runs/demo-$$(date +%Y%m%d-%H%M%S)

test: install
	$(BIN)/pytest

test-quick: install
	$(BIN)/pytest tests/unit

test-long: install
	$(BIN)/pytest -m long

test-all: install
	$(BIN)/pytest -m ''

drill: install
	$(BIN)/pytest -m slow --verbose -rP tests/workers/test_drill.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/hadolint docker/Dockerfile docker/Dockerfile.cpu
	$(BIN)/shellcheck .ci/run docker/*.sh docker/*.sbatch docker/install/*.sh
