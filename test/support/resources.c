#include "support/resources.h"

#include <dirent.h>
#include <stdio.h>

#include "base/os.h"
#include "support/cmocka_all.h"

int count_entries(const char *directory)
{
    int count = 0;
    DIR *listing = opendir(directory);
    if (!listing)
        return -1;
    while (readdir(listing))
        count++;
    closedir(listing);
    return count;
}

static int count_shared_buffers(void)
{
    int count = 0;
    char line[512];
    FILE *maps = fopen("/proc/self/maps", "r");
    assert_non_null(maps);
    while (fgets(line, sizeof line, maps))
        count += strstr(line, "memfd:warpbell") != NULL;
    fclose(maps);
    return count;
}

static int descriptors_before, threads_before, buffers_before;

static void *do_nothing(void *arg)
{
    return arg;
}

int note_resources(void **state)
{
    pthread_t first; /* ThreadSanitizer starts a thread of its own along with the first */
    if (pthread_create(&first, NULL, do_nothing, state) || pthread_join(first, NULL))
        return -1;
    descriptors_before = count_entries("/proc/self/fd");
    buffers_before = count_shared_buffers();
    threads_before = count_entries("/proc/self/task");
    return 0;
}

int check_resources(void **state)
{
    (void)state;
    for (int tries = 0; tries < 20000 && count_entries("/proc/self/task") > threads_before; tries++)
        wb_sleep_us(500); /* a joined thread's entry lingers */
    assert_int_equal(count_shared_buffers(), buffers_before);
    assert_true(count_entries("/proc/self/task") <= threads_before);
    assert_int_equal(count_entries("/proc/self/fd"), descriptors_before);
    return 0;
}
