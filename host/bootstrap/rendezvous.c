/* The ways to find rank 0: an id, an id spread by the caller's all-gather, an address, a launcher.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/os.h"
#include "bootstrap/net.h"

typedef struct id_fields {
    uint64_t checksum; /* of the rest */
    wb_secret secret;
    wb_address address;
    int32_t pid;
} id_fields;
_Static_assert(sizeof(id_fields) <= sizeof(wb_id), "an id holds its fields");

typedef struct unused_id {
    struct unused_id *next;
    wb_secret secret;
    int listener;
} unused_id;

static pthread_mutex_t unused_ids_lock = PTHREAD_MUTEX_INITIALIZER;
static unused_id *unused_ids;

static uint64_t id_checksum(const wb_id *id)
{
    return wb_hash(0, id->opaque + sizeof(uint64_t), sizeof *id - sizeof(uint64_t));
}

static wb_status make_id(const char *ifname, wb_id *id)
{
    id_fields fields = {.pid = getpid()};
    int listener;
    WB_TRY(wb_random(&fields.secret, sizeof fields.secret));
    WB_TRY(wb_address_of_interface(ifname, &fields.address));
    WB_TRY(wb_listen(&fields.address, &listener));
    unused_id *entry = malloc(sizeof *entry);
    if (!entry) {
        wb_close_listener(&listener);
        return wb_fail_nomem("an id");
    }
    pthread_mutex_lock(&unused_ids_lock);
    *entry = (unused_id){unused_ids, fields.secret, listener};
    unused_ids = entry;
    pthread_mutex_unlock(&unused_ids_lock);

    memset(id, 0, sizeof *id);
    memcpy(id, &fields, sizeof fields);
    fields.checksum = id_checksum(id);
    memcpy(id, &fields.checksum, sizeof fields.checksum);
    return WB_OK;
}

wb_status wb_id_create(wb_id *id)
{
    if (!id)
        return wb_fail(WB_ERR_ARG, "wb_id_create: id is NULL");
    const wb_options options = WB_OPTIONS_INIT;
    wb_settings settings;
    /* A bad setting is left to wb_comm_create, which can tell every rank about it. */
    (void)wb_settings_load(&options, &settings);
    return make_id(settings.ifname, id);
}

static wb_status venue_from_id(const wb_id *id, wb_venue *venue)
{
    id_fields fields;
    memcpy(&fields, id, sizeof fields);
    if (fields.checksum != id_checksum(id))
        return wb_fail(WB_ERR_ARG, "the id is damaged or did not come from wb_id_create");
    *venue = (wb_venue){.addresses = {fields.address},
                        .count = 1,
                        .secret = fields.secret,
                        .from_id = true,
                        .owner_pid = fields.pid};
    wb_address_format(&fields.address, venue->name);
    return WB_OK;
}

/* -1 if the id is used up. A forked child has the list, but not its sockets. */
static int claim_listener(const wb_venue *venue)
{
    if (venue->owner_pid != getpid())
        return -1;
    pthread_mutex_lock(&unused_ids_lock);
    unused_id **at = &unused_ids;
    while (*at && memcmp(&(*at)->secret, &venue->secret, sizeof venue->secret) != 0)
        at = &(*at)->next;
    unused_id *entry = *at;
    if (entry)
        *at = entry->next;
    pthread_mutex_unlock(&unused_ids_lock);
    const int listener = entry ? entry->listener : -1;
    free(entry);
    return listener;
}

static wb_status take_id_listener(const wb_venue *venue, int *listener)
{
    if (venue->owner_pid != getpid())
        return wb_fail(WB_ERR_ARG,
                       "the id was made in another process (%d); call wb_id_create in rank 0's",
                       venue->owner_pid);
    *listener = claim_listener(venue);
    if (*listener < 0)
        return wb_fail(WB_ERR_ARG, "the id is used up: each communicator needs a new one");
    return WB_OK;
}

wb_status wb_id_destroy(const wb_id *id)
{
    if (!id)
        return wb_fail(WB_ERR_ARG, "wb_id_destroy: id is NULL");
    wb_venue venue = {0};
    WB_TRY(venue_from_id(id, &venue));
    int listener = claim_listener(&venue);
    wb_close_listener(&listener);
    return WB_OK;
}

wb_status wb_venue_open(const wb_venue *venue, int *listener)
{
    if (venue->from_id)
        return take_id_listener(venue, listener);
    if (venue->unix_name)
        return wb_listen_unix(venue->unix_name, listener);
    wb_address address;
    for (int i = 0; wb_venue_candidate(venue, i, &address); i++) {
        if (wb_listen(&address, listener) == WB_OK)
            return WB_OK;
        if (errno == EADDRINUSE) /* on to the next port */
            i += venue->count - 1 - i % venue->count;
    }
    return wb_fail(WB_ERR_SYSTEM, "rank 0 %s", wb_last_error());
}

typedef struct announcement {
    int32_t rank, status;
    wb_id id;
    char error[248];
} announcement;

static wb_status read_announcements(const announcement *all, int nranks, wb_venue *venue)
{
    for (int rank = 0; rank < nranks; rank++)
        if (all[rank].rank != rank)
            return wb_fail(WB_ERR_MISMATCH,
                           "the allgather callback put rank %d in place %d: ranks must be "
                           "distinct and in the callback's order",
                           all[rank].rank, rank);
    if (all->status != WB_OK)
        return wb_fail((wb_status)all->status, "rank 0: %.*s", (int)sizeof all->error, all->error);
    return venue_from_id(&all->id, venue);
}

static wb_status venue_from_allgather(const wb_options *options, const wb_settings *settings,
                                      wb_venue *venue)
{
    announcement mine = {.rank = settings->rank};
    announcement *all = calloc((size_t)settings->nranks, sizeof *all);
    if (!all)
        return wb_fail_nomem("the allgather callback");
    if (mine.rank == 0)
        mine.status = make_id(settings->ifname, &mine.id);
    if (mine.status != WB_OK)
        snprintf(mine.error, sizeof mine.error, "%s", wb_last_error());

    const int result = options->allgather(&mine, all, sizeof mine, options->allgather_arg);
    const wb_status status =
        result ? wb_fail(WB_ERR_SYSTEM, "the allgather callback failed with %d", result)
               : read_announcements(all, settings->nranks, venue);
    free(all);

    if (status != WB_OK && mine.rank == 0 && mine.status == WB_OK)
        wb_id_destroy(&mine.id);
    return status;
}

/* Debian resolves a host's own name to 127.0.1.1, where other hosts would find nobody. So rank 0
 * listens on every address, and its neighbours dial, and so advertise, a real interface. */
static wb_status leave_loopback(const wb_settings *settings, wb_venue *venue)
{
    const in_port_t port = *wb_address_port(venue->addresses);
    WB_TRY(wb_address_of_interface(settings->ifname, venue->addresses));
    venue->count = 1;
    if (settings->rank == 0 && !wb_venue_is_loopback(venue))
        venue->addresses[0] = (wb_address){.v6.sin6_family = venue->addresses->any.sa_family};
    *wb_address_port(venue->addresses) = port;
    return WB_OK;
}

wb_status wb_venue_find(const wb_options *options, const wb_settings *settings, wb_venue *venue)
{
    const bool has_address = options->address && *options->address;
    if (!!options->id + has_address + !!options->allgather > 1)
        return wb_fail(WB_ERR_ARG, "set only one of the options id, address and allgather");
    if (options->id)
        return venue_from_id(options->id, venue);
    if (settings->nranks == 1)
        return WB_OK;
    if (options->allgather)
        return venue_from_allgather(options, settings, venue);
    if (!*settings->address && !settings->launch.launcher)
        return wb_fail(WB_ERR_ARG,
                       "%d ranks need a way to find rank 0: set WB_ADDRESS=host:port, or one of "
                       "the options id, address and allgather",
                       settings->nranks);
    if (*settings->address) {
        WB_TRY(wb_venue_from_address(settings->address, venue));
        WB_TRY(wb_secret_at_address(settings, &venue->secret));
    } else {
        WB_TRY(wb_venue_from_launch(&settings->launch, settings->token, venue));
    }
    return venue->own_name ? leave_loopback(settings, venue) : WB_OK;
}
