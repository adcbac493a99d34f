# The everyday commands. Each installs the Debian or Ubuntu packages that it lacks.

CMAKE_FLAGS ?=
export CTEST_PARALLEL_LEVEL ?= $(shell getconf _NPROCESSORS_ONLN)
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell getconf _NPROCESSORS_ONLN)

.PHONY: demo command test lint format clean

demo: command
	build/release/bin/rowstow plan configs/examples/dlrm_dcnv2_offload.json

command:
	@scripts/install-packages build
	scripts/build release bin/rowstow $(CMAKE_FLAGS)

test:
	@scripts/install-packages build test
	scripts/build dev all $(CMAKE_FLAGS)
	ctest --test-dir build/dev --output-on-failure --no-tests=error

lint:
	.ci/lint

format:
	.ci/lint --fix

clean:
	rm -rf build
