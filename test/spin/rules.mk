# The Spin model of the queue. It needs spin and a C compiler, and nothing of the library.

.PHONY: check-model

check-model:
	@CC='$(CC)' sh test/spin/check.sh $(BUILD)/spin
