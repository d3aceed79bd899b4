#ifndef WB_TEST_OTHER_SECRET_H
#define WB_TEST_OTHER_SECRET_H

#include <warpbell.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Leaves the id well-formed, and leading to the same socket. */
void change_secret(wb_id *id);

#ifdef __cplusplus
}
#endif

#endif
