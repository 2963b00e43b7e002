# docs/building.md describes the targets.
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
JOBS ?= $(shell nproc)
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/farspan
VENV := $(CACHE)/venv
PYTHON := $(VENV)/bin/python

# Checkouts share the environment and the compiler cache, but each runs its own code.
export PYTHONPATH := $(CURDIR)/python
export RC_PARAMS ?= seed=1

# Ubuntu 22.04's default compiler is too old.
ifeq ($(origin CXX) $(shell grep -s UBUNTU_CODENAME /etc/os-release),default UBUNTU_CODENAME=jammy)
export CXX := g++-12
endif

# $(call compile,PRESET,TARGETS)
compile = @PYTHON="$(PYTHON)" JOBS=$(JOBS) scripts/compile.sh $(1) $(2)
# $(call on_arm,PROCESSOR,TESTS)
on_arm = qemu-aarch64 -cpu $(1) build/aarch64/tests/farspan_tests --gtest_brief=1 --gtest_filter='$(2)'
# A filter that matches no test passes, so this checks that an instruction set is detected at all.
arm_has = qemu-aarch64 -cpu $(1) build/aarch64/tests/farspan_tests --gtest_list_tests | grep -c /$(2)_
FIND_CPP := find include src python tests bench examples '(' -name '*.cpp' -o -name '*.cu' -o -name '*.h' ')'
# A model runs 10 to 40 times slower under a sanitizer, so test-sanitized leaves these long contexts to test-cpp.
LONG_TIERS := *OffloadOfEach.*:Tiers/Snapshots.*:*.StaysUnder*:*.RefusesAtOnce*:*.LeavesNo*/V*:*.TheCap*/V*
LONG_TIERS := $(LONG_TIERS):*.EachPatch*:*MassAdds*/V32:*HeldNan*/V32:*Faults.*/V*:*Faults.*/Qwen3:*DenseTraffic.*
LONG_TIERS := $(LONG_TIERS):*.TwoProcesses*:*.GoesOnAfterAnInterrupt*/V*:*.WithoutRoom*/V*
# ArithmeticVersion still runs these formats, and PackedWindows.MatchTheReference these instruction sets.
LONG_MODELS := */SameBits.*/experts:*/SameBits.*float32:*/SameBits.*/v3:*/SameBits.*/v32:*/SameBits.*/v4
LONG_KERNELS := *PackedWindows.HaveTheBits*/baseline*:*PackedWindows.HaveTheBits*/avx512*
SLOW_SUITES := Tiers/*:Models/*:Ranks.*:ArithmeticVersion.*
# Where an instruction set rounds as another does, these compare their bits, on the inputs that strain its sums.
KINDRED := *RoundsAlike/@_int*:*RoundAlike/@_int16:*Overflow*/@_int*:Cpu/Blocks.TheLargest*/@_int16
KINDRED := $(KINDRED):*UnusedMemory*/@_int*:*EveryCode*/@_int16:*LongRowsAndScalesFarApart*/@_int16
STAND_IN_SAMPLE := StandIn.*:ArithmeticVersion.*:*/avx512_*:$(subst @,avx*,$(KINDRED))-*PackedWindows.HaveTheBits*
RACING_TIERS := *.ServesMany*:*.ALivePage*/Qwen3:*.TwoProcesses*/Qwen3:*FullDisk*/Qwen3:*.ClearingSpares*

.PHONY: build build-simulated deps demo test test-quick test-cpp test-python test-sanitized test-threads test-arm \
        test-stand-in test-emulated test-cuda lint lint-style lint-tidy format bench clean

build: deps
	$(call compile,dev,_core)
	@scripts/link_checkout.sh "$(VENV)"
	@"$(PYTHON)" -m compileall -q python/farspan

# With PYTHONPATH=build/dev/simulated, device="cuda" is the simulator. Needs no nvcc.
build-simulated: deps
	$(call compile,dev,_core_simulated)

deps: deps-build
# The other groups need the virtual environment that this one makes.
deps-documents deps-test deps-lint deps-bench deps-emulated: deps-build
deps-%:
	@scripts/deps.sh "$(VENV)" $*

demo: build deps-documents
	"$(VENV)/bin/farspan" needle "$(MODEL)" --length 8000

test: test-cpp test-python

test-quick: build deps-test
	$(call compile,dev,farspan_tests)
	build/dev/tests/farspan_tests --gtest_brief=1 --gtest_filter='-$(SLOW_SUITES)'
	"$(PYTHON)" -m pytest -q -m 'not slow'

test-cpp: deps
	$(call compile,dev,all)
	build/dev/tests/farspan_tests --gtest_brief=1

test-python: build deps-test
	"$(PYTHON)" -m pytest -q

test-sanitized: deps
	$(call compile,sanitize,farspan_tests)
	build/sanitize/tests/farspan_tests --gtest_brief=1 --gtest_filter='-$(LONG_TIERS):$(LONG_MODELS):$(LONG_KERNELS)'

# GCC 12's ThreadSanitizer cannot start with all of a recent kernel's address randomisation.
test-threads: deps
	$(call compile,threads,farspan_tests)
	setarch -R build/threads/tests/farspan_tests --gtest_brief=1 --gtest_filter='ThreadPool.*:StepLoop.*:$(RACING_TIERS)'

test-arm: deps deps-emulated
	$(call compile,aarch64,farspan_tests)
	$(call on_arm,cortex-a53,*/neon_*)
	$(call arm_has,neoverse-n1,neondot)
	$(call arm_has,max,neoni8mm)
	$(call on_arm,neoverse-n1,$(subst @,neondot,$(KINDRED)))
	$(call on_arm,max,ArithmeticVersion.*:$(subst @,neoni8mm,$(KINDRED)))

test-stand-in: deps
	$(call compile,dev,farspan_stand_in_tests)
	scripts/check_vex.sh build/dev/CMakeFiles/farspan_objects.dir/src/backends/cpu/isa/avxvnni.cpp.o
	build/dev/tests/farspan_stand_in_tests --gtest_brief=1 --gtest_filter='$(STAND_IN_SAMPLE)'

test-emulated: deps deps-emulated
	$(call compile,dev,farspan_tests)
	qemu-x86_64 -cpu Haswell,-pcid,-x2apic,-tsc-deadline,-hle,-invpcid,-rtm build/dev/tests/farspan_tests --gtest_brief=1
	qemu-x86_64 -cpu qemu64,-sse3 build/dev/tests/farspan_tests --gtest_brief=1
	$(call compile,aarch64,farspan_tests)
	$(call on_arm,max,*)
	$(call compile,dev,farspan_stand_in_tests)
	build/dev/tests/farspan_stand_in_tests --gtest_brief=1

# Needs nvcc, and no GPU. The simulator runs on one thread, so only ctest gains from more cores.
test-cuda: build-simulated deps-test
	$(call compile,cuda,farspan_cuda_tests farspan_gpu_tests farspan-worker)
	PYTHON="$(PYTHON)" JOBS=1 scripts/gpu-check --simulator models
	ctest --test-dir build/cuda/tests/backends/cuda --output-on-failure --no-tests=error --parallel $(JOBS)

lint: lint-style lint-tidy test-sanitized

lint-style: deps deps-lint
	$(FIND_CPP) -exec clang-format --dry-run --Werror {} +
	"$(PYTHON)" -m ruff format --check
	"$(PYTHON)" -m ruff check
	flock "$(CACHE)/mypy.lock" "$(PYTHON)" -m mypy --cache-dir "$(CACHE)/mypy"
	"$(PYTHON)" scripts/check_includes.py

lint-tidy: deps deps-lint
	$(call compile,dev,build.ninja)
	"$(PYTHON)" scripts/tidy.py --jobs $(JOBS) --cache "$(CACHE)/tidy" build/dev

format: deps deps-lint
	$(FIND_CPP) -exec clang-format -i {} +
	"$(PYTHON)" -m ruff check --select I --fix
	"$(PYTHON)" -m ruff format

bench: build deps-bench
	$(call compile,dev,bench/all)
	@"$(PYTHON)" -m bench $(ARGS)

clean:
	rm -rf build python/farspan/*.so python/farspan/farspan-worker
