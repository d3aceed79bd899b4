#include "config/settings.h"

#include <ctype.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/error.h"
#include "base/name_filter.h"
#include "base/os.h"

/* Kinds from TEXT on are kept as strings, the others as an int. */
typedef enum setting_kind { WORD, NUMBER, POWER_OF_TWO, TEXT, ADDRESS, SECRET } setting_kind;

typedef struct word {
    const char *text;
    int value;
} word;

typedef struct setting {
    const char *name;
    size_t offset;
    setting_kind kind;
    int min, max, initial;
    const word *words;  /* also for numbers; listings show a value's first word */
    const char *option; /* the field of wb_options that overrides it */
    size_t option_offset;
    int option_unset;
    bool needed_to_meet;
    const char *help;
} setting;

/* clang-format off */
static const word devices[] = {{"auto", WB_DEVICE_AUTO}, {"cpu", WB_DEVICE_CPU}, {0}};
static const word switches[] =
    {{"0", 0}, {"1", 1}, {"off", 0}, {"on", 1}, {"false", 0}, {"true", 1}, {"no", 0}, {"yes", 1}, {0}};
static const word engines[] =
    {{"auto", WB_ENGINE_AUTO}, {"mlx5", WB_ENGINE_MLX5}, {"verbs", WB_ENGINE_VERBS},
     {"copy", WB_ENGINE_COPY}, {"fabric", WB_ENGINE_FABRIC}, {0}};
static const word doorbells[] =
    {{"auto", WB_DOORBELL_AUTO}, {"gpu", WB_DOORBELL_GPU}, {"cpu", WB_DOORBELL_CPU}, {0}};
static const word policies[] = {{"all", WB_CONNECT_ALL}, {"rail", WB_CONNECT_RAIL}, {0}};
static const word automatic[] = {{"auto", -1}, {"-1", -1}, {0}};
static const word no_chaos[] = {{"off", -1}, {0}};
static const word log_levels[] =
    {{"none", WB_LOG_NONE}, {"warn", WB_LOG_WARN}, {"info", WB_LOG_INFO}, {"debug", WB_LOG_DEBUG}, {0}};

#define FIELD(field, its_kind) .offset = offsetof(wb_settings, field), .kind = (its_kind)
#define RANGE(low, high) .min = (low), .max = (high)
#define OPTION(field, unset) \
    .option = "wb_options." #field, .option_offset = offsetof(wb_options, field), .option_unset = (unset)

enum { RANK_ROW, NRANKS_ROW };
enum { DEFAULT_TIMEOUT_MS = 120000 };

static const setting table[] = {
    {"WB_RANK", FIELD(rank, NUMBER), RANGE(0, WB_MAX_RANKS - 1), OPTION(rank, WB_RANK_AUTO),
     .needed_to_meet = true, .help = "This rank's number"},
    {"WB_NRANKS", FIELD(nranks, NUMBER), RANGE(1, WB_MAX_RANKS), .initial = 1, OPTION(nranks, 0),
     .needed_to_meet = true, .help = "How many ranks the job has"},
    {"WB_ADDRESS", FIELD(address, ADDRESS), OPTION(address, 0),
     .needed_to_meet = true, .help = "Where rank 0 listens"},
    {"WB_TOKEN", FIELD(token, SECRET),
     .needed_to_meet = true, .help = "The secret that admits a rank at that address"},
    {"WB_IFNAME", FIELD(ifname, TEXT),
     .needed_to_meet = true, .help = "Which network interfaces ranks meet on"},
    {"WB_DEVICE", FIELD(device, NUMBER), RANGE(0, INT_MAX), .initial = WB_DEVICE_AUTO,
     .words = devices, OPTION(device, WB_DEVICE_AUTO), .help = "This rank's GPU, or the CPU"},
    {"WB_P2P", FIELD(p2p, WORD), .initial = 1, .words = switches,
     .help = "Map the peers within reach; 0 queues every peer but self"},
    {"WB_MNNVL", FIELD(mnnvl, WORD), .initial = 1, .words = switches,
     .help = "Map peers on other hosts of an NVLink domain"},
    {"WB_CONNECT", FIELD(connect, WORD), .initial = WB_CONNECT_ALL, .words = policies,
     .help = "Which queued peers are connected from the start"},
    {"WB_ENGINE", FIELD(engine, WORD), .initial = WB_ENGINE_AUTO, .words = engines,
     .help = "What consumes the queues"},
    {"WB_DOORBELL", FIELD(doorbell, WORD), .initial = WB_DOORBELL_AUTO, .words = doorbells,
     .help = "Who rings the adapter's doorbell"},
    {"WB_HELPER", FIELD(helper, WORD), .initial = 1, .words = switches,
     .help = "Let a process of its own make the proxy's GPU copies"},
    {"WB_FABRIC_RMA", FIELD(fabric_rma, WORD), .initial = 1, .words = switches,
     .help = "Let libfabric reach the buffers; 0 sends all data through pinned memory"},
    {"WB_HCA", FIELD(hca, TEXT),
     .help = "Which RDMA adapters and ports to use"},
    {"WB_ADAPTERS", FIELD(adapters, NUMBER), RANGE(1, 2), .initial = -1, .words = automatic,
     .help = "How many adapters a rank uses under mlx5 and verbs"},
    {"WB_GID_INDEX", FIELD(gid_index, NUMBER), RANGE(0, 255), .initial = -1, .words = automatic,
     .help = "Which of the port's GIDs to send from"},
    {"WB_PKEY_INDEX", FIELD(pkey_index, NUMBER), RANGE(0, 65535), .initial = -1, .words = automatic,
     .help = "Which of an InfiniBand port's partitions to use"},
    {"WB_TRAFFIC_CLASS", FIELD(traffic_class, NUMBER), RANGE(0, 255), .initial = -1,
     .words = automatic, .help = "The traffic class of RDMA packets"},
    {"WB_SERVICE_LEVEL", FIELD(service_level, NUMBER), RANGE(0, 15),
     .help = "The service level of RDMA packets"},
    {"WB_CHANNELS", FIELD(channels, NUMBER), RANGE(1, WB_MAX_CHANNELS), .initial = 4,
     OPTION(channels, 0), .help = "Queues to each queued peer"},
    {"WB_QUEUE_DEPTH", FIELD(queue_depth, POWER_OF_TWO), RANGE(8, 32768), .initial = 1024,
     OPTION(queue_depth, 0), .help = "Slots in each queue"},
    {"WB_TIMEOUT_MS", FIELD(timeout_ms, NUMBER), RANGE(1, INT_MAX), .initial = DEFAULT_TIMEOUT_MS,
     OPTION(timeout_ms, 0), .help = "The limit on waits, flushes and collective host calls"},
    {"WB_LINK_TIMEOUT_MS", FIELD(link_timeout_ms, NUMBER), RANGE(1, INT_MAX),
     .initial = DEFAULT_TIMEOUT_MS,
     .help = "How long a full queue may stand still before its link fails"},
    {"WB_HEARTBEAT_MS", FIELD(heartbeat_ms, NUMBER), RANGE(1, 86400000), .initial = 2000,
     .help = "The time between probes of a host; it is lost after 5 missed"},
    {"WB_LOG", FIELD(log, WORD), .initial = WB_LOG_WARN, .words = log_levels,
     .help = "How much goes to stderr"},
    {"WB_CHAOS", FIELD(chaos, NUMBER), RANGE(0, INT_MAX), .initial = -1, .words = no_chaos,
     .help = "A seed; the proxy then delays and reorders all that the contract allows"},
    {"WB_HOST_ID", FIELD(host_id, TEXT),
     .help = "A label; ranks whose labels differ count as being on different hosts"},
};
/* clang-format on */

_Static_assert(WB_COUNT(table) == WB_SETTING_COUNT, "WB_SETTING_COUNT must match the table");

typedef struct span {
    const char *start;
    int length;
} span;

static span trim(const char *start, size_t length)
{
    for (; length && isspace((unsigned char)*start); length--)
        start++;
    while (length && isspace((unsigned char)start[length - 1]))
        length--;
    return (span){start, length < INT_MAX ? (int)length : INT_MAX};
}

static span trim_string(const char *text)
{
    return text ? trim(text, strlen(text)) : (span){"", 0};
}

static span name_of(const char *assignment)
{
    return trim(assignment, strcspn(assignment, "="));
}

static const setting *find_setting(span name)
{
    for (const setting *s = table; s < table + WB_SETTING_COUNT; s++)
        if (strncmp(s->name, name.start, name.length) == 0 && !s->name[name.length])
            return s;
    return NULL;
}

static int edit_distance(span typed, const char *name)
{
    int row[32] = {0};
    const int length = (int)strnlen(name, WB_COUNT(row) - 1);
    for (int j = 0; j <= length; j++)
        row[j] = j;
    for (int i = 0; i < typed.length; i++) {
        int diagonal = row[0]++;
        for (int j = 1; j <= length; j++) {
            const int replace = diagonal + (toupper((unsigned char)typed.start[i]) != name[j - 1]);
            const int skip = 1 + (row[j] < row[j - 1] ? row[j] : row[j - 1]);
            diagonal = row[j];
            row[j] = replace < skip ? replace : skip;
        }
    }
    return row[length];
}

static const char *nearest_name(span typed)
{
    const char *nearest = table->name;
    for (const setting *s = table; s < table + WB_SETTING_COUNT; s++)
        if (edit_distance(typed, s->name) < edit_distance(typed, nearest))
            nearest = s->name;
    return nearest;
}

static void warn_of_unknown_variables(void)
{
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    if (atomic_flag_test_and_set(&warned))
        return;
    for (char **entry = environ; entry && *entry; entry++) {
        const span name = name_of(*entry);
        if (strncmp(*entry, "WB_", 3) == 0 && !find_setting(name))
            wb_log(WB_LOG_WARN, "%.*s is not a setting; the nearest is %s", name.length, name.start,
                   nearest_name(name));
    }
}

static wb_status check_list(const char *const *list)
{
    for (int i = 0; list && list[i]; i++) {
        if (!strchr(list[i], '=')) /* not quoted, since it may hold the token */
            return wb_fail(WB_ERR_ARG, "wb_options.settings[%d] must look like WB_NAME=value", i);
        const span name = name_of(list[i]);
        if (!find_setting(name))
            return wb_fail(WB_ERR_ARG,
                           "%.*s in wb_options.settings is not a setting; the nearest is %s",
                           name.length, name.start, nearest_name(name));
    }
    return WB_OK;
}

/* Finds the strongest source that sets `s`. `found` also holds a numeric option's digits. */
static wb_origin look_up(const setting *s, const wb_options *options, const wb_nccl_variable *conf,
                         wb_inherited *found, span *text)
{
    const void *option = (const char *)options + s->option_offset;
    *text = trim_string(NULL);
    if (s->option && s->kind >= TEXT)
        *text = trim_string(*(const char *const *)option);
    else if (s->option && *(const int *)option != s->option_unset)
        *text = (span){found->value,
                       snprintf(found->value, sizeof found->value, "%d", *(const int *)option)};
    if (text->length)
        return WB_ORIGIN_OPTION;

    for (const char *const *entry = options->settings; entry && *entry; entry++)
        if (strchr(*entry, '=') && find_setting(name_of(*entry)) == s)
            *text = trim_string(strchr(*entry, '=') + 1);
    if (text->length)
        return WB_ORIGIN_LIST;

    *text = trim_string(getenv(s->name));
    if (text->length)
        return WB_ORIGIN_ENVIRONMENT;

    if (!wb_inherit(s->name, conf, found))
        return WB_ORIGIN_DEFAULT;
    *text = trim_string(found->value);
    return WB_ORIGIN_INHERITED;
}

static const char *word_for(const word *words, int value)
{
    for (const word *w = words; w && w->text; w++)
        if (w->value == value)
            return w->text;
    return NULL;
}

static bool is_address(const char *text)
{
    const char *colon = strrchr(text, ':');
    if (!colon || colon == text || !isdigit((unsigned char)colon[1]))
        return false;
    char *end;
    const long port = strtol(colon + 1, &end, 10);
    return !*end && port >= 1 && port <= 65535;
}

/* Leaves `field` alone unless the value is good. */
static bool parse(const setting *s, span given, wb_origin origin, void *field)
{
    char text[WB_SETTING_TEXT_BYTES] = "";
    if (given.length >= WB_SETTING_TEXT_BYTES)
        return false;
    memcpy(text, given.start, given.length);
    if (s->kind == ADDRESS && !is_address(text))
        return false;
    if (s->kind >= TEXT) {
        memcpy(field, text, sizeof text);
        return true;
    }
    for (const word *w = s->words; w && w->text; w++) {
        if (strcasecmp(text, w->text) == 0) {
            *(int *)field = w->value;
            return true;
        }
    }
    char *end;
    const long long number = strtoll(text, &end, 10);
    const bool in_range = number >= s->min && number <= s->max;
    if (*end || s->kind == WORD || (s->kind == POWER_OF_TWO && in_range && (number & (number - 1))))
        return false;
    if (!in_range && !(origin == WB_ORIGIN_OPTION && word_for(s->words, (int)number)))
        return false;
    *(int *)field = (int)number;
    return true;
}

static void name_source(const setting *s, wb_origin origin, const wb_inherited *inherited,
                        char source[WB_INHERITED_TEXT_BYTES])
{
    const char *name = origin == WB_ORIGIN_OPTION      ? s->option
                       : origin == WB_ORIGIN_INHERITED ? inherited->source
                                                       : s->name;
    snprintf(source, WB_INHERITED_TEXT_BYTES, "%s%s", name,
             origin == WB_ORIGIN_LIST ? " in wb_options.settings" : "");
}

static wb_status reject(const setting *s, span given, const char *source)
{
    char good[128] = "";
    if (given.length >= WB_SETTING_TEXT_BYTES) /* the only way for a secret to be bad */
        return wb_fail(WB_ERR_ARG, "%s is longer than %d bytes", source, WB_SETTING_TEXT_BYTES - 1);
    int used = 0;
    for (const word *w = s->words; w && w->text; w++) {
        const bool last = s->kind == WORD && !w[1].text;
        const char *separator = !used ? "" : last ? " or " : ", ";
        used += snprintf(good + used, sizeof good - used, "%s%s", separator, w->text);
    }
    if (s->kind == ADDRESS)
        snprintf(good, sizeof good, "host:port, with a port from 1 to 65535");
    else if (s->kind != WORD)
        snprintf(good + used, sizeof good - used, "%sa %s from %d to %d", used ? " or " : "",
                 s->kind == NUMBER ? "number" : "power of two", s->min, s->max);
    return wb_fail(WB_ERR_ARG, "%s is \"%.*s\"; it must be %s", source, given.length, given.start,
                   good);
}

/* `earlier` is the status so far. If it is a failure, it is returned with its sentence
 * unchanged. */
static wb_status check_rank(wb_settings *settings, wb_status earlier)
{
    const bool has_rank = settings->origins[RANK_ROW] != WB_ORIGIN_DEFAULT;
    const bool has_nranks = settings->origins[NRANKS_ROW] != WB_ORIGIN_DEFAULT;
    const int rank = settings->rank, nranks = settings->nranks;
    if (has_rank ? has_nranks && rank < nranks : nranks == 1)
        return earlier;
    const char *rank_source = settings->sources[RANK_ROW],
               *nranks_source = settings->sources[NRANKS_ROW];
    settings->can_meet = false;
    settings->rank = 0;
    settings->origins[RANK_ROW] = WB_ORIGIN_DEFAULT;
    if (earlier != WB_OK)
        return earlier;
    if (!has_rank)
        return wb_fail(WB_ERR_ARG, "%s is %d, but neither WB_RANK nor wb_options.rank is set",
                       nranks_source, nranks);
    if (!has_nranks)
        return wb_fail(WB_ERR_ARG, "%s is %d, but neither WB_NRANKS nor wb_options.nranks is set",
                       rank_source, rank);
    return wb_fail(WB_ERR_ARG, "%s is %d; it must be from 0 to %d, since %s is %d", rank_source,
                   rank, nranks - 1, nranks_source, nranks);
}

/* Takes the rank and the size from a launcher, unless the user gave either: that user means a job
 * other than the launcher's. */
static wb_status ask_launcher(wb_settings *settings, wb_status earlier)
{
    if (!settings->can_meet || settings->origins[RANK_ROW] != WB_ORIGIN_DEFAULT ||
        settings->origins[NRANKS_ROW] != WB_ORIGIN_DEFAULT)
        return earlier;
    const wb_status status = wb_launch_read(&settings->launch);
    if (status != WB_OK) {
        settings->can_meet = false;
        return status;
    }
    if (settings->launch.launcher) {
        settings->rank = settings->launch.rank;
        settings->nranks = settings->launch.nranks;
        settings->origins[RANK_ROW] = settings->origins[NRANKS_ROW] = WB_ORIGIN_LAUNCHER;
    }
    return earlier;
}

int wb_settings_default_link_timeout_ms(int timeout_ms)
{
    return timeout_ms > DEFAULT_TIMEOUT_MS ? timeout_ms : DEFAULT_TIMEOUT_MS;
}

static void default_link_timeout(wb_settings *settings)
{
    const setting *s = find_setting(name_of("WB_LINK_TIMEOUT_MS"));
    settings->has_link_timeout = settings->origins[s - table] != WB_ORIGIN_DEFAULT;
    if (!settings->has_link_timeout)
        settings->link_timeout_ms = wb_settings_default_link_timeout_ms(settings->timeout_ms);
}

static wb_status load_one(const setting *s, const wb_options *options, const wb_nccl_variable *conf,
                          wb_settings *settings)
{
    void *field = (char *)settings + s->offset;
    char *source = settings->sources[s - table];
    if (s->kind < TEXT)
        *(int *)field = s->initial;
    wb_inherited inherited;
    span given;
    const wb_origin origin = look_up(s, options, conf, &inherited, &given);
    name_source(s, origin, &inherited, source);
    if (origin == WB_ORIGIN_INHERITED && !parse(s, given, origin, field)) {
        (void)reject(s, given, source);
        wb_warn_once("%s, so it is not followed", wb_last_error());
        name_source(s, WB_ORIGIN_DEFAULT, &inherited, source);
        return WB_OK;
    }
    if (origin != WB_ORIGIN_DEFAULT && !parse(s, given, origin, field)) {
        settings->can_meet &= !s->needed_to_meet;
        return reject(s, given, source);
    }
    settings->origins[s - table] = origin;
    settings->hca_by_local_rank |= origin == WB_ORIGIN_INHERITED && inherited.by_local_rank;
    return WB_OK;
}

wb_status wb_settings_load(const wb_options *options, wb_settings *settings)
{
    *settings = (wb_settings){.can_meet = true};
    /* WB_LOG comes first, since it may silence the warnings about NCCL's files. */
    (void)load_one(find_setting(name_of("WB_LOG")), options, NULL, settings);
    wb_log_set_level((wb_log_level)settings->log);
    wb_nccl_variable *conf;
    wb_outcome outcome = wb_outcome_of(wb_nccl_conf_read(&conf));
    wb_outcome_set(&outcome, check_list(options->settings));
    for (const setting *s = table; s < table + WB_SETTING_COUNT; s++)
        wb_outcome_set(&outcome, load_one(s, options, conf, settings));
    default_link_timeout(settings);
    warn_of_unknown_variables();
    wb_warn_of_ignored_variables(conf);
    wb_nccl_conf_free(conf);
    return check_rank(settings, ask_launcher(settings, wb_outcome_get(&outcome)));
}

void wb_settings_for_local_rank(wb_settings *settings, int local_rank)
{
    if (settings->hca_by_local_rank)
        wb_name_filter_keep_nth(settings->hca, local_rank);
    settings->hca_by_local_rank = false;
}

const char *wb_settings_source(const wb_settings *settings, const char *name)
{
    const ptrdiff_t row = find_setting(name_of(name)) - table;
    return settings->origins[row] == WB_ORIGIN_INHERITED ? settings->sources[row] : name;
}

wb_setting_info wb_settings_describe(const wb_settings *settings, int index)
{
    const setting *s = &table[index];
    const char *const origin_names[] = {
        [WB_ORIGIN_DEFAULT] = "default",         [WB_ORIGIN_INHERITED] = settings->sources[index],
        [WB_ORIGIN_ENVIRONMENT] = "environment", [WB_ORIGIN_LIST] = "wb_options.settings",
        [WB_ORIGIN_OPTION] = s->option,          [WB_ORIGIN_LAUNCHER] = settings->launch.name,
    };
    const wb_origin origin = settings->origins[index];
    wb_setting_info info = {s->name, s->help, origin, origin_names[origin], ""};
    const void *field = (const char *)settings + s->offset;
    const char *text = s->kind >= TEXT ? field : word_for(s->words, *(const int *)field);
    if (text)
        snprintf(info.value, sizeof info.value, "%s",
                 s->kind == SECRET && *text ? "(hidden)" : text);
    else
        snprintf(info.value, sizeof info.value, "%d", *(const int *)field);
    return info;
}

const char *wb_engine_name(wb_engine_kind kind)
{
    const char *name = word_for(engines, (int)kind);
    return name ? name : "unknown";
}
