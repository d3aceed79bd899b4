# Stand-ins for the CUDA driver and NVML, and the test that runs the library on them.

STAND_IN_DRIVER := $(addprefix test/driver/,devices.c memory.c streams.c)

ifeq ($(CUDA),1)
$(BUILD)/test/driver/libcuda.so.1: $(call objects,$(STAND_IN_DRIVER))
$(BUILD)/test/driver/libnvidia-ml.so.1: $(call objects,test/driver/nvml.c)
$(BUILD)/test/driver/%:
	@mkdir -p $(@D); echo "LINK $@"
	@$(LINK) -shared -Wl,-soname,$(@F),-Bsymbolic $^ -o $@

$(BUILD)/test/test_gpu_hosts: | $(addprefix $(BUILD)/test/driver/,libcuda.so.1 libnvidia-ml.so.1)
$(BUILD)/test/test_gpu_hosts: private LDFLAGS += -Wl,--wrap=wb_kernel_id,--wrap=wb_machine_id
$(BUILD)/test/test_gpu_hosts: $(call objects,$(wildcard host/cli/check*.c host/cli/check*.cu) host/cli/json.c host/cli/options.c)
else
UNTIDIED += $(STAND_IN_DRIVER)
endif
