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
    WB_TRY(wb_socket_listen(&fields.address, &listener));
    unused_id *entry = malloc(sizeof *entry);
    if (!entry) {
        wb_socket_stop_listening(&listener);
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

static wb_status rendezvous_from_id(const wb_id *id, wb_rendezvous *rendezvous)
{
    id_fields fields;
    memcpy(&fields, id, sizeof fields);
    if (fields.checksum != id_checksum(id))
        return wb_fail(WB_ERR_ARG, "the id is damaged or did not come from wb_id_create");
    *rendezvous = (wb_rendezvous){.addresses = {fields.address},
                                  .count = 1,
                                  .secret = fields.secret,
                                  .from_id = true,
                                  .owner_pid = fields.pid};
    wb_address_format(&fields.address, rendezvous->name);
    return WB_OK;
}

/* Takes the listener that wb_id_create opened, or returns -1 if the id is used up. A forked child
 * always gets -1: it has the list, but has closed the sockets. */
static int claim_listener(const wb_rendezvous *rendezvous)
{
    if (rendezvous->owner_pid != getpid())
        return -1;
    pthread_mutex_lock(&unused_ids_lock);
    unused_id **at = &unused_ids;
    while (*at && memcmp(&(*at)->secret, &rendezvous->secret, sizeof rendezvous->secret) != 0)
        at = &(*at)->next;
    unused_id *entry = *at;
    if (entry)
        *at = entry->next;
    pthread_mutex_unlock(&unused_ids_lock);
    const int listener = entry ? entry->listener : -1;
    free(entry);
    return listener;
}

static wb_status take_id_listener(const wb_rendezvous *rendezvous, int *listener)
{
    if (rendezvous->owner_pid != getpid())
        return wb_fail(WB_ERR_ARG,
                       "the id was made in another process (%d); call wb_id_create in rank 0's",
                       rendezvous->owner_pid);
    *listener = claim_listener(rendezvous);
    if (*listener < 0)
        return wb_fail(WB_ERR_ARG, "the id is used up: each communicator needs a new one");
    return WB_OK;
}

wb_status wb_id_destroy(const wb_id *id)
{
    if (!id)
        return wb_fail(WB_ERR_ARG, "wb_id_destroy: id is NULL");
    wb_rendezvous rendezvous = {0};
    WB_TRY(rendezvous_from_id(id, &rendezvous));
    int listener = claim_listener(&rendezvous);
    wb_socket_stop_listening(&listener);
    return WB_OK;
}

wb_status wb_rendezvous_open(const wb_rendezvous *rendezvous, int *listener)
{
    if (rendezvous->from_id)
        return take_id_listener(rendezvous, listener);
    if (rendezvous->unix_name)
        return wb_socket_listen_unix(rendezvous->unix_name, listener);
    wb_address address;
    for (int i = 0; wb_rendezvous_candidate(rendezvous, i, &address); i++) {
        if (wb_socket_listen(&address, listener) == WB_OK)
            return WB_OK;
        if (errno == EADDRINUSE) /* on to the next port */
            i += rendezvous->count - 1 - i % rendezvous->count;
    }
    return wb_fail(WB_ERR_SYSTEM, "rank 0 %s", wb_last_error());
}

typedef struct announcement {
    int32_t rank, status;
    wb_id id;
    char error[248];
} announcement;

static wb_status read_announcements(const announcement *all, int nranks, wb_rendezvous *rendezvous)
{
    for (int rank = 0; rank < nranks; rank++)
        if (all[rank].rank != rank)
            return wb_fail(WB_ERR_MISMATCH,
                           "the allgather callback put rank %d in place %d: ranks must be "
                           "distinct and in the callback's order",
                           all[rank].rank, rank);
    if (all->status != WB_OK)
        return wb_fail((wb_status)all->status, "rank 0: %.*s", (int)sizeof all->error, all->error);
    return rendezvous_from_id(&all->id, rendezvous);
}

static wb_status rendezvous_from_allgather(const wb_options *options, const wb_settings *settings,
                                           wb_rendezvous *rendezvous)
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
               : read_announcements(all, settings->nranks, rendezvous);
    free(all);

    if (status != WB_OK && mine.rank == 0 && mine.status == WB_OK)
        wb_id_destroy(&mine.id);
    return status;
}

/* Debian resolves a host's own name to 127.0.1.1, which other hosts cannot reach. So rank 0 listens
 * on every address. The other ranks of its host dial a real interface, since a rank advertises the
 * address that it dialled from. */
static wb_status leave_loopback(const wb_settings *settings, wb_rendezvous *rendezvous)
{
    const in_port_t port = *wb_address_port(rendezvous->addresses);
    WB_TRY(wb_address_of_interface(settings->ifname, rendezvous->addresses));
    rendezvous->count = 1;
    if (settings->rank == 0 && !wb_rendezvous_is_loopback(rendezvous))
        rendezvous->addresses[0] =
            (wb_address){.v6.sin6_family = rendezvous->addresses->any.sa_family};
    *wb_address_port(rendezvous->addresses) = port;
    return WB_OK;
}

wb_status wb_rendezvous_find(const wb_options *options, const wb_settings *settings,
                             wb_rendezvous *rendezvous)
{
    const bool has_address = options->address && *options->address;
    if (!!options->id + has_address + !!options->allgather > 1)
        return wb_fail(WB_ERR_ARG, "set only one of the options id, address and allgather");
    if (options->id)
        return rendezvous_from_id(options->id, rendezvous);
    if (settings->nranks == 1)
        return WB_OK;
    if (options->allgather)
        return rendezvous_from_allgather(options, settings, rendezvous);
    if (!*settings->address && !settings->launch.launcher)
        return wb_fail(WB_ERR_ARG,
                       "%d ranks need a way to find rank 0: set WB_ADDRESS=host:port, or one of "
                       "the options id, address and allgather",
                       settings->nranks);
    if (*settings->address) {
        WB_TRY(wb_rendezvous_from_address(settings->address, rendezvous));
        WB_TRY(wb_secret_at_address(settings, &rendezvous->secret));
    } else {
        WB_TRY(wb_rendezvous_from_launch(&settings->launch, settings->token, rendezvous));
    }
    return rendezvous->own_name ? leave_loopback(settings, rendezvous) : WB_OK;
}
