/* cmocka fixtures: a test must leave no descriptor, thread or shared mapping behind. */
#ifndef WB_TEST_RESOURCES_H
#define WB_TEST_RESOURCES_H

#ifdef __cplusplus
extern "C" {
#endif

int count_entries(const char *directory);

int note_resources(void **state);
int check_resources(void **state);
#define leak_checked_test(name) \
    cmocka_unit_test_setup_teardown(name, note_resources, check_resources)

#ifdef __cplusplus
}
#endif

#endif
