# The device layer under NVRTC for each architecture, and under nvcc for the one no build names.

EVERY_CALL := test/compilers/every_call.cu
NVRTC_CHECKS := $(addprefix check-nvrtc-,sm_80 sm_90 sm_100)
CUDA_CXX += $(EVERY_CALL)

.PHONY: check-compilers check-every-call check-nvcc-sm_100 $(NVRTC_CHECKS)

check-compilers: check-every-call

check-every-call:
	@for call in $$(sed -n 's/^WB_DEVICE_FN [^(]*\(wb_[a-z0-9_]*\)(.*/\1/p' device/device.h); do \
	    grep -q "\<$$call(" $(EVERY_CALL) || { echo "$(EVERY_CALL) does not use $$call" >&2; exit 1; }; done

ifeq ($(and $(TOOLKIT),$(wildcard $(TOOLKIT)/include/nvrtc.h)),)
UNTIDIED += test/compilers/nvrtc.c

check-compilers:
	@echo "Skipped NVRTC and sm_100: this build has no CUDA toolkit with NVRTC."
else
check-compilers: $(NVRTC_CHECKS) check-nvcc-sm_100

HURRY := $(if $(filter --Ofast-compile,$(TEST_NVCC_OPTIMISE)),--Ofast-compile=max)

# sm_100 came with CUDA 12.8.
if_known = if $(NVCC) --list-gpu-code | grep -qx $(1); then $(2); else echo "Skipped $@: the toolkit is too old."; fi

$(BUILD)/test/nvrtc: $(call objects,test/compilers/nvrtc.c)
	@mkdir -p $(@D); echo "LINK $@"
	@$(LINK) $^ $(foreach lib,lib64 lib,-L$(TOOLKIT)/$(lib) -Wl,-rpath,$(TOOLKIT)/$(lib)) -lnvrtc -o $@

$(NVRTC_CHECKS): check-nvrtc-%: $(BUILD)/test/nvrtc $(HEADERS)
	@$(call if_known,$*,$< $(EVERY_CALL) -arch=$* $(PUBLIC) $(HURRY))

check-nvcc-sm_100: $(HEADERS)
	@$(call if_known,sm_100,$(NVCC) -arch=sm_100 -Werror all-warnings $(PUBLIC) $(HURRY) -cubin $(EVERY_CALL) \
	    -o $(BUILD)/every_call.cubin && echo "nvcc compiled it for sm_100")
endif
