BIN := .venv/bin
UV := .tools/bin/uv
TRANSFORMER_ENGINE := .venv/transformer-engine
# Two tests at a time need about 12 GB. With less, run `make test JOBS=0`.
JOBS ?= 2
PYTEST := $(BIN)/pytest --numprocesses $(JOBS) --dist loadgroup

# Without bytecode, each of the many processes that the tests start would compile what it imports.
export UV_COMPILE_BYTECODE ?= 1
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-quick test-long test-all drill coverage lint image image-cpu

install: .venv/installed

# uv lives in a folder of ours, so that nothing is installed into the system's Python.
$(UV):
	python3 -m venv .tools
	.tools/bin/pip install --quiet uv

.venv/installed: pyproject.toml constraints.txt | $(UV)
	$(UV) venv --allow-existing .venv
	$(UV) pip install --python .venv --constraints constraints.txt --editable '.[dev]'
	touch $@

# For the tests alone, in a folder that is not on the path: without its compiled extension, nothing else can use it.
$(TRANSFORMER_ENGINE): .venv/installed
	$(UV) pip install --python .venv --constraints constraints.txt --no-deps --target $@ \
		transformer-engine transformer-engine-cu13 nvdlfw-inspect onnx onnx-ir onnxscript lazy-importer importlib-metadata zipp \
		fla-core
	touch $@

demo: install
	$(BIN)/megarl train recipes/cpu/demo.yaml run.dir=runs/demo-$$(date +%Y%m%d-%H%M%S)

test: $(TRANSFORMER_ENGINE)
	$(PYTEST)

test-quick: install
	$(PYTEST) -m 'not workers and not long and not slow'

test-long: $(TRANSFORMER_ENGINE)
	$(PYTEST) -m 'long and not slow'

test-all: $(TRANSFORMER_ENGINE)
	$(BIN)/pytest -m ''

drill: install
	$(BIN)/pytest -m slow --verbose -rP tests/e2e/test_drill.py

coverage: $(TRANSFORMER_ENGINE)
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest -m 'not slow'
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/hadolint docker/Dockerfile docker/Dockerfile.cpu
	$(BIN)/shellcheck .ci/run docker/*.sh docker/*.sbatch docker/install/*.sh

# The images, which CI does not build. BASE replaces the base image, such as by one from docker/base.sh.
BUILD ?= $(if $(shell docker info >/dev/null 2>&1 && echo yes),docker build,buildah build --layers)
IMAGE_BUILD = $(BUILD) $(if $(BASE),--build-arg BASE=$(BASE)) $(BUILD_ARGS)

image:
	$(IMAGE_BUILD) --file docker/Dockerfile --tag megarl .

image-cpu:
	$(IMAGE_BUILD) --file docker/Dockerfile.cpu --tag megarl-cpu .
