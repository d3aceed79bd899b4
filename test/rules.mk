# Tests and benchmarks. They link the library statically, to reach its insides, and the model
# adapter, which stays out of the way until a test starts it.

SUPPORT := $(call objects,$(wildcard test/adapter/*.c)) $(BUILD)/obj/libsupport.a
TEST_SOURCES := $(sort $(wildcard $(addsuffix /test_*.c*,test/* test/adapter/selftest)))
program_of = $(addprefix $(BUILD)/test/,$(basename $(notdir $(1))))
TESTS := $(call program_of,$(TEST_SOURCES)) $(BUILD)/test/conformance
BENCHMARKS := $(patsubst test/bench/%.cu,$(BUILD)/test/bench_%,$(wildcard test/bench/*.cu))
CUDA_CXX := $(wildcard test/bench/*.cu test/bench/peers/*.cu test/footprint/*.cu)
TEST_LINK = $(LINK) -rdynamic $(filter %.o,$^) $(filter %.a,$^) $(CUDART) -libverbs -lmlx5 $(SYSTEM_LIBS) -lm $(RPATH)

.PHONY: test tests test-quick test-hardware bench benchmarks check-footprint check-memcheck

$(BUILD)/obj/test/%.cu.o: CU_EXTRA = -D_GNU_SOURCE $(WITH_LIBFABRIC) -Itest $(if $(filter 1,$(CUDA)),-std=c++20 \
    $(if $(NCCL_HOME),-isystem $(NCCL_HOME)/include) -Xcompiler) -Wno-missing-field-initializers

$(BUILD)/obj/test/%.cu.o: private NVCC_OPTIMISE = $(TEST_NVCC_OPTIMISE)
$(BUILD)/obj/test/bench/%.cu.o: private NVCC_OPTIMISE = -O3

$(BUILD)/obj/libsupport.a: $(call objects,$(wildcard test/support/*.c* test/provider/*.c test/moe/moe_*.c*))
	@rm -f $@; $(AR) rcs $@ $^

$(foreach source,$(TEST_SOURCES),$(eval $(call program_of,$(source)): $(call objects,$(source))))
$(BUILD)/test/conformance: $(call objects,$(wildcard test/conformance/*.c test/conformance/*.cu))

$(TESTS): $(SUPPORT) $(MOE_STATIC) $(STATIC)
	@mkdir -p $(@D); echo "LINK $@"
	@$(TEST_LINK) -lcmocka -o $@

$(BENCHMARKS): $(BUILD)/test/bench_%: $(BUILD)/obj/test/bench/%.cu.o $(SUPPORT) $(MOE_STATIC) $(STATIC)
	@mkdir -p $(@D); echo "LINK $@"
	@$(TEST_LINK) -o $@

CHOSEN_TESTS := $(filter-out $(addprefix $(BUILD)/test/,$(WITHOUT)),$(TESTS))

tests: all $(CHOSEN_TESTS)

test: tests
	@sh test/run.sh $(BUILD)/test/logs $(CHOSEN_TESTS)

# What waits out timeouts or starts many ranks is left to `make test`.
SLOW_TESTS := $(call program_of,$(wildcard test/system/test_*.c*)) \
    $(addprefix $(BUILD)/test/test_,startup loss check bootstrap_stop regroup links) \
    $(addprefix $(BUILD)/test/test_moe_,bench sequences layouts rings relays rails sizes stalls)

test-quick: tests
	@VARIANTS='cpu/@(mapped/threads|copy/threads|mlx5/infiniband/*|verbs/infiniband|fabric/threads)' \
	    sh test/run.sh $(BUILD)/test/logs $(filter-out $(SLOW_TESTS),$(CHOSEN_TESTS))

test-hardware: tests
	@$(BUILD)/test/conformance --hardware

ifeq ($(CUDA),1)
# Peers come from their installed packages, and are skipped where absent.
wheel = $(shell python3 -c 'import nvidia.$(1) as wheel; print(list(wheel.__path__)[0])' 2>/dev/null)
ifneq ($(filter bench%,$(MAKECMDGOALS)),)
NCCL_HOME ?= $(call wheel,nccl)
NVSHMEM_HOME ?= $(call wheel,nvshmem)
endif

$(BUILD)/test/peer_nvshmem: test/bench/peers/nvshmem.cu test/bench/sampling.h
	@mkdir -p $(@D); echo "CU   $<"
	@$(NVCC) -O3 -std=c++20 -rdc=true $(GENCODE) -Itest -isystem $(NVSHMEM_HOME)/include $< \
	    -L$(NVSHMEM_HOME)/lib -lnvshmem_device -l:libnvshmem_host.so.3 \
	    -Xlinker --enable-new-dtags,-rpath,$(NVSHMEM_HOME)/lib -o $@

benchmarks: all $(BENCHMARKS) $(if $(NVSHMEM_HOME),$(BUILD)/test/peer_nvshmem)

bench: benchmarks
	@NVCC='$(NVCC)' NCCL_HOME='$(NCCL_HOME)' bash test/bench/run.sh $(BUILD)

check-footprint: $(HEADERS)
	@NVCC='$(NVCC)' sh test/footprint/check.sh $(BUILD)

check-memcheck: tests
	@sh test/memcheck.sh $(BUILD)
else
benchmarks bench check-footprint check-memcheck:
	@echo "This needs a CUDA toolkit." >&2; exit 1
endif

$(BUILD)/test/test_startup: | $(BUILD)/test/conformance
$(BUILD)/test/test_moe_bench: | $(COMMANDS)
$(BUILD)/test/test_info: $(call objects,$(wildcard host/cli/info*.c))
$(BUILD)/test/test_check: $(call objects,$(wildcard host/cli/check*.c host/cli/check*.cu))
$(BUILD)/test/test_info $(BUILD)/test/test_check: $(call objects,host/cli/json.c host/cli/options.c)

ifeq ($(NVTX),1)
$(BUILD)/test/test_nvtx: | $(BUILD)/test/nvtx_recorder.so

$(BUILD)/test/nvtx_recorder.so: $(call objects,test/nvtx/recorder.c)
	@mkdir -p $(@D); echo "LINK $@"
	@$(LINK) -shared $^ -o $@
else
UNTIDIED += test/nvtx/recorder.c
endif
