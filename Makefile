# The everyday commands. Each installs the Debian or Ubuntu packages that it lacks.

CMAKE_FLAGS ?=
export CTEST_PARALLEL_LEVEL ?= $(shell getconf _NPROCESSORS_ONLN)
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell getconf _NPROCESSORS_ONLN)

planner_benchmarks = $(addprefix benchmark-,ablation host-traffic limits misses native scale)
runtime_benchmarks = $(addprefix benchmark-,copy-schedule lookahead pruning step-time)

.PHONY: demo command test test-docs test-long test-pages test-torch test-torchrec gpu-kit lint format clean \
  $(planner_benchmarks) $(runtime_benchmarks) \
  $(addprefix benchmark-,cpu exchanges guards hashing kernel-counts planner profile \
    profile-accuracy profile-parquet profile-tail random-models sharders torch whatif)

demo: command
	build/release/bin/rowstow plan configs/examples/dlrm_dcnv2_offload.json
	build/release/bin/rowstow plan configs/examples/small_offload.json --output build/small.plan.json \
	  >/dev/null
	build/release/bin/rowstow run configs/examples/small_offload.json build/small.plan.json \
	  --warmup 100 --steps 100

command:
	@scripts/install-packages build
	scripts/build release bin/rowstow $(CMAKE_FLAGS)

with_package = -DROWSTOW_PYTHON=ON \
  -DPython_EXECUTABLE=$$(scripts/venv tests/python/requirements.txt)/bin/python
torchrec_requirements = benchmarks/planner/requirements.txt benchmarks/planner/requirements-no-deps.txt

test: TESTS = --label-exclude long
test-long: TESTS = --label-regex long
test test-long:
	@scripts/install-packages build test
	scripts/build dev all $(with_package) $(CMAKE_FLAGS)
	ctest --test-dir build/dev --output-on-failure --no-tests=error $(TESTS)

test-pages:
	@scripts/install-packages build test browser
	scripts/build dev bin/rowstow $(CMAKE_FLAGS)
	$$(scripts/venv tests/browser/requirements.txt)/bin/pytest -q -p no:cacheprovider tests/browser

test-docs test-torch test-torchrec: test-%:
	@scripts/install-packages build test
	scripts/build dev "bin/rowstow rowstow_python benchmark_step" $(with_package) $(CMAKE_FLAGS)
	PYTHONPATH=$(CURDIR)/build/dev/python \
	  $(call python_with,$(torchrec_requirements)) -B -m pytest tests/$*

gpu-kit:
	@scripts/install-packages build test
	scripts/gpu-kit/build $(or $(PYTHON),$$(scripts/gpu-kit/python)/bin/python) $(CMAKE_FLAGS)

lint:
	.ci/lint

format:
	.ci/lint --fix

# ARGS=--help lists a benchmark's options. PYTHON names an interpreter that has its requirements;
# without it they are installed, which for TorchRec takes several GB.
python_with = $(or $(PYTHON),$$(scripts/venv $(1))/bin/python)

benchmark-planner: command
	$(call python_with,$(torchrec_requirements)) benchmarks/planner/compare.py $(ARGS)

benchmark-random-models:
	@scripts/install-packages build test
	scripts/build dev rowstow_python $(with_package) $(CMAKE_FLAGS)
	PYTHONPATH=$(CURDIR)/build/dev/python \
	  $(call python_with,$(torchrec_requirements)) benchmarks/planner/random_models.py $(ARGS)

$(planner_benchmarks): benchmark-%: command
	@scripts/install-packages benchmarks
	$(call python_with,benchmarks/requirements.txt) benchmarks/planner/$(subst -,_,$*).py $(ARGS)

benchmark-whatif: command
	$(call python_with,benchmarks/requirements.txt) benchmarks/whatif/sweep.py $(ARGS)

benchmark-profile: SCRIPT = speed.py
benchmark-profile-accuracy: SCRIPT = accuracy.py
benchmark-profile-tail: SCRIPT = tail.py
benchmark-profile benchmark-profile-accuracy benchmark-profile-tail: command
	@scripts/install-packages benchmarks
	$(call python_with,benchmarks/profile/requirements.txt) benchmarks/profile/$(SCRIPT) $(ARGS)

benchmark-profile-parquet:
	@scripts/install-packages build test
	scripts/build dev "bin/rowstow rowstow_python" $(with_package) $(CMAKE_FLAGS)
	PYTHONPATH=$(CURDIR)/build/dev/python \
	  $(call python_with,tests/python/requirements.txt) benchmarks/profile/parquet.py $(ARGS)

step_library = build/dev/benchmarks/runtime/libbenchmark_step

benchmark-cpu:
	@scripts/install-packages build test
	scripts/build dev benchmark_step $(CMAKE_FLAGS)
	$(call python_with,benchmarks/runtime/requirements.txt) benchmarks/runtime/cpu_peers.py \
	  --library $(step_library).so $(ARGS)

benchmark-guards:
	@scripts/install-packages build test
	scripts/build dev "benchmark_step benchmark_step_unguarded" $(CMAKE_FLAGS)
	$(call python_with,benchmarks/runtime/requirements.txt) benchmarks/runtime/guards.py \
	  --library $(step_library).so --unguarded $(step_library)_unguarded.so $(ARGS)

benchmark-torch: SCRIPT = torch_step.py --torchrec --library $(step_library).so
benchmark-hashing: SCRIPT = hashing.py --library $(step_library).so
benchmark-sharders: SCRIPT = sharders.py
benchmark-exchanges: SCRIPT = exchanges.py
benchmark-torch benchmark-hashing benchmark-sharders benchmark-exchanges:
	@scripts/install-packages build test
	scripts/build dev "rowstow_python benchmark_step" $(with_package) $(CMAKE_FLAGS)
	PYTHONPATH=$(CURDIR)/build/dev/python \
	  $(call python_with,$(torchrec_requirements)) benchmarks/runtime/$(SCRIPT) $(ARGS)

benchmark-kernel-counts:
	@scripts/install-packages build test
	scripts/build dev benchmark_kernel_counts $(CMAKE_FLAGS)
	benchmarks/runtime/registers; status=$$?; echo; \
	  build/dev/bin/benchmark_kernel_counts $(ARGS) && exit $$status

$(runtime_benchmarks):
	@scripts/install-packages build test
	scripts/build dev $(subst -,_,$@) $(CMAKE_FLAGS)
	build/dev/bin/$(subst -,_,$@)

clean:
	rm -rf build
