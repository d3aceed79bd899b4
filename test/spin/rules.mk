# The Spin models of the queue, the MoE rings and a regroup. They need spin and a C compiler, and nothing of the library.

.PHONY: check-model

check-model:
	@CC='$(CC)' sh test/spin/check.sh $(BUILD)/spin
