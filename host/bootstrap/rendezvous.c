/* The ways to find rank 0: an id, an id spread by the caller's all-gather, an address, a launcher.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/os.h"
#include "bootstrap/net.h"

enum { ID_ADDRESS_BYTES = 92, RESOLVE_AGAIN_MS = 250 };

typedef struct id_fields {
    uint64_t checksum; /* of the rest */
    wb_secret secret;
    int32_t pid;
    in_port_t port;
    uint16_t is_ipv6; /* a bit for each address */
    uint8_t count, on_all_addresses;
    uint16_t max_ranks;                  /* of the job, in an invitation; otherwise 0 */
    uint8_t addresses[ID_ADDRESS_BYTES]; /* end to end, best first */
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

/* Takes as many as fit. */
static void pack_addresses(const wb_addresses *list, id_fields *fields)
{
    size_t used = 0;
    for (const wb_address *each = list->each; each < list->each + list->count; each++) {
        const bool v6 = each->any.sa_family == AF_INET6;
        const size_t bytes = v6 ? sizeof each->v6.sin6_addr : sizeof each->v4.sin_addr;
        if (used + bytes > sizeof fields->addresses)
            continue;
        memcpy(fields->addresses + used, v6 ? (void *)&each->v6.sin6_addr : &each->v4.sin_addr,
               bytes);
        used += bytes;
        fields->is_ipv6 |= (uint16_t)(v6 << fields->count++);
    }
}

static void unpack_addresses(const id_fields *fields, wb_addresses *list)
{
    size_t used = 0;
    for (list->count = 0; list->count < fields->count && list->count < WB_MAX_ADDRESSES;) {
        const bool v6 = fields->is_ipv6 >> list->count & 1;
        wb_address *each = &list->each[list->count];
        const size_t bytes = v6 ? sizeof each->v6.sin6_addr : sizeof each->v4.sin_addr;
        if (used + bytes > sizeof fields->addresses)
            return;
        each->any.sa_family = v6 ? AF_INET6 : AF_INET;
        *wb_address_port(each) = fields->port;
        memcpy(v6 ? (void *)&each->v6.sin6_addr : &each->v4.sin_addr, fields->addresses + used,
               bytes);
        used += bytes;
        list->count++;
    }
}

static wb_status make_id_at(const wb_addresses *offered, int max_ranks, wb_id *id)
{
    id_fields fields;
    memset(&fields, 0, sizeof fields); /* its padding goes to other hosts too */
    fields.pid = getpid();
    int listener;
    WB_TRY(wb_random(&fields.secret, sizeof fields.secret));
    wb_address bound = offered->each[0];
    fields.on_all_addresses = offered->count > 1;
    fields.max_ranks = (uint16_t)max_ranks;
    WB_TRY(fields.on_all_addresses ? wb_socket_listen_everywhere(0, &bound, &listener)
                                   : wb_socket_listen(&bound, &listener));
    fields.port = *wb_address_port(&bound);
    pack_addresses(offered, &fields);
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

static wb_status make_id(const wb_settings *settings, wb_id *id)
{
    wb_addresses offered;
    WB_TRY(wb_addresses_of_host(settings, &offered));
    return make_id_at(&offered, 0, id);
}

wb_status wb_rendezvous_invite(const wb_settings *settings, const wb_address *address, wb_id *id)
{
    wb_addresses offered = {.count = 1};
    if (address) {
        offered.each[0] = *address;
        *wb_address_port(offered.each) = 0;
    } else {
        WB_TRY(wb_addresses_of_host(settings, &offered));
    }
    return make_id_at(&offered, wb_settings_max_ranks(settings), id);
}

int wb_invitation_max_ranks(const wb_id *id)
{
    id_fields fields;
    memcpy(&fields, id, sizeof fields);
    return fields.checksum == id_checksum(id) ? fields.max_ranks : 0;
}

wb_status wb_id_create(wb_id *id)
{
    if (!id)
        return wb_fail(WB_ERR_ARG, "wb_id_create: id is NULL");
    const wb_options options = WB_OPTIONS_INIT;
    wb_settings settings;
    /* A bad setting is left to wb_comm_create, which can tell every rank about it. */
    (void)wb_settings_load(&options, &settings);
    return make_id(&settings, id);
}

wb_status wb_rendezvous_from_id(const wb_id *id, wb_rendezvous *rendezvous)
{
    id_fields fields;
    memcpy(&fields, id, sizeof fields);
    if (fields.checksum != id_checksum(id))
        return wb_fail(WB_ERR_ARG, "the id is damaged or did not come from wb_id_create");
    *rendezvous = (wb_rendezvous){.secret = fields.secret,
                                  .on_all_addresses = fields.on_all_addresses,
                                  .from_id = true,
                                  .is_invitation = fields.max_ranks != 0,
                                  .owner_pid = fields.pid};
    unpack_addresses(&fields, &rendezvous->addresses);
    wb_address_format(rendezvous->addresses.each, rendezvous->name);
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
    WB_TRY(wb_rendezvous_from_id(id, &rendezvous));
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
    const int count = rendezvous->addresses.count;
    wb_address address;
    for (int i = 0;
         rendezvous->on_all_addresses && wb_rendezvous_candidate(rendezvous, i, &address);
         i += count)
        if (wb_socket_listen_everywhere(*wb_address_port(&address), &address, listener) == WB_OK)
            return WB_OK;
    for (int i = 0; wb_rendezvous_candidate(rendezvous, i, &address); i++) {
        if (wb_socket_listen(&address, listener) == WB_OK)
            return WB_OK;
        if (errno == EADDRINUSE) /* on to the next port */
            i += count - 1 - i % count;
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
    return wb_rendezvous_from_id(&all->id, rendezvous);
}

static wb_status rendezvous_from_allgather(const wb_options *options, const wb_settings *settings,
                                           wb_rendezvous *rendezvous)
{
    announcement mine = {.rank = settings->rank};
    announcement *all = calloc((size_t)settings->nranks, sizeof *all);
    if (!all)
        return wb_fail_nomem("the allgather callback");
    if (mine.rank == 0)
        mine.status = make_id(settings, &mine.id);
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

/* A name may mean another address on each host, and Debian's own name means loopback. An address
 * that the user spelt out is kept to, unless it is not this host's: it may be forwarded here. */
static wb_status from_setting(const wb_settings *settings, const char *source,
                              wb_rendezvous *rendezvous)
{
    if (wb_rendezvous_from_address(settings->address, rendezvous) != WB_OK)
        return wb_fail(WB_ERR_ARG, "%s: %s", source, wb_last_error());
    rendezvous->source = source;
    rendezvous->on_all_addresses =
        !rendezvous->is_literal || !wb_rendezvous_names_this_host(rendezvous);
    return wb_secret_at_address(settings, &rendezvous->secret);
}

/* A pod's name resolves only once that pod is up. */
static wb_status from_address_or_launch(const wb_settings *settings, const char *source,
                                        int64_t deadline_ms, wb_rendezvous *rendezvous)
{
    for (;; wb_sleep_us(RESOLVE_AGAIN_MS * 1000)) {
        rendezvous->unresolved = false;
        const wb_status status =
            *settings->address
                ? from_setting(settings, source, rendezvous)
                : wb_rendezvous_from_launch(&settings->launch, settings->token, rendezvous);
        if (status == WB_OK || !rendezvous->unresolved)
            return status;
        if (wb_now_ms() + RESOLVE_AGAIN_MS >= deadline_ms)
            return wb_fail(WB_ERR_TIMEOUT, "timed out: %s", wb_last_error());
        wb_warn_once("trying again until WB_TIMEOUT_MS: %s", wb_last_error());
    }
}

bool wb_allows_only_loopback(const wb_settings *settings)
{
    wb_addresses allowed;
    return *settings->ifname && wb_addresses_of_host(settings, &allowed) == WB_OK &&
           wb_address_is_loopback(allowed.each);
}

bool wb_rendezvous_names_this_host(const wb_rendezvous *rendezvous)
{
    for (int i = 0; i < rendezvous->addresses.count; i++)
        if (wb_address_is_own(&rendezvous->addresses.each[i]) ||
            wb_address_is_wildcard(&rendezvous->addresses.each[i]))
            return true;
    return false;
}

wb_status wb_rendezvous_find(const wb_options *options, const wb_settings *settings,
                             int64_t deadline_ms, wb_rendezvous *rendezvous)
{
    const bool has_address = options->address && *options->address;
    if (!!options->id + has_address + !!options->allgather > 1)
        return wb_fail(WB_ERR_ARG, "set only one of the options id, address and allgather");
    if (options->id)
        return wb_rendezvous_from_id(options->id, rendezvous);
    if (settings->nranks == 1)
        return WB_OK;
    if (options->allgather)
        return rendezvous_from_allgather(options, settings, rendezvous);
    if (!*settings->address && !settings->launch.launcher)
        return wb_fail(WB_ERR_ARG,
                       "%d ranks need a way to find rank 0: set WB_ADDRESS=host:port, or one of "
                       "the options id, address and allgather",
                       settings->nranks);
    WB_TRY(from_address_or_launch(settings, has_address ? "wb_options.address" : "WB_ADDRESS",
                                  deadline_ms, rendezvous));
    rendezvous->on_all_addresses &= !wb_allows_only_loopback(settings);
    return WB_OK;
}
