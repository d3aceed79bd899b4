/* The WB_ settings: one table behind parsing, listings and the manual. */
#ifndef WB_HOST_CONFIG_SETTINGS_H
#define WB_HOST_CONFIG_SETTINGS_H

#include <warpbell.h>

#include "config/inherited.h"
#include "config/launcher.h"

#define WB_SETTING_TEXT_BYTES 256
#define WB_SETTING_COUNT 27

typedef enum wb_doorbell { WB_DOORBELL_AUTO, WB_DOORBELL_GPU, WB_DOORBELL_CPU } wb_doorbell;
typedef enum wb_engine_kind {
    WB_ENGINE_AUTO,
    WB_ENGINE_MLX5,
    WB_ENGINE_VERBS,
    WB_ENGINE_COPY,
    WB_ENGINE_FABRIC
} wb_engine_kind;

typedef enum wb_connect_policy { WB_CONNECT_ALL, WB_CONNECT_RAIL } wb_connect_policy;

typedef enum wb_origin {
    WB_ORIGIN_DEFAULT,
    WB_ORIGIN_INHERITED,
    WB_ORIGIN_LAUNCHER,
    WB_ORIGIN_ENVIRONMENT,
    WB_ORIGIN_LIST,
    WB_ORIGIN_OPTION
} wb_origin;

typedef struct wb_settings {
    int rank, nranks; /* 0 of 1 when neither is given */
    int max_ranks;    /* 0 means nranks */
    int connect;      /* wb_connect_policy */
    int adapters;     /* the most that a rank uses under mlx5 and verbs; -1: choose */
    int device;       /* an ordinal, WB_DEVICE_AUTO or WB_DEVICE_CPU */
    int p2p;          /* 0 queues every peer but self */
    int mnnvl;        /* 0 maps no peer on another machine */
    int engine;       /* wb_engine_kind */
    int doorbell;     /* wb_doorbell */
    int helper;       /* 0 makes the proxy's copies in the program's context */
    int fabric_rma;   /* 0 sends all data through pinned memory */
    int gid_index, pkey_index, traffic_class; /* -1: choose */
    int service_level;
    int channels, queue_depth;
    int timeout_ms, link_timeout_ms, heartbeat_ms;
    int chaos; /* a seed, or -1 */
    int log;   /* wb_log_level */

    /* Empty when unset. */
    char address[WB_SETTING_TEXT_BYTES];
    char token[WB_SETTING_TEXT_BYTES];
    char ifname[WB_SETTING_TEXT_BYTES];
    char hca[WB_SETTING_TEXT_BYTES];
    char host_id[WB_SETTING_TEXT_BYTES];

    bool hca_by_local_rank; /* `hca` lists a port for each; see wb_settings_for_local_rank */

    /* False when a bad value leaves this rank unable to find the others and tell them. */
    bool can_meet;

    bool has_link_timeout; /* otherwise link_timeout_ms follows timeout_ms */

    wb_launch launch; /* its launcher is NULL unless the rank came from one */

    /* In the table's order. A source is what the user wrote, such as "NCCL_IB_TC". */
    wb_origin origins[WB_SETTING_COUNT];
    char sources[WB_SETTING_COUNT][WB_INHERITED_TEXT_BYTES];
} wb_settings;

/* Fills every field, from the options' fields, their settings list, the environment, inherited
 * variables or the launcher's, and the defaults, in that order, and sets the log level. `options`
 * has this library's size. On a bad value it returns WB_ERR_ARG for the first, and the field keeps
 * its default. */
wb_status wb_settings_load(const wb_options *options, wb_settings *settings);

/* Narrows `hca` to this rank's port, if it lists one for each local rank. */
void wb_settings_for_local_rank(wb_settings *settings, int local_rank);

/* What to change in order to change the setting `name`: the variable that it was inherited from,
 * else `name` itself. Messages name this. */
const char *wb_settings_source(const wb_settings *settings, const char *name);

/* The link timeout when the user sets none. A link fails for good, so it should outlast the
 * caller's own timeout when a peer is only stopped. A short timeout, which may be meant for
 * polling, does not shorten it. */
int wb_settings_default_link_timeout_ms(int timeout_ms);

typedef struct wb_setting_info {
    const char *name, *help;
    wb_origin origin;
    const char *origin_name;           /* such as "environment", "Slurm" or "NCCL_IB_HCA" */
    char value[WB_SETTING_TEXT_BYTES]; /* empty when unset; never the token itself */
} wb_setting_info;

/* `index` is below WB_SETTING_COUNT. */
wb_setting_info wb_settings_describe(const wb_settings *settings, int index);

const char *wb_engine_name(wb_engine_kind kind);

static inline int wb_settings_max_ranks(const wb_settings *settings)
{
    return settings->max_ranks > settings->nranks ? settings->max_ranks : settings->nranks;
}

#endif
