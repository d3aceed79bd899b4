# Tests and benchmarks. They link the library statically, to reach its insides, and the model
# adapter, which stays out of the way until a test starts it.

SUPPORT := $(call objects,$(wildcard test/adapter/*.c)) $(BUILD)/obj/libsupport.a
C_TESTS := $(patsubst test/unit/%.c,$(BUILD)/test/%,$(wildcard test/unit/test_*.c))
KERNEL_TESTS := $(patsubst test/unit/%.cu,$(BUILD)/test/%,$(wildcard test/unit/test_*.cu))
TESTS := $(C_TESTS) $(KERNEL_TESTS) $(BUILD)/test/conformance
BENCHMARKS := $(patsubst test/bench/%.cu,$(BUILD)/test/bench_%,$(wildcard test/bench/*.cu))
CUDA_CXX := $(wildcard test/bench/*.cu)
TEST_LINK = $(LINK) -rdynamic $(filter %.o,$^) $(filter %.a,$^) $(CUDART) -libverbs -lmlx5 $(SYSTEM_LIBS) -lm $(RPATH)

.PHONY: test tests test-hardware bench benchmarks

$(BUILD)/obj/test/%.cu.o: CU_EXTRA = -D_GNU_SOURCE $(WITH_LIBFABRIC) -Itest $(if $(filter 1,$(CUDA)),-std=c++20 \
    $(if $(NCCL_HOME),-isystem $(NCCL_HOME)/include) -Xcompiler) -Wno-missing-field-initializers

$(BUILD)/obj/test/%.cu.o: private NVCC_OPTIMISE = $(TEST_NVCC_OPTIMISE)
$(BUILD)/obj/test/bench/%.cu.o: private NVCC_OPTIMISE = -O3

$(BUILD)/obj/libsupport.a: $(call objects,$(wildcard test/support/*.c test/support/*.cu))
	@rm -f $@; $(AR) rcs $@ $^

$(C_TESTS): $(BUILD)/test/%: $(BUILD)/obj/test/unit/%.c.o
$(KERNEL_TESTS): $(BUILD)/test/%: $(BUILD)/obj/test/unit/%.cu.o
$(BUILD)/test/conformance: $(call objects,$(wildcard test/conformance/*.c test/conformance/*.cu))

$(TESTS): $(SUPPORT) $(MOE_STATIC) $(STATIC)
	@mkdir -p $(@D); echo "LINK $@"
	@$(TEST_LINK) -lcmocka -o $@

$(BENCHMARKS): $(BUILD)/test/bench_%: $(BUILD)/obj/test/bench/%.cu.o $(SUPPORT) $(MOE_STATIC) $(STATIC)
	@mkdir -p $(@D); echo "LINK $@"
	@$(TEST_LINK) -o $@

tests: all $(TESTS)

test: tests
	@sh test/run.sh $(BUILD)/test/logs $(TESTS)

test-hardware: tests
	@$(BUILD)/test/conformance --hardware

ifeq ($(CUDA),1)
benchmarks: all $(BENCHMARKS)

bench: benchmarks
	@for benchmark in $(BENCHMARKS); do $$benchmark || exit; done
else
benchmarks bench:
	@echo "The benchmarks need a CUDA toolkit and a GPU." >&2; exit 1
endif

$(BUILD)/test/test_info: $(call objects,$(wildcard host/cli/info*.c))
$(BUILD)/test/test_check: $(call objects,$(wildcard host/cli/check*.c host/cli/check*.cu))
$(BUILD)/test/test_info $(BUILD)/test/test_check: $(call objects,host/cli/json.c host/cli/options.c)
