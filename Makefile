# Front end to scripts/setup and CMake. docs/building.md has the details.

JOBS ?= $(shell nproc 2>/dev/null || getconf _NPROCESSORS_ONLN 2>/dev/null || echo 2)
PREFIX ?= /usr/local
ARCHS ?= .
PACKMUL_TOOLS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/packmul-tools
export JOBS CMAKE_ARGS PACKMUL_TOOLS
export CMAKE_GENERATOR ?= Ninja

# $(call build,FOLDER,OPTIONS[,TARGETS])
build = cmake -S . -B $(1) --log-level=WARNING -DPACKMUL_TOOLS="$(PACKMUL_TOOLS)" \
        $(2) $(CMAKE_ARGS) && \
        cmake --build $(1) -j $(JOBS) $(if $(3),--target $(3))
strict = -DPACKMUL_WERROR=ON -DPACKMUL_TESTS=ON
sanitized = -DPACKMUL_SANITIZE=ON -DCMAKE_BUILD_TYPE=Debug -DPACKMUL_TEST_RELEASE="$(CURDIR)/build/strict"

.PHONY: all demo test test-archs lint format install clean help
.NOTPARALLEL:

all: ## build the command, the libraries and the llama.cpp plug-in into build/
	@scripts/setup build
	@$(call build,build,,packmul_products)

demo: ## build, list the devices, and time the built-in cases on the best one
	@scripts/setup demo
	@$(MAKE) --no-print-directory all
	@scripts/setup nvrtc
	build/packmul devices
	build/packmul bench

ifeq ($(shell uname -s),Darwin)
# The linters' pinned versions, lavapipe and the emulators are Linux's. Here Metal itself runs.
test:
	@scripts/setup test
	@$(call build,build/sanitize,-DPACKMUL_TESTS=ON -DPACKMUL_SANITIZE=ON -DCMAKE_BUILD_TYPE=Debug)
	@ctest --test-dir build/sanitize -j $(JOBS) --output-on-failure --no-tests=error $(CTEST_ARGS)
	. build/sanitize/test-env.sh && build/sanitize/packmul check --device metal --quick
else
test: ## lint, then run the tests under ASan and UBSan (CTEST_ARGS='-L core' picks some)
	@scripts/setup test
	@$(MAKE) --no-print-directory lint
	@$(call build,build/sanitize,$(strict) $(sanitized))
	@ctest --test-dir build/sanitize -j $(JOBS) --output-on-failure --no-tests=error $(CTEST_ARGS)
endif

test-archs: ## run every model of llama.cpp's test-llama-archs with the plug-in (ARCHS=regex picks some)
	@scripts/setup test
	@$(call build,build/strict,$(strict),packmul_products lavapipe_specializer)
	. build/strict/test-env.sh && PACKMUL_TEST_ARCHITECTURES='$(ARCHS)' \
	    pytest -rs -p no:cacheprovider tests/plugin/test_architectures.py

lint: ## build a release with warnings as errors, and run the formatters' checks and the linters
	@scripts/setup lint
	@$(call build,build/strict,$(strict))
	@scripts/lint check build/strict

format: ## rewrite C and Python in the project's style
	@scripts/setup lint
	@scripts/lint format

install: all ## install into PREFIX (default /usr/local)
	cmake --install build --prefix "$(PREFIX)"

clean: ## remove build/; the installed tools in PACKMUL_TOOLS stay
	rm -rf build

help: ## show this list
	@sed -n 's/^\([a-z]*\):.*## /\1|/p' Makefile | awk -F'|' '{printf "make %-11s %s\n", $$1, $$2}'
