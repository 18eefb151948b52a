PYTHON ?= python3
BIN := .venv/bin

.PHONY: install adapters-env demo test test-quick lint leaderboard gpu

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt constraints-torch.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --constraint constraints-torch.txt \
		--editable '.[dev]'
	touch $@

# adapters needs an older transformers, so the tests that load exports with it have their own
# environment. The .pth file lends it torch and everything else from .venv.
adapters-env: .venv-adapters/installed

SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

.venv-adapters/installed: .venv/installed
	$(BIN)/python -m venv --clear --without-pip .venv-adapters
	$(BIN)/python $(SITE_PACKAGES) > "$$(.venv-adapters/bin/python $(SITE_PACKAGES))/main.pth"
	.venv-adapters/bin/python -m pip install --no-warn-conflicts adapters==1.3.0 transformers==4.57.6
	touch $@

# Two of the four tasks. Without its warm-up, apex reuses sft's training on the first.
demo: install
	$(BIN)/cspbench run sft --stream demo --order 0,1
	$(BIN)/cspbench run apex --stream demo --order 0,1 --set warmup=none
	$(BIN)/cspbench compare

test: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test-quick: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal -m 'not slow'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

leaderboard: install
	$(BIN)/python tools/leaderboard.py $(FLAGS)

# Installs nothing: it runs this checkout with PYTHON if that is given, else with .venv if there
# is one, else with python3.
GPU_PYTHON := $(or $(if $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)),$(PYTHON))
GPU_SITE := $(CURDIR)/gpu-work/site

gpu:
	$(if $(MINUTES),,$(error Give a time limit, as in: make gpu MODEL=folder MINUTES=30))
	@$(GPU_PYTHON) tools/describe_package.py "$(GPU_SITE)"
	@PYTHONPATH="$(CURDIR):$(CURDIR)/methods:$(CURDIR)/streams:$(GPU_SITE)$${PYTHONPATH:+:$$PYTHONPATH}" \
		exec $(GPU_PYTHON) -u tools/gpu.py --minutes="$(MINUTES)" $(if $(MODEL),--model="$(MODEL)") \
		$(if $(FLAN),--flan="$(FLAN)") $(if $(DATA),--data="$(DATA)") \
		$(if $(ARCHIVE),--archive="$(ARCHIVE)") $(FLAGS)
