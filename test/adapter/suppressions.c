/* libmlx5 seeds its source of flow labels and sequence numbers without a lock. */
#ifdef __SANITIZE_THREAD__
__attribute__((visibility("default"))) const char *__tsan_default_suppressions(void)
{
    return "race:rand_r\n";
}
#else
typedef int no_suppressions; /* C wants a declaration */
#endif
