/* Text goes to the settings by every source, and to the parsers of addresses, filters and host
 * lists. */
#include <netdb.h>

#include "base/error.h"
#include "base/name_filter.h"
#include "base/os.h"
#include "bootstrap/net.h"
#include "config/host_list.h"
#include "fuzz/fuzz.h"

enum { MOST_LINES = 8, LINE_BYTES = 2 * WB_SETTING_TEXT_BYTES, NAME_BYTES = 32 };

typedef struct sources {
    wb_options options;
    const char *list[MOST_LINES + 1];
    char values[MOST_LINES][LINE_BYTES], entries[MOST_LINES][NAME_BYTES + LINE_BYTES];
} sources;

static char looked_up[LINE_BYTES];

/* Replaces the C library's, so that no name reaches a resolver. */
/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
int getaddrinfo(const char *host, const char *port, const struct addrinfo *hints,
                struct addrinfo **found)
{
    (void)hints, (void)found;
    const long number = strtol(port, NULL, 10);
    invariant(*host && number >= 1 && number <= 65535);
    snprintf(looked_up, sizeof looked_up, "%s:%s", host, port);
    return EAI_NONAME;
}

static wb_setting_info row(int index)
{
    static const wb_settings unset;
    return wb_settings_describe(&unset, index);
}

static const char *stand_in_for(const char *name, int nth)
{
    const char *inherited = wb_inherited_name(name, nth % 4);
    return inherited ? inherited : name;
}

static void clear_environment(void)
{
    for (int i = 0; i < WB_SETTING_COUNT; i++) {
        const wb_setting_info info = row(i);
        unsetenv(info.name);
        for (int nth = 0; wb_inherited_name(info.name, nth); nth++)
            unsetenv(wb_inherited_name(info.name, nth));
    }
}

/* What reaches the resolver is the whole address, less its brackets. */
static void check_address(const char *text)
{
    wb_rendezvous rendezvous;
    char bare[LINE_BYTES];
    *looked_up = '\0';
    invariant(wb_rendezvous_from_address(text, &rendezvous) == WB_ERR_ARG);
    const char *bracket = *text == '[' ? strchr(text, ']') : NULL;
    if (bracket)
        snprintf(bare, sizeof bare, "%.*s%s", (int)(bracket - text - 1), text + 1, bracket + 1);
    invariant(!*looked_up || strcmp(looked_up, bracket ? bare : text) == 0);
}

/* '^' inverts a list, '=' only narrows it, and one more entry is enough. */
static void check_filter(const char *list)
{
    char filter[LINE_BYTES + NAME_BYTES];
    const bool accepted = wb_name_filter_accepts(list, "mlx5_1", 1);
    if (!*list || *list == '^')
        return;
    snprintf(filter, sizeof filter, "^%s", list);
    invariant(wb_name_filter_accepts(filter, "mlx5_1", 1) != accepted);
    snprintf(filter, sizeof filter, "%s,mlx5_1:1", list);
    invariant(wb_name_filter_accepts(filter, "mlx5_1", 1));
    snprintf(filter, sizeof filter, "=%s", list);
    invariant(accepted || !wb_name_filter_accepts(filter, "mlx5_1", 1));
}

/* A list's first host is a list of itself alone, and stays first when another follows. */
static void check_host_list(const char *text)
{
    wb_host_list list, other;
    char longer[LINE_BYTES + NAME_BYTES];
    if (!wb_host_list_parse(text, &list))
        return;
    invariant(*list.first && !strpbrk(list.first, "[],:"));
    invariant(wb_host_list_parse(list.first, &other) && !other.has_several);
    invariant(strcmp(other.first, list.first) == 0);
    snprintf(longer, sizeof longer, "%s,gpu[01-03,07]", text);
    invariant(wb_host_list_parse(longer, &other) && other.has_several);
    invariant(strcmp(other.first, list.first) == 0);
}

/* A line is a byte for the source, a byte for the setting, and text up to a zero. */
static void take_sources(fuzz_input *input, sources *s)
{
    wb_options *o = &s->options;
    int *const numbers[] = {&o->rank,     &o->nranks,      &o->device,
                            &o->channels, &o->queue_depth, &o->timeout_ms};
    *o = (wb_options)WB_OPTIONS_INIT;
    o->settings = s->list;
    memset((void *)s->list, 0, sizeof s->list);
    for (int line = 0, listed = 0; input->left && line < MOST_LINES; line++) {
        const uint8_t source = take_byte(input), which = take_byte(input);
        const wb_setting_info info = row(which % WB_SETTING_COUNT);
        char *value = s->values[line];
        size_t length = 0;
        while (length < LINE_BYTES - 1 && (value[length] = (char)take_byte(input)))
            length++;
        value[length] = '\0';
        check_address(value);
        check_filter(value);
        check_host_list(value);
        switch (source % 6) {
        case 0:
            snprintf(s->entries[line], sizeof s->entries[line], "%s=%s", info.name, value);
            s->list[listed++] = s->entries[line];
            break;
        case 1:
            s->list[listed++] = value;
            break;
        case 2:
            setenv(info.name, value, 1);
            break;
        case 3:
            setenv(stand_in_for(info.name, line), value, 1);
            break;
        case 4:
            o->address = value;
            break;
        default:
            take_bytes(input, numbers[which % WB_COUNT(numbers)], sizeof(int));
        }
    }
}

static bool within(int value, int low, int high)
{
    return value >= low && value <= high;
}

/* These hold after a failure too, since the rank goes on to tell the others. */
static void check_values(const wb_settings *s)
{
    invariant(within(s->nranks, 1, WB_MAX_RANKS) && within(s->rank, 0, s->nranks - 1));
    invariant(s->device >= 0 || s->device == WB_DEVICE_AUTO || s->device == WB_DEVICE_CPU);
    invariant(within(s->p2p, 0, 1) && within(s->log, WB_LOG_NONE, WB_LOG_DEBUG));
    invariant(within(s->engine, WB_ENGINE_AUTO, WB_ENGINE_FABRIC));
    invariant(within(s->doorbell, WB_DOORBELL_AUTO, WB_DOORBELL_CPU));
    invariant(within(s->gid_index, -1, 255) && within(s->traffic_class, -1, 255));
    invariant(within(s->service_level, 0, 15) && within(s->channels, 1, WB_MAX_CHANNELS));
    invariant(within(s->queue_depth, 8, 32768) && !(s->queue_depth & (s->queue_depth - 1)));
    invariant(s->timeout_ms > 0 && s->link_timeout_ms > 0 && s->heartbeat_ms > 0 && s->chaos >= -1);
    const char *const texts[] = {s->address, s->token, s->ifname, s->hca, s->host_id};
    for (size_t i = 0; i < WB_COUNT(texts); i++)
        invariant(memchr(texts[i], 0, WB_SETTING_TEXT_BYTES));
}

/* The listing hides the token, and loads again as the same settings. */
static void check_listing(const wb_settings *settings)
{
    char entries[WB_SETTING_COUNT][NAME_BYTES + WB_SETTING_TEXT_BYTES];
    const char *list[WB_SETTING_COUNT + 1] = {0};
    for (int i = 0; i < WB_SETTING_COUNT; i++) {
        const wb_setting_info info = wb_settings_describe(settings, i);
        const bool is_token = strcmp(info.name, "WB_TOKEN") == 0;
        invariant(info.origin_name);
        invariant(!is_token || strcmp(info.value, *settings->token ? "(hidden)" : "") == 0);
        snprintf(entries[i], sizeof entries[i], "%s=%s", info.name,
                 is_token ? settings->token : info.value);
        list[i] = entries[i];
    }
    wb_options options = WB_OPTIONS_INIT;
    options.settings = list;
    wb_settings again;
    invariant(wb_settings_load(&options, &again) == WB_OK);
    invariant(memcmp(&again, settings, offsetof(wb_settings, hca_by_local_rank)) == 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    sources given;
    wb_settings settings;
    clear_environment();
    take_sources(&(fuzz_input){data, size}, &given);
    wb_set_error("%s", "");
    const wb_status status = wb_settings_load(&given.options, &settings);
    invariant(status == WB_OK ? settings.can_meet : status == WB_ERR_ARG && *wb_last_error());
    for (const char *at = wb_last_error(); *at; at++)
        invariant((unsigned char)*at >= ' ');
    check_values(&settings);
    clear_environment();
    check_listing(&settings);
    return 0;
}
