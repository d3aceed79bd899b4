# The frameworks' own DeepEP adapters on warpbell.deep_ep. It uses the tools on PATH.

# Another folder is used as it is, with no download.
FRAMEWORKS_DIR ?= $(BUILD)/frameworks

.PHONY: check-frameworks

# Megatron-Core asks for a newer Python than its adapter needs.
$(BUILD)/frameworks/requirements.txt: test/frameworks/requirements.txt
	@rm -rf $(@D)
	python -m pip install --quiet --disable-pip-version-check --no-deps --no-compile \
	    --only-binary :all: --ignore-requires-python --target $(@D) -r $<
	@cp $< $@

# It stops at the first failure, which leaves the ranks out of step.
check-frameworks: all $(filter $(BUILD)/frameworks/%,$(FRAMEWORKS_DIR)/requirements.txt)
	@FRAMEWORKS_DIR=$(FRAMEWORKS_DIR) OMP_NUM_THREADS=1 \
	    PYTHONPATH=$$(PYTHONPATH=lib/python python -m warpbell.deep_ep):lib/python \
	    timeout 300 torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node $(PYTHON_RANKS) \
	    -m pytest -q -x test/frameworks
