# A version or an interpreter. uv finds it, or else downloads it.
PYTHON ?= $(shell cat .python-version)
UV := $(or $(shell command -v uv),$(CURDIR)/.uv/bin/uv)
INSTALL = "$(UV)" pip install --python .venv --compile-bytecode --constraint constraints.txt
# PyPI's PyTorch for Linux brings gigabytes of CUDA. Empty: take it from there all the same.
TORCH_INDEX ?= $(if $(shell command -v nvidia-smi),,https://download.pytorch.org/whl/cpu)
# Most of a test's time is spent importing, on one core.
PYTEST = OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses 2 --dist worksteal
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: repro test test-all lint peers

# dvc.lock differs between machines and DVC refuses one that git ignores, so it waits in work/.
repro: .venv/installed
	@test -f dvc.lock || test ! -f work/dvc.lock || mv work/dvc.lock .
	.venv/bin/dvc repro
	@test -n "$$(git ls-files dvc.lock)" || mv dvc.lock work/

test: .venv/installed
	$(PYTEST) -m "not full" $(TEST_OPTIONS)

# Also the tests that need a browser, Node, servers, downloads or real data.
test-all: .venv/installed-full
	$(PYTEST) $(TEST_OPTIONS)

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

peers: .venv/installed
	"$(UV)" venv --allow-existing --python .venv benchmarks/.peers
	"$(UV)" pip install --python benchmarks/.peers --compile-bytecode -r benchmarks/peers/requirements.txt
	"$(UV)" venv --allow-existing --python 3.12 benchmarks/.peers/autogluon  # it needs older libraries
	"$(UV)" pip install --python benchmarks/.peers/autogluon --compile-bytecode autogluon.multimodal

# Any Python can install uv. It runs outside the checkout, where pyenv ignores .python-version.
.venv/installed: pyproject.toml constraints.txt .python-version
	@test -x "$(UV)" || (cd / && python3 -m venv "$(CURDIR)/.uv" && "$(CURDIR)/.uv/bin/pip" install --quiet uv) || \
	  { echo "Error: uv is missing, and python3 could not install it. Install uv, or python3 with venv." >&2; exit 1; }
	@"$(UV)" venv --quiet --seed --allow-existing --python "$(PYTHON)" .venv || \
	  { echo "Error: convline needs Python $$(cat .python-version), which was not found and could not be downloaded. Install it, or run make with PYTHON=/path/to/python." >&2; exit 1; }
	@test -z "$(TORCH_INDEX)" || UV_HTTP_RETRIES=0 $(INSTALL) --no-deps --index-url $(TORCH_INDEX) torch torchvision || \
	  echo "Installing PyTorch from the default index instead."
	$(INSTALL) --editable ".[dev]"
	touch $@

.venv/installed-full: .venv/installed
	$(INSTALL) "dvc[s3]" boto3 "psycopg[binary]"
	touch $@
