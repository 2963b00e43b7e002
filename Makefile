# docs/building.md describes the targets.
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
JOBS ?= $(shell nproc)
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/farspan
VENV := $(CACHE)/venv
PYTHON := $(VENV)/bin/python

# Checkouts share the environment and the compiler cache, but each runs its own code.
export PYTHONPATH := $(CURDIR)/python
export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_NOHASHDIR := 1
export RC_PARAMS ?= seed=1

# $(call compile,PRESET,TARGETS)
compile = @PYTHON="$(PYTHON)" JOBS=$(JOBS) scripts/compile.sh $(1) $(2)

.NOTPARALLEL:
.PHONY: deps build demo test test-cpp test-python

build: deps
	$(call compile,dev,_core)
	@scripts/link_checkout.sh "$(VENV)"

deps: deps-build
deps-%:
	@scripts/deps.sh "$(VENV)" $*

demo: build
	"$(VENV)/bin/farspan" needle "$(MODEL)" --length 8000

test: test-cpp test-python

test-cpp: deps
	$(call compile,dev,farspan_tests)
	build/dev/tests/farspan_tests --gtest_brief=1

test-python: build deps-test
	"$(PYTHON)" -m pytest -q
