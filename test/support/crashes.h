#ifndef WB_TEST_CRASHES_H
#define WB_TEST_CRASHES_H

/* From now on, a crash in any thread prints its signal and stack, and ends the process. It replaces
 * cmocka's handlers, which exit without a word in other threads than the test's, and carry on with
 * the next test in a forked child. */
void crashes_report(void);

#endif
