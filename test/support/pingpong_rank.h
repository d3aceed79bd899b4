/* A rank, as a program, that bounces checked data off every peer at once while a host is cut off.
 */
#ifndef WB_TEST_PINGPONG_RANK_H
#define WB_TEST_PINGPONG_RANK_H

#include <stdbool.h>

#define PINGPONG_RANKS 6

/* `hosts` has a digit for each rank. Prints "playing" when the cut may come. Prints "finished" once
 * every pingpong across it has failed in time, with WB_ERR_PEER if `hears_of_losses` and else with
 * WB_ERR_TIMEOUT, and the others have gone on after that. Then returns 0 on SIGUSR1. Anything else,
 * a wrong route included, ends the process with status 1. */
int pingpong_rank_main(const char *hosts, int cut_host, bool hears_of_losses);

#endif
