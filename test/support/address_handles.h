/* libmlx5 seeds the UDP ports of address handles without a lock, which ThreadSanitizer reports. */
#ifndef WB_TEST_ADDRESS_HANDLES_H
#define WB_TEST_ADDRESS_HANDLES_H

/* Under that sanitizer, ranks then create handles in turn. Call it before they start. */
void address_handles_take_turns(void);

#endif
