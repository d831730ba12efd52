# Each target first installs what it lacks: see tools/setup.sh. Set PYTHON to use an environment of your own, and ARGS
# to pass options to the benchmark, the check of models, the demonstration or pytest.
BUILD ?= build
PREFIX ?= /usr/local
JOBS ?= $(shell nproc)
VENV_PYTHON := .venv/bin/python
PYTHON ?= $(VENV_PYTHON)

SETUP := tools/setup.sh
comma := ,
python_packages = $(if $(filter $(VENV_PYTHON),$(PYTHON)),$(SETUP) python $(1))
# The tests of what cannot be set up are skipped, but in CI that is a failure.
if_possible = $(SETUP) $(1)$(if $(FERRULE_CI),, || true)
# The system's Python if it has these modules, so that a machine with no network needs no more; else the usual one.
python_having = $(if $(filter file,$(origin PYTHON)),$(shell python3 -c 'import $(1)' 2>/dev/null && echo python3 || echo $(PYTHON)),$(PYTHON))
configure = cmake -S . -B $(1) -G Ninja --log-level=WARNING $(2) $(CMAKE_FLAGS)
SOURCES = $(shell find include src tests examples integrations -name '*.[ch]' -o -name '*.cuh' -o -name '*.cpp')
# The ONNX Runtime provider is compiled only where its headers are.
COMPILED = $(filter-out $(if $(ONNXRUNTIME_ROOT)$(wildcard .venv/onnxruntime),,integrations/onnxruntime/%),$(SOURCES))
# The C++ library is compiled, and linted, as one file.
ALL_CXX = $(BUILD)/CMakeFiles/nvinfer_10.dir/Unity/unity_0_cxx.cxx

.PHONY: all onnxruntime triton tensorrt wheel everything test cluster-test sanitize race fuzz coverage gpu-test bench models demo lint format install clean

all:
	@$(SETUP) build
	@test -f $(BUILD)/build.ninja || $(call configure,$(BUILD),-DFERRULE_TESTS=OFF)
	@$(SETUP) nvrtc-if-gpu $(BUILD)
	cmake --build $(BUILD) -j $(JOBS) --target ferrule_cli

onnxruntime: all
	@$(SETUP) onnxruntime
	@$(call configure,$(BUILD))
	cmake --build $(BUILD) -j $(JOBS) --target ferrule_onnxruntime

triton: all
	cmake --build $(BUILD) -j $(JOBS) --target triton_ferrule

tensorrt: all
	@$(SETUP) c++
	@$(call configure,$(BUILD))
	cmake --build $(BUILD) -j $(JOBS) --target tensorrt_folders

# A manylinux wheel in dist, with the ONNX Runtime provider.
wheel:
	@$(SETUP) build
	@$(SETUP) onnxruntime
	@$(call python_packages,wheel)
	tools/build_wheel.sh $(PYTHON) dist

# The product, its examples, its tests and the stand-in driver.
everything:
	@$(SETUP) test
	@$(call if_possible,onnxruntime)
	@$(call configure,$(BUILD),-DFERRULE_TESTS=ON -DFERRULE_WERROR=ON)
	cmake --build $(BUILD) -j $(JOBS)

test: everything
	@$(call if_possible,browser)
	@$(SETUP) nvrtc $(BUILD)
	@$(call python_packages,test)
	@$(call python_packages,serving)
	@$(call python_packages,torch)
	@$(call if_possible,tritonserver)
	ctest --test-dir $(BUILD) -j $(JOBS) --output-on-failure --no-tests=error
	FERRULE_BUILD=$(BUILD) $(PYTHON) -m pytest -q -n $(JOBS) $(ARGS)

# Kills a replica under load, on a Ray cluster of two nodes.
cluster-test: all
	@$(call python_packages,serving)
	FERRULE_CLUSTER_TEST=1 FERRULE_BUILD=$(BUILD) $(PYTHON) -m pytest -q -rsP tests/python/test_ray.py -k two_nodes $(ARGS)

# The tests again, under AddressSanitizer and UBSan, which then also watch the kernels that the stand-in runs.
# GCC 12's runtime can misread the thread-local storage of a library that dlopen loaded, and crash in its leak check.
sanitize: asan_tls := intercept_tls_get_addr=0
sanitize:
	@$(SETUP) test
	@$(call python_packages,test)
	@$(call configure,$(BUILD)-asan,-DFERRULE_SANITIZE=address$(comma)undefined -DCMAKE_BUILD_TYPE=Debug -DCMAKE_C_FLAGS_DEBUG=-Og)
	cmake --build $(BUILD)-asan -j $(JOBS)
	ASAN_OPTIONS=$(asan_tls) ctest --test-dir $(BUILD)-asan -j $(JOBS) --output-on-failure --no-tests=error
	ASAN_OPTIONS=exitcode=99:$(asan_tls) UBSAN_OPTIONS=exitcode=99 FERRULE_BUILD=$(BUILD)-asan \
	  $(PYTHON) -m pytest -q -n $(JOBS) -m 'not slow' $(ARGS)

# The tests of threads, under ThreadSanitizer. It cannot cope with the wide address randomisation of recent kernels.
race:
	@$(SETUP) test
	@$(call python_packages,test)
	@$(call configure,$(BUILD)-tsan,-DFERRULE_SANITIZE=thread -DCMAKE_BUILD_TYPE=Debug -DCMAKE_C_FLAGS_DEBUG=-O0)
	cmake --build $(BUILD)-tsan -j $(JOBS) --target ferrule_cli ferrule_stress standin
	FERRULE_BUILD=$(BUILD)-tsan $$(setarch -R true 2>/dev/null && echo setarch -R) \
	  $(PYTHON) -m pytest -q -n $(JOBS) tests/python/test_threads.py $(ARGS)

# libFuzzer on each reader for SECONDS, under the sanitizers. It needs Clang. Findings are saved in the build folder.
SECONDS ?= 60
fuzz:
	@$(SETUP) fuzz
	@$(call python_packages,test)
	@$(call configure,$(BUILD)-fuzz,-DCMAKE_C_COMPILER=clang -DCMAKE_C_FLAGS=-fsanitize=fuzzer-no-link \
	  -DFERRULE_SANITIZE=address$(comma)undefined -DFERRULE_FUZZ_SECONDS=$(SECONDS))
	cmake --build $(BUILD)-fuzz -j $(JOBS) --target fuzzers
	$(PYTHON) tests/fuzz/operator_seeds.py $(BUILD)-fuzz/corpus/model
	ctest --test-dir $(BUILD)-fuzz -j $(JOBS) -R '^fuzz_' --output-on-failure --timeout 0

# The share of the host code's lines that the tests run. Those marked slow are left out.
coverage:
	@$(SETUP) test
	@$(call python_packages,coverage)
	@$(call configure,$(BUILD)-coverage,-DFERRULE_COVERAGE=ON -DCMAKE_BUILD_TYPE=Debug -DCMAKE_C_FLAGS_DEBUG=-Og)
	cmake --build $(BUILD)-coverage -j $(JOBS)
	@find $(BUILD)-coverage -name '*.gcda' -delete
	ctest --test-dir $(BUILD)-coverage -j $(JOBS) --output-on-failure --no-tests=error
	FERRULE_BUILD=$(BUILD)-coverage $(PYTHON) -m pytest -q -n $(JOBS) -m 'not slow' $(ARGS)
	$(PYTHON) -m gcovr $(BUILD)-coverage -j $(JOBS) --filter src/ --merge-lines --gcov-suspicious-hits-threshold 0 \
	  --txt $(BUILD)-coverage/lines.txt --txt-summary --fail-under-line 90

gpu-test: override PYTHON := $(if $(filter gpu-test,$(MAKECMDGOALS)),$(call python_having,pytest$(comma)hypothesis$(comma)onnx$(comma)onnxruntime$(comma)PIL))
gpu-test: all
	@$(call python_packages,test)
	cmake --build $(BUILD) -j $(JOBS) --target ferrule_stress
	FERRULE_BUILD=$(BUILD) tools/gpu_test.sh $(PYTHON) $(ARGS)

bench: override PYTHON := $(if $(filter bench,$(MAKECMDGOALS)),$(call python_having,torchvision$(comma)transformers$(comma)onnx))
bench: all
	@$(call python_packages,bench)
	$(PYTHON) bench/compare.py --ferrule $(BUILD)/ferrule $(ARGS)

# Published models, built with no flags and compared with ONNX Runtime: see docs/models.md.
models: all
	@$(SETUP) nvrtc $(BUILD)
	@$(call python_packages,models)
	$(PYTHON) tools/check_published.py --ferrule $(BUILD)/ferrule --keep $(BUILD)/models $(ARGS)

demo: all
	@$(call python_packages,demo)
	$(PYTHON) tools/demo.py $(ARGS)

lint:
	@$(SETUP) lint
	@$(call python_packages,lint)
	@$(call configure,$(BUILD),-DFERRULE_TESTS=ON)
	@echo clang-format; clang-format-14 --dry-run --Werror $(SOURCES)
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m ruff check .
	$(PYTHON) -m mypy
	$(PYTHON) tools/check_includes.py
	shellcheck .ci/run tools/*.sh
	@echo clang-tidy; echo $(ALL_CXX) $(filter %.c,$(COMPILED)) | \
	  xargs -n 1 -P $(JOBS) clang-tidy-14 -p $(BUILD) --quiet --extra-arg=-fno-caret-diagnostics

format:
	@$(SETUP) lint
	@$(call python_packages,lint)
	@clang-format-14 -i $(SOURCES)
	$(PYTHON) -m ruff format .

install: tensorrt
	cmake --install $(BUILD) --prefix $(PREFIX)
	@if [ -z "$(DESTDIR)" ] && [ "$$(id -u)" = 0 ]; then ldconfig; fi

clean:
	rm -rf $(BUILD) $(BUILD)-asan $(BUILD)-tsan $(BUILD)-fuzz $(BUILD)-coverage
