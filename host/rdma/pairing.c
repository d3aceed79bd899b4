#include "rdma/pairing.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"

typedef struct port_use {
    bool open_to_choice;
    /* Some GPU has no nearer port. That is seldom true of a storage adapter, so it is chosen
     * last. */
    bool is_home;
    int gpus, gpus_on_adapter;
} port_use;

typedef struct pairing {
    const wb_place *gpus;
    int count;
    const wb_port_list *list;
    bool mlx5_only;
    port_use *uses;
} pairing;

/* Lower is better, and earlier terms outweigh later ones. */
typedef struct cost {
    double terms[5];
} cost;

static bool is_cheaper(cost a, cost b)
{
    for (size_t i = 0; i < sizeof a.terms / sizeof *a.terms; i++)
        if (a.terms[i] != b.terms[i])
            return a.terms[i] < b.terms[i];
    return false;
}

static wb_distance distance(const pairing *p, int gpu, int port)
{
    return wb_distance_between(&p->gpus[gpu], &p->list->ports[port].place);
}

static bool is_allowed(const pairing *p, const wb_listed_port *listed)
{
    return listed->verdict != WB_PORT_FILTERED && (listed->mlx5 || !p->mlx5_only);
}

static bool is_usable(const pairing *p, const wb_listed_port *listed)
{
    return is_allowed(p, listed) && listed->verdict == WB_PORT_USABLE;
}

/* A pod may see adapters on which it has no address. Those serve only if there is no other. */
static bool is_worth_choosing(const pairing *p, const wb_listed_port *listed)
{
    for (int port = 0; listed->port.foreign_gid && port < p->list->count; port++)
        if (is_usable(p, &p->list->ports[port]) && !p->list->ports[port].port.foreign_gid &&
            p->list->ports[port].port.address.gid_kind <= listed->port.address.gid_kind)
            return false;
    return is_usable(p, listed);
}

/* Opens to choice the usable ports with this kind of GID, and no others. Returns the fastest one's
 * rate, or -1 if there is none. */
static int open_gid_kind(pairing *p, wb_gid_kind gid_kind)
{
    int fastest = -1;
    for (int port = 0; port < p->list->count; port++) {
        const wb_listed_port *listed = &p->list->ports[port];
        p->uses[port].open_to_choice =
            is_worth_choosing(p, listed) && listed->port.address.gid_kind == gid_kind;
        if (p->uses[port].open_to_choice && listed->megabits > fastest)
            fastest = listed->megabits;
    }
    return fastest;
}

static wb_distance nearest(const pairing *p, int gpu)
{
    wb_distance least = WB_DISTANCE_UNKNOWN;
    for (int port = 0; port < p->list->count; port++)
        if (p->uses[port].open_to_choice && distance(p, gpu, port) < least)
            least = distance(p, gpu, port);
    return least;
}

/* Picks one kind of GID for the whole host, because ports with different kinds cannot reach each
 * other. */
static bool choose_gid_kind(pairing *p)
{
    int best = -1;
    cost least = {0};
    for (int gid_kind = 0; gid_kind < WB_GID_KINDS; gid_kind++) {
        const int megabits = open_gid_kind(p, (wb_gid_kind)gid_kind);
        int distances = 0;
        for (int gpu = 0; gpu < p->count; gpu++)
            distances += (int)nearest(p, gpu);
        const bool routable = gid_kind < WB_GID_LINK_LOCAL_IPV6;
        const cost its = {{distances, !routable, -megabits}};
        if (megabits >= 0 && (best < 0 || is_cheaper(its, least))) {
            best = gid_kind;
            least = its;
        }
    }
    return best >= 0 && open_gid_kind(p, (wb_gid_kind)best) >= 0;
}

/* Marks the GPU's nearest ports as homes. Ports that are down count too, so that a failure does not
 * make a farther port a home. */
static void mark_homes(pairing *p, int gpu)
{
    wb_distance least = WB_DISTANCE_UNKNOWN;
    for (int port = 0; port < p->list->count; port++)
        if (is_allowed(p, &p->list->ports[port]) && distance(p, gpu, port) < least)
            least = distance(p, gpu, port);
    for (int port = 0; port < p->list->count && least != WB_DISTANCE_UNKNOWN; port++)
        p->uses[port].is_home |= distance(p, gpu, port) == least;
}

/* The ports of one adapter are functions of one PCI device, and share its link. */
static bool share_an_adapter(const wb_listed_port *a, const wb_listed_port *b)
{
    if (!a->place.pci[0])
        return strcmp(a->port.adapter, b->port.adapter) == 0;
    return strncmp(a->place.pci, b->place.pci, strcspn(a->place.pci, ".")) == 0;
}

static int take_port(pairing *p, int gpu)
{
    const wb_listed_port *ports = p->list->ports;
    int best = -1;
    cost least = {0};
    for (int port = 0; port < p->list->count; port++) {
        const port_use *use = &p->uses[port];
        const double speed = ports[port].megabits > 0 ? ports[port].megabits : 1; /* 0: unknown */
        const cost its = {{distance(p, gpu, port), !use->is_home, (use->gpus + 1) / speed, -speed,
                           use->gpus_on_adapter}};
        if (use->open_to_choice && (best < 0 || is_cheaper(its, least))) {
            best = port;
            least = its;
        }
    }
    for (int port = 0; port < p->list->count; port++) {
        p->uses[port].gpus += port == best;
        p->uses[port].gpus_on_adapter += share_an_adapter(&ports[best], &ports[port]);
    }
    return best;
}

wb_status wb_ports_assign(const wb_place *gpus, int count, const wb_port_list *list, bool mlx5_only,
                          int *chosen)
{
    pairing p = {gpus, count, list, mlx5_only, calloc((size_t)list->count + 1, sizeof *p.uses)};
    if (!p.uses)
        return wb_fail_nomem("the choice of a port");
    const bool possible = choose_gid_kind(&p);
    for (int gpu = 0; gpu < count; gpu++)
        mark_homes(&p, gpu);
    /* GPUs with a near port go first, so that the others see which ports are left. */
    for (wb_distance turn = WB_SAME_SWITCH; possible && turn <= WB_DISTANCE_UNKNOWN; turn++)
        for (int gpu = 0; gpu < count; gpu++)
            if (nearest(&p, gpu) == turn)
                chosen[gpu] = take_port(&p, gpu);
    free(p.uses);
    return possible ? WB_OK : wb_port_list_explain(list, mlx5_only);
}
