#include "config/inherited.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/error.h"
#include "base/os.h"

typedef enum syntax {
    OURS,
    C_NUMBER,    /* 0x and 0 prefixes count, and -1 means unset */
    EXACT_NAMES, /* a filter whose names are no prefixes, though it has no = */
    PE_MAPPING,  /* the same, as name:port:count */
    OFF_IF_ZERO,
    OFF_IF_TRUE
} syntax;

typedef struct stand_in {
    const char *setting, *name;
    syntax syntax;
} stand_in;

/* NVSHMEM's come first: a site that sets both means those for expert traffic. */
static const stand_in stand_ins[] = {
    {"WB_IFNAME", "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", OURS},
    {"WB_IFNAME", "NCCL_SOCKET_IFNAME", OURS},
    {"WB_MNNVL", "NVSHMEM_DISABLE_MNNVL", OFF_IF_TRUE},
    {"WB_MNNVL", "NCCL_MNNVL_ENABLE", OFF_IF_ZERO},
    {"WB_HCA", "NVSHMEM_HCA_LIST", EXACT_NAMES},
    {"WB_HCA", "NVSHMEM_HCA_PE_MAPPING", PE_MAPPING},
    {"WB_HCA", "NCCL_IB_HCA", OURS},
    {"WB_HCA", "NVSHMEM_HCA_PREFIX", OURS}, /* it only names a maker's adapters, so it is last */
    {"WB_GID_INDEX", "NVSHMEM_IB_GID_INDEX", C_NUMBER},
    {"WB_GID_INDEX", "NCCL_IB_GID_INDEX", C_NUMBER},
    {"WB_PKEY_INDEX", "NCCL_IB_PKEY", C_NUMBER},
    {"WB_TRAFFIC_CLASS", "NVSHMEM_IB_TRAFFIC_CLASS", C_NUMBER},
    {"WB_TRAFFIC_CLASS", "NCCL_IB_TC", C_NUMBER},
    {"WB_SERVICE_LEVEL", "NVSHMEM_IB_SL", C_NUMBER},
    {"WB_SERVICE_LEVEL", "NCCL_IB_SL", C_NUMBER},
};

static const struct {
    const char *name, *harmless, *instead;
} ignored[] = {
    {"NCCL_IB_ADDR_FAMILY", "AF_INET", "WB_GID_INDEX"},
    {"NCCL_IB_ADDR_RANGE", "::/0", "WB_GID_INDEX"},
    {"NCCL_IB_ROCE_VERSION_NUM", "2", "WB_GID_INDEX"},
    {"NCCL_IB_ROUTABLE_FLID_GID_INDEX", "1", "WB_GID_INDEX"},
    {"NCCL_IB_DISABLE", "0", "WB_ENGINE"},
    {"NCCL_P2P_DISABLE", "0", "WB_P2P"},
    {"NCCL_SOCKET_FAMILY", "AF_INET", "WB_ADDRESS"},
    {"NCCL_MNNVL_CLIQUE_ID", "-1", "WB_HOST_ID"},
    {"NCCL_MNNVL_UUID", "-1", "WB_HOST_ID"},
    {"NVSHMEM_BOOTSTRAP_UID_SOCK_FAMILY", "AF_INET", "WB_ADDRESS"},
    {"NVSHMEM_IB_ADDR_FAMILY", "AF_INET", "WB_GID_INDEX"},
    {"NVSHMEM_IB_ADDR_RANGE", "::/0", "WB_GID_INDEX"},
    {"NVSHMEM_IB_ROCE_VERSION_NUM", "2", "WB_GID_INDEX"},
};

/* False if the text is blank. */
static bool take(const char *text, const char *name, const char *file, wb_inherited *found)
{
    while (isspace((unsigned char)*text))
        text++;
    size_t length = strlen(text);
    while (length && isspace((unsigned char)text[length - 1]))
        length--;
    *found = (wb_inherited){0};
    memcpy(found->value, text, length < sizeof found->value ? length : sizeof found->value - 1);
    snprintf(found->source, sizeof found->source, "%s%s%s", name, *file ? " in " : "", file);
    return length > 0;
}

static bool look_up(const char *name, const wb_nccl_variable *conf, wb_inherited *found)
{
    const char *text = getenv(name);
    if (text)
        return take(text, name, "", found);
    const wb_nccl_variable *entry = wb_nccl_conf_find(conf, name);
    return entry && take(entry->value, name, entry->file, found);
}

/* NVSHMEM takes any word for true that does not begin like 0, no or false. */
static bool is_true(const char *text)
{
    return !strchr("0nNfF", *text);
}

static bool deals_to_local_ranks(const wb_nccl_variable *conf)
{
    wb_inherited enabled;
    return look_up("NVSHMEM_ENABLE_NIC_PE_MAPPING", conf, &enabled) && is_true(enabled.value);
}

/* False if the value leaves the choice to us. What cannot be translated stays, for the warning. */
static bool translate(syntax from, const wb_nccl_variable *conf, wb_inherited *found)
{
    const wb_inherited given = *found;
    char *end;
    const long long number = strtoll(given.value, &end, 0);
    const bool excludes = *given.value == '^',
               is_number = end != given.value && (from == C_NUMBER || from == OFF_IF_ZERO || !*end);
    const char *names = given.value + strspn(given.value, "^=");
    if (is_number && *end)
        wb_warn_once("%s is \"%s\", of which only the number counts, as with NCCL", given.source,
                     given.value);
    if (from == C_NUMBER && is_number)
        snprintf(found->value, sizeof found->value, "%lld", number);
    else if (from == OFF_IF_ZERO && is_number)
        snprintf(found->value, sizeof found->value, "%d", number != 0);
    else if (from == OFF_IF_TRUE)
        snprintf(found->value, sizeof found->value, "0");
    else if (from == EXACT_NAMES || from == PE_MAPPING)
        snprintf(found->value, sizeof found->value, "%s=%s", excludes ? "^" : "", names);
    found->by_local_rank =
        !excludes && (from == PE_MAPPING || (from == EXACT_NAMES && deals_to_local_ranks(conf)));
    return from == OFF_IF_TRUE ? is_true(given.value) : !(is_number && number == -1);
}

bool wb_inherit(const char *setting, const wb_nccl_variable *conf, wb_inherited *found)
{
    for (const stand_in *each = stand_ins; each < stand_ins + WB_COUNT(stand_ins); each++)
        if (strcmp(each->setting, setting) == 0 && look_up(each->name, conf, found) &&
            translate(each->syntax, conf, found))
            return true;
    return false;
}

const char *wb_inherited_name(const char *setting, int index)
{
    for (const stand_in *each = stand_ins; each < stand_ins + WB_COUNT(stand_ins); each++)
        if (strcmp(each->setting, setting) == 0 && index-- == 0)
            return each->name;
    return NULL;
}

void wb_warn_of_ignored_variables(const wb_nccl_variable *conf)
{
    wb_inherited found;
    for (size_t i = 0; i < WB_COUNT(ignored); i++)
        if (look_up(ignored[i].name, conf, &found) &&
            strcasecmp(found.value, ignored[i].harmless) != 0)
            wb_warn_once("%s is \"%s\", which Warpbell does not follow; %s makes that choice",
                         found.source, found.value, ignored[i].instead);
}
