# libFuzzer targets, each built from the few sources that it needs. `make fuzz` runs each for
# FUZZ_SECONDS from an empty corpus. A failing input is left in $(BUILD)/fuzz; pass it to the
# target's program to see the failure again.

FUZZ_CC ?= clang
FUZZ_SECONDS ?= 10
FUZZ_SEED ?= 1
FUZZ_FLAGS := -std=c11 -pthread -O1 -g -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all
FUZZ_NAMES := $(patsubst test/fuzz/%.c,%,$(wildcard test/fuzz/*.c))
FUZZ_RUNS := $(addprefix fuzz-,$(FUZZ_NAMES))

fuzz_objects = $(patsubst %,$(BUILD)/obj/fuzz/%.o,$(1))

.PHONY: fuzz $(FUZZ_RUNS)

$(BUILD)/obj/fuzz/%.c.o: %.c test/fuzz/rules.mk | $(HEADERS)
	@mkdir -p $(@D); echo "CC   $< (fuzz)"
	@$(FUZZ_CC) $(FUZZ_FLAGS) $(WARNINGS) -Wno-unknown-warning-option $(PUBLIC) $(PRIVATE) -MMD -MP -c $< -o $@

$(BUILD)/fuzz/frames: $(call fuzz_objects,$(wildcard host/bootstrap/*.c))

$(addprefix $(BUILD)/fuzz/,$(FUZZ_NAMES)): $(BUILD)/fuzz/%: $(call fuzz_objects,test/fuzz/%.c \
        host/bootstrap/address.c host/bootstrap/net.c host/bootstrap/sockets.c \
        host/base/error.c host/base/name_filter.c host/base/os.c $(wildcard host/config/*.c))
	@mkdir -p $(@D); echo "LINK $@"
	@$(FUZZ_CC) $(FUZZ_FLAGS) $^ -lnettle -o $@

fuzz: $(FUZZ_RUNS)

fuzz-frames: private INPUT_BYTES = 48
fuzz-settings: private INPUT_BYTES = 600

$(FUZZ_RUNS): fuzz-%: $(BUILD)/fuzz/%
	@echo "FUZZ $*"
	@$< -seed=$(FUZZ_SEED) -max_total_time=$(FUZZ_SECONDS) -max_len=$(INPUT_BYTES) -len_control=0 -timeout=20 \
	    -artifact_prefix=$<- >$<.log 2>&1 || { tail -n 80 $<.log; exit 1; }
	@tail -n 1 $<.log
