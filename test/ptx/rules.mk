# The scopes of fences and loads, read from the PTX.

CUDA_CXX += test/ptx/primitives.cu

.PHONY: check-ptx

check-ptx: $(HEADERS)
	@NVCC='$(NVCC)' TRITON_CLANG='$(if $(CLANG),$(CLANG) $(call triton_flags,90))' sh test/ptx/check.sh $(BUILD)
