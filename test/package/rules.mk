# Checks of what a user gets: the libraries' exports, and an install from the release archive.

CHECK_INSTALL_CUDA ?= 0

.PHONY: check-exports check-install

test: check-exports

check-exports: $(HEADERS) $(SHARED) $(MOE_SHARED)
	@sh test/package/exports.sh $(SHARED) $(filter-out %/moe.h,$(HEADERS))
	@sh test/package/exports.sh $(MOE_SHARED) $(filter %/moe.h,$(HEADERS))

check-install: dist
	@CUDA=$(CHECK_INSTALL_CUDA) NVCC='$(NVCC)' CUDA_ARCHS='$(CUDA_ARCHS)' \
	    bash test/package/check.sh $(BUILD)/warpbell-$(VERSION).tar.gz
