# The device layer as LLVM bitcode, which Triton links into its kernels. It takes clang, but no CUDA
# toolkit. Triton compiles the bitcode for its GPU, so the architecture here only selects the fences.

ifeq ($(origin CLANG),undefined)
CLANG := $(shell clang --print-targets 2>/dev/null | grep -q nvptx64 && echo clang)
endif
BITCODE := $(if $(CLANG),$(BUILD)/lib/warpbell_sm80.bc $(BUILD)/lib/warpbell_sm90.bc)
CUDA_CXX += lib/triton/calls.cu

triton_clang = $(CLANG) -x cuda --cuda-device-only --cuda-gpu-arch=sm_80 -nocudainc -nocudalib -O2 \
    -Wno-unknown-cuda-version -Wall -Wextra $(if $(WERROR),-Werror) -DSM=$(1) -include lib/triton/intrinsics.h $(PUBLIC)

.PHONY: bitcode

all: bitcode

bitcode: $(BITCODE)

# The module's flags are about floating point, of which it has none, and would clash with Triton's.
$(BUILD)/lib/warpbell_sm%.bc: lib/triton/calls.cu lib/triton/intrinsics.h $(HEADERS)
	@mkdir -p $(@D); echo "CU   $< for sm_$*"
	@$(call triton_clang,$*) -S -emit-llvm $< -o $@.ll
	@sed '/^!llvm.module.flags/d' $@.ll | $(CLANG) --target=nvptx64-nvidia-cuda -x ir - -c -emit-llvm -o $@
	@rm $@.ll
