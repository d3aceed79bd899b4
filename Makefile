# make            the library, the warpbell command, warpbell-moe-bench and the examples, in $(BUILD)
# make setup      installs missing distribution packages (Debian, Ubuntu)
# make run        ping-pong over both routes
# make install    into PREFIX (/usr/local), below DESTDIR; also BINDIR, LIBDIR and INCLUDEDIR
# make uninstall  with the same variables
# make dist       the source archive, $(BUILD)/warpbell-VERSION.tar.gz
# make test       the test suites; those that need a GPU skip without one
# make test-quick  the short ones, in under a minute
# make test-hardware  the conformance suite on this host's ConnectX adapters
# make bench      the benchmarks, beside GPUNetIO and NVSHMEM (GPU)
# make check-footprint  the registers and stack of a put with signal
# make check-ptx  the scope of each fence, and non-coherent loads
# make check-soft-roce  the verbs and fabric engines on the kernel's soft-RoCE, in an emulated guest
# make check-compilers  the device layer under NVRTC, and for sm_100
# make check-install  ping-pong against an install from the archive; CHECK_INSTALL_CUDA=1 uses nvcc
# make test-python  the Python tests and MoE examples, under torchrun
# make check-frameworks  the DeepEP adapters of vLLM, SGLang, Megatron-Core and torchtitan
# make check-wheel  two ranks from a wheel and from `pip install git+file://`
# make check-memcheck  the GPU tests and examples under compute-sanitizer
# make check-model  the Spin models of the queue, the MoE rings and a regroup
# make fuzz       the libFuzzer targets, FUZZ_SECONDS each
# make lint       the direction of includes, clang-format and clang-tidy
# make lint-python  ruff and mypy
#
# CUDA=0 builds for CPU ranks alone. CUDA_ARCHS="80 90" names the GPUs to compile for.
# LIBFABRIC=0 leaves out the fabric engine, as the lack of its headers does.
# CLANG= leaves out the bitcode for Triton, as the lack of clang does.
# NVTX=0 leaves out the profiler ranges, as the lack of a toolkit does.
# SANITIZE=address,undefined or SANITIZE=thread instruments a CUDA=0 build.
# QUICK_TEST_KERNELS=1 hardly optimises the tests' kernels, for a machine with no GPU to run them.

BUILD ?= build
NVCC ?= $(or $(shell command -v nvcc),$(wildcard $(CUDA_HOME)/bin/nvcc),$(wildcard /usr/local/cuda/bin/nvcc))
CUDA ?= $(if $(NVCC),1,0)
CUDA_ARCHS ?= 80 90 $(filter 100 120,$(subst sm_,,$(if $(NVCC),$(shell $(NVCC) --list-gpu-code 2>/dev/null))))
CUDA_ARCHS := $(CUDA_ARCHS)
HAS_LIBFABRIC := $(shell $(CC) $(CPPFLAGS) -E -include rdma/fabric.h -xc /dev/null >/dev/null 2>&1 && echo 1)
LIBFABRIC ?= $(if $(HAS_LIBFABRIC)$(filter setup,$(MAKECMDGOALS)),1,0)
CFLAGS ?= -O2 -g

ifeq ($(filter -j%,$(MAKEFLAGS))$(MAKELEVEL),0)
MAKEFLAGS += -j$(shell nproc)
endif
MAKEFLAGS += --no-builtin-rules --no-print-directory
.DELETE_ON_ERROR:
.SECONDARY:

WARNINGS := -Wall -Wextra -Wshadow -Wformat-security -Wno-format-truncation $(if $(WERROR),-Werror)
SANITIZER := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all -fno-omit-frame-pointer)
PUBLIC := -I$(BUILD)/include
PRIVATE := -D_GNU_SOURCE -iquote host -iquote test -iquote lib/moe
WITH_LIBFABRIC := $(if $(filter 1,$(LIBFABRIC)),-DWB_LIBFABRIC)
PRIVATE += $(WITH_LIBFABRIC)
C_FLAGS = -std=c11 -pthread -fPIC -fvisibility=hidden $(WARNINGS) $(SANITIZER) $(CPPFLAGS) $(CFLAGS)
LINK = $(CC) -pthread $(SANITIZER) $(LDFLAGS)
RPATH := -Wl,-rpath,'$$ORIGIN/../lib'
SYSTEM_LIBS := -lnettle -lnuma -ldl

ifeq ($(CUDA),1)
ifeq ($(NVCC),)
$(error CUDA=1, but there is no nvcc: put it on PATH, or set NVCC or CUDA_HOME)
endif
TOOLKIT := $(abspath $(dir $(realpath $(shell command -v $(NVCC))))..)
PRIVATE += -DWB_CUDA $(if $(filter /usr,$(TOOLKIT)),,-isystem $(TOOLKIT)/include)
GENCODE := $(foreach arch,$(CUDA_ARCHS),-gencode arch=compute_$(arch),code=sm_$(arch)) \
           -gencode arch=compute_$(lastword $(CUDA_ARCHS)),code=compute_$(lastword $(CUDA_ARCHS))
NVCC_OPTIMISE := -O3
NVCC_FLAGS = $(NVCC_OPTIMISE) $(GENCODE) -Xcompiler -fPIC,-fvisibility=hidden,-Wall,-Wextra \
             $(if $(WERROR),-Werror all-warnings)
COMPILE_CU = $(NVCC) $(NVCC_FLAGS)
ifeq ($(QUICK_TEST_KERNELS),1)
TEST_NVCC_OPTIMISE := -O1 $(if $(shell $(NVCC) --help | grep -e --Ofast-compile),--Ofast-compile max)
else
TEST_NVCC_OPTIMISE := $(NVCC_OPTIMISE)
endif
CUDART := -L$(TOOLKIT)/lib64 -L$(TOOLKIT)/lib -lcudart_static -lstdc++ -lrt
else
# The .cu files that CPU ranks need are written in the common subset of C and CUDA.
COMPILE_CU = $(CC) -x c $(C_FLAGS)
endif

NVTX ?= $(if $(and $(TOOLKIT),$(wildcard $(TOOLKIT)/include/nvtx3/nvToolsExt.h)),1,0)
PRIVATE += $(if $(filter 1,$(NVTX)),-DWB_NVTX)

objects = $(patsubst %,$(BUILD)/obj/%.o,$(1))

HEADERS := $(patsubst include/%,$(BUILD)/include/%,$(wildcard include/*.h include/warpbell/*.h)) \
           $(patsubst device/%,$(BUILD)/include/warpbell/%,$(wildcard device/*.h device/impl/*.h))
CLI_SOURCES := $(wildcard host/cli/*.c host/cli/*.cu)
HELPER_SOURCES := $(wildcard host/helper/*.c)
UNBUILT := $(if $(filter 1,$(LIBFABRIC)),%/fabric/absent.c,$(filter-out %/absent.c,$(wildcard host/engine/fabric/*.c)))
LIB_SOURCES := $(filter-out $(CLI_SOURCES) $(HELPER_SOURCES) $(UNBUILT),$(wildcard host/*/*.c host/*/*.cu host/*/*/*.c host/*/*/*.cu))
EXAMPLES := $(patsubst examples/%.cu,$(BUILD)/bin/%,$(wildcard examples/*.cu))
SHARED := $(BUILD)/lib/libwarpbell.so
STATIC := $(BUILD)/lib/libwarpbell.a
MOE_OBJECTS := $(call objects,$(wildcard lib/moe/*.c lib/moe/*.cu))
MOE_SHARED := $(BUILD)/lib/libwarpbell_moe.so
MOE_STATIC := $(BUILD)/lib/libwarpbell_moe.a
COMMANDS := $(BUILD)/bin/warpbell $(BUILD)/bin/warpbell-moe-bench

.PHONY: all setup run check-layers lint format clean FORCE

all: $(HEADERS) $(SHARED) $(STATIC) $(MOE_SHARED) $(MOE_STATIC) $(COMMANDS) $(EXAMPLES)
ifneq ($(CUDA),1)
	@echo "Built without a CUDA toolkit: CPU ranks only."
endif

# In `make setup run`, nothing is built before the packages are there.
AFTER_SETUP := $(filter setup,$(MAKECMDGOALS))

setup:
	@sh .ci/install-packages build-essential libibverbs-dev ibverbs-providers libnuma-dev libcmocka-dev libfabric-dev iproute2 \
	    nettle-dev $(EXTRA_PACKAGES)

# Rewritten only when the flags change, so that a change of flags rebuilds.
$(BUILD)/flags: FORCE | $(AFTER_SETUP)
	@mkdir -p $(@D)
	@flags='$(CC) $(C_FLAGS) $(PRIVATE) $(COMPILE_CU) $(TEST_NVCC_OPTIMISE)'; \
	    [ "$$flags" = "$$(cat $@ 2>/dev/null)" ] || echo "$$flags" >$@

$(BUILD)/include/%.h: include/%.h
	@install -D -m 644 $< $@

$(BUILD)/include/warpbell/%.h: device/%.h
	@install -D -m 644 $< $@

$(BUILD)/obj/%.c.o: %.c $(BUILD)/flags | $(HEADERS)
	@mkdir -p $(@D); echo "CC   $<"
	@$(CC) $(C_FLAGS) $(PUBLIC) $(PRIVATE) -MMD -MP -c $< -o $@

$(BUILD)/obj/%.cu.o: %.cu $(BUILD)/flags | $(HEADERS)
	@mkdir -p $(@D); echo "CU   $<"
	@$(COMPILE_CU) $(PUBLIC) $(CU_EXTRA) -MMD -MP -MF $(@:.o=.d) -c $< -o $@

# Kernels inside the library: an image for GPUs, embedded in the same file compiled as C.
$(BUILD)/obj/host/%.fatbin: host/%.cu $(BUILD)/flags | $(HEADERS)
	@mkdir -p $(@D); echo "CU   $<"
	@$(NVCC) $(NVCC_FLAGS) $(PUBLIC) -Ihost -MMD -MP -MT $@ -MF $@.d -fatbin $< -o $@

$(call objects,$(filter %.cu,$(LIB_SOURCES) $(CLI_SOURCES))): $(BUILD)/obj/host/%.cu.o: host/%.cu \
        $(if $(filter 1,$(CUDA)),$(BUILD)/obj/host/%.fatbin) $(BUILD)/flags | $(HEADERS)
	@mkdir -p $(@D); echo "CC   $<"
	@$(CC) -x c $(C_FLAGS) $(PUBLIC) $(PRIVATE) $(foreach image,$(filter %.fatbin,$^),-DWB_IMAGE_FILE='"$(image)"') \
	    -MMD -MP -c $< -o $@

# The proxy's helper process: a program of its own, embedded in the library.
ifeq ($(CUDA),1)
$(BUILD)/obj/helper: $(call objects,$(HELPER_SOURCES) $(wildcard host/base/*.c) host/memory/loan.c \
        $(addprefix host/platform/,copy_list.c cuda_driver.c cuda_memory.c))
	@echo "LINK $@"
	@$(LINK) -s $^ -ldl -o $@

$(call objects,host/platform/helper_process.c): $(BUILD)/obj/helper
$(call objects,host/platform/helper_process.c): private PRIVATE += -DWB_HELPER_FILE='"$(BUILD)/obj/helper"'
else
UNTIDIED += $(HELPER_SOURCES)
endif

# Libraries in lib/ see the public headers and their own alone.
$(BUILD)/obj/lib/moe/%.c.o: private PRIVATE = -iquote lib/moe
$(BUILD)/obj/lib/moe/%.cu.o: private CU_EXTRA = -Ilib/moe

$(STATIC) $(SHARED): $(call objects,$(LIB_SOURCES))
$(MOE_STATIC) $(MOE_SHARED): $(MOE_OBJECTS)
$(MOE_SHARED): $(SHARED)
# libfabric keeps pointers to our memory monitor, so the library must outlast a dlclose.
$(SHARED): private NEEDS = $(SYSTEM_LIBS) -Wl,-z,nodelete
$(MOE_SHARED): private NEEDS = -L$(BUILD)/lib -lwarpbell -Wl,-rpath,'$$ORIGIN' $(CUDART) -ldl -lm

$(STATIC) $(MOE_STATIC):
	@mkdir -p $(@D); rm -f $@
	@$(AR) rcs $@ $^

$(SHARED) $(MOE_SHARED): $(BUILD)/lib/%.so: host/package/%.map
	@mkdir -p $(@D); echo "LINK $@"
	@$(LINK) -shared -Wl,-soname,$(@F).$(SOVERSION),-z,defs,--exclude-libs,ALL $(filter %.o,$^) $(NEEDS) \
	    -Wl,--version-script,$(filter %.map,$^),--no-undefined-version -o $@.$(SOVERSION)
	@ln -sf $(@F).$(SOVERSION) $@

$(BUILD)/bin/warpbell: $(call objects,$(CLI_SOURCES)) $(STATIC)
	@mkdir -p $(@D); echo "LINK $@"
	@$(LINK) $^ $(SYSTEM_LIBS) -o $@

# It sees the public headers alone, and is linked statically, so that one file serves every host.
$(BUILD)/obj/test/bench/cluster/%.c.o: private PRIVATE := $(filter -D% -isystem %/include,$(PRIVATE)) -iquote test

$(BUILD)/bin/warpbell-moe-bench: $(call objects,$(wildcard test/bench/cluster/*.c)) $(MOE_STATIC) $(STATIC)
	@mkdir -p $(@D); echo "LINK $@"
	@$(LINK) $^ $(CUDART) $(SYSTEM_LIBS) -lm -o $@

$(EXAMPLES): $(BUILD)/bin/%: $(BUILD)/obj/examples/%.cu.o $(SHARED)
	@mkdir -p $(@D); echo "LINK $@"
	@$(LINK) $< -L$(BUILD)/lib -lwarpbell $(RPATH) $(CUDART) -ldl -lm -o $@

run: all
	$(BUILD)/bin/pingpong
	WB_P2P=0 $(BUILD)/bin/pingpong

include host/package/rules.mk
include test/rules.mk test/spin/rules.mk test/fuzz/rules.mk test/package/rules.mk test/compilers/rules.mk
include lib/triton/rules.mk test/python/rules.mk
include test/frameworks/rules.mk test/ptx/rules.mk test/driver/rules.mk test/soft_roce/rules.mk

FORMATTED = $(shell find include lib device host examples test -name '*.[ch]' -o -name '*.cu' 2>/dev/null)
# clang-tidy reads the .cu files as C, which leaves out those that are CUDA alone.
# UNTIDIED are the files whose headers this build lacks.
TIDIED = $(addprefix tidy/,$(filter-out $(CUDA_CXX) $(UNTIDIED),$(filter %.c %.cu,$(FORMATTED))))

format:
	@clang-format -i $(FORMATTED)

check-layers:
	@sh test/layers/check.sh

lint: check-layers $(TIDIED)
	@clang-format --dry-run -Werror $(FORMATTED)

# Loops of assertions and the inlined device layer give tests more paths than the analyzer can
# follow, so there it always spends its whole budget, by default 225000 nodes a function.
tidy/test/%: private ANALYZER_BUDGET = -Xclang -analyzer-config -Xclang max-nodes=25000

tidy/%: % | $(HEADERS)
	@echo "TIDY $<"
	@clang-tidy --quiet --extra-arg-before=-xc $< -- -std=c11 $(PUBLIC) $(PRIVATE) -fno-caret-diagnostics \
	    $(ANALYZER_BUDGET)

clean:
	rm -rf $(BUILD)

-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
