# The verbs and fabric engines on the kernel's own RoCE driver.

.PHONY: check-soft-roce

check-soft-roce: all $(BUILD)/test/conformance
	@bash test/soft_roce/boot.sh $(BUILD)
