# The device layer as LLVM bitcode, which Triton links into its kernels. It takes clang, but no CUDA
# toolkit. Triton compiles the bitcode for its GPU, so the architecture here only selects the fences.

ifeq ($(origin CLANG),undefined)
CLANG := $(shell clang --print-targets 2>/dev/null | grep -q nvptx64 && echo clang)
endif
BITCODE := $(if $(CLANG),$(BUILD)/lib/warpbell_sm80.bc $(BUILD)/lib/warpbell_sm90.bc)

triton_flags = -x cuda --cuda-device-only --cuda-gpu-arch=sm_80 -nocudainc -nocudalib -O2 \
    -Wno-unknown-cuda-version -Wall -Wextra $(if $(WERROR),-Werror) -DSM=$(1) -include lib/triton/intrinsics.h $(PUBLIC)

.PHONY: bitcode

all: bitcode

bitcode: $(BITCODE)

# The module's flags are about floating point, of which it has none, and would clash with Triton's.
$(BUILD)/lib/warpbell_sm%.bc: lib/triton/calls.cu lib/triton/intrinsics.h $(HEADERS)
	@mkdir -p $(@D); echo "CU   $< for sm_$*"
	@$(CLANG) $(call triton_flags,$*) -S -emit-llvm $< -o $@.ll
	@sed '/^!llvm.module.flags/d' $@.ll | $(CLANG) --target=nvptx64-nvidia-cuda -x ir - -c -emit-llvm -o $@
	@rm $@.ll

tidy/lib/triton/calls.cu: | $(HEADERS)
	@echo "TIDY lib/triton/calls.cu"
	@clang-tidy --quiet --checks=-bugprone-reserved-identifier,-cert-dcl37-c,-cert-dcl51-cpp \
	    lib/triton/calls.cu -- $(call triton_flags,90)
