PYTHON ?= python3
VENV ?= .venv
BENCH_VENV ?= $(VENV)-bench
COMPOSE ?= $(shell docker compose version > /dev/null 2>&1 && echo docker compose || echo docker-compose)
WORKERS ?= 1
export PYTHON

# Run a command with a virtual environment active. Tests and the demo start `patchkiln` by name.
activated = PATH="$(abspath $(1))/bin:$$PATH"
RUN = $(call activated,$(VENV))

.PHONY: help demo test test-extended test-branches test-forges test-git test-podman test-gvisor test-reports test-projects test-install test-upgrade chaos verdicts bench bench-overhead lint format venv gitea constraints images all-images up down engine-images
.NOTPARALLEL:

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z%-]+:.*## / { printf "  make %-14s %s\n", $$1, $$2 }' Makefile | sed 's/-%   /-NAME/'

demo: system-demo venv engine-images ## Land one batch and roll back another, through a real queue and sandbox
	@$(RUN) python examples/demo.py

test: system-test venv gitea engine-images ## Run the tests; PYTEST_ARGS adds options
	$(RUN) pytest -n 2 -m "not slow and not extended" $(PYTEST_ARGS)

test-extended: system-test venv gitea engine-images ## Run the tests that take several seconds each
	$(RUN) pytest -n 2 -m extended $(PYTEST_ARGS)

chaos: system-test venv engine-images ## Run the slow tests that kill workers and Redis
	$(RUN) pytest -m slow tests/chaos tests/checks $(PYTEST_ARGS)

test-forges: system-test venv gitea engine-images ## Run the slow tests of delivery to a real Gitea, some of which kill it
	$(RUN) pytest -m slow tests/forges $(PYTEST_ARGS)

verdicts: system-test venv images ## Run the slow test that compares verdicts on real projects with a new machine's
	$(RUN) pytest -m slow tests/verdicts $(PYTEST_ARGS)

test-branches: system-test venv gitea images ## Run the slow tests of forks, expiring branches and `patchkiln shell`
	$(RUN) pytest -m slow tests/pipeline tests/worker tests/cli $(PYTEST_ARGS)

test-git: system-test venv gitea images ## Run the slow tests on the oldest git that we support, and of random merges
	$(RUN) pytest -m slow tests/hosts tests/git $(PYTEST_ARGS)

test-podman: system-test venv images ## Run the tests of sandboxes and of `patchkiln run` on the Podman that DOCKER_HOST names
	$(RUN) pytest -m "not slow" -k "not bubblewrap" tests/cli/test_run.py \
		$(patsubst %,tests/sandbox/test_%.py,commands docker_lifecycle files isolation layers terminal) $(PYTEST_ARGS)

test-gvisor: system-test venv images ## Run the slow tests that need an engine with gVisor
	$(RUN) pytest -m slow tests/sandbox/test_gvisor.py $(PYTEST_ARGS)

test-reports: system-test venv image-go image-node image-rust ## Run the slow tests that read real runners' and linters' reports
	$(RUN) pytest -m slow tests/gate $(PYTEST_ARGS)

test-projects: system-test venv all-images ## Run the slow tests on other people's projects, which they fetch
	$(RUN) pytest -m slow tests/projects $(PYTEST_ARGS)

test-install: system-test venv images image-worker image-redis ## Run the slow tests of a wheel and of compose.yaml
	$(RUN) COMPOSE="$(COMPOSE)" pytest -m slow tests/docs $(PYTEST_ARGS)

test-upgrade: system-test venv engine-images ## Run the slow test that takes over from release 0.1.0, whose source is in OLD
	$(RUN) PATCHKILN_OLD_SOURCE="$(OLD)" pytest -m slow tests/upgrade $(PYTEST_ARGS)

bench: system-demo $(BENCH_VENV)/.installed images image-go image-rust ## Time real projects' checks against the peers; BENCH_ARGS adds options
	$(call activated,$(BENCH_VENV)) python -m benchmarks suites $(BENCH_ARGS)

bench-overhead: system-test $(BENCH_VENV)/.installed images ## Time what Patchkiln itself costs; BENCH_ARGS adds options
	$(call activated,$(BENCH_VENV)) python -m benchmarks overhead $(BENCH_ARGS)

lint: venv ## Check style, types and the layers of imports
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports

format: venv ## Format the code
	$(RUN) ruff check --fix-only .
	$(RUN) ruff format .

venv: $(VENV)/.installed ## Make the virtual environment

constraints: ## Bring constraints.txt in line with pyproject.toml; UPGRADE=1 takes the newest versions
	@scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && $(PYTHON) -m venv "$$scratch" && \
	"$$scratch/bin/pip" install --quiet --constraint images/python/tools.txt uv && \
	"$$scratch/bin/uv" pip compile pyproject.toml --all-extras --group dev --universal --python-version 3.11 --quiet \
		--no-annotate --custom-compile-command "make constraints" --output-file constraints.txt $(if $(UPGRADE),--upgrade)

images: system-images venv ## Build the base, python and proxy images, if they are out of date
	@$(RUN) patchkiln images build

image-%: system-images venv ## Build one image: node, go, rust, worker or redis
	@$(RUN) patchkiln images build $*

all-images: images image-node image-go image-rust image-worker image-redis ## Build every image

up: .env images image-worker image-redis ## Start Redis, the API and WORKERS workers with Compose
	@mkdir -p repos
	$(COMPOSE) up --detach --scale worker=$(WORKERS)
	@echo "Each repository in ./repos is served under its name. docs/images.md says how to make a token."

down: ## Stop them, and keep their data
	$(COMPOSE) down

.env:
	@umask 077 && password=$$($(PYTHON) -c 'import secrets; print(secrets.token_hex(24))') && \
	printf 'PATCHKILN_REDIS_PASSWORD=%s\nPATCHKILN_UID=%s\nPATCHKILN_GID=%s\n' $$password $$(id -u) $$(id -g) > $@

engine-images: venv
	@if docker version > /dev/null 2>&1; then $(RUN) patchkiln images build; \
	else echo "No Docker engine answers, so no images are built."; fi

gitea: venv
	@scripts/install-gitea $(abspath $(VENV))/gitea

system-%:
	@scripts/system-packages $*

$(VENV)/.installed: GROUP = dev
$(BENCH_VENV)/.installed: GROUP = bench
$(VENV)/.installed $(BENCH_VENV)/.installed: pyproject.toml constraints.txt
	@scripts/system-packages venv
	@scripts/make-venv $(@D) $(GROUP)
	@touch $@
