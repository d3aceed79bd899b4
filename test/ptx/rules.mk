# The scopes of fences and loads, read from the PTX.

CUDA_CXX += test/ptx/primitives.cu

.PHONY: check-ptx

check-ptx: $(HEADERS)
	@NVCC='$(NVCC)' sh test/ptx/check.sh $(BUILD)
