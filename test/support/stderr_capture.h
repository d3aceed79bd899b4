/* Catches what the library logs. */
#ifndef WB_TEST_STDERR_CAPTURE_H
#define WB_TEST_STDERR_CAPTURE_H

#ifdef __cplusplus
extern "C" {
#endif

void capture_stderr(void);
const char *captured_stderr(void); /* what was written since */
const char *release_stderr(void);  /* the same, and ends the capture */

int count_occurrences(const char *text, const char *part);

#ifdef __cplusplus
}
#endif

#endif
