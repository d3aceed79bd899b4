/* Each port's addresses, and whether a QP's path reaches its peer (rule 7). */
#include <arpa/inet.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <string.h>

#include "nic.h"

enum { ROCE_GIDS = 4, FIRST_IPV4_GID = 2, FULL_MEMBER = 0x8000 };

uint16_t nic_lid(const nic_adapter *adapter)
{
    return adapter->profile.roce ? 0 : (uint16_t)(0x107 + 3 * adapter->index);
}

uint32_t nic_mtu_code(const nic_adapter *adapter)
{
    uint32_t code = 5;
    while (code > 1 && adapter->profile.mtu != 0 && 128 << code > adapter->profile.mtu)
        code--;
    return code;
}

uint32_t nic_eqn(const nic_adapter *adapter)
{
    return 4 + (uint32_t)adapter->index;
}

uint8_t nic_counter_set(const nic_adapter *adapter)
{
    return (uint8_t)(0x21 + adapter->index);
}

uint16_t nic_pkey_at(const nic_adapter *adapter, uint64_t index)
{
    const uint16_t *table = adapter->profile.pkeys;
    if (index == 0 && !table[0])
        return 0xffff;
    return index < MODEL_PKEYS ? table[index] : 0;
}

bool nic_is_foreign_gid(const nic_adapter *adapter, uint64_t index)
{
    return index < NIC_GID_TABLE_LENGTH && adapter->profile.foreign_gids >> index & 1;
}

static void mac_of(const nic_adapter *adapter, uint8_t mac[6])
{
    nic_store_be(mac, 6, UINT64_C(0x0242a1b2c310) + (uint64_t)adapter->index);
}

void nic_guid(const nic_adapter *adapter, uint8_t guid[8])
{
    nic_store_be(guid, 8, UINT64_C(0x0042a1fffeb2c310) + (uint64_t)adapter->index);
}

static uint64_t subnet_of(const nic_adapter *adapter)
{
    return adapter->profile.subnet_prefix ? adapter->profile.subnet_prefix : UINT64_C(0xfe80) << 48;
}

static bool listed_gid_at(const char *const *table, uint64_t index, nic_gid *gid)
{
    for (; *table && index; index--)
        table++;
    if (!*table || !**table)
        return false;
    gid->type = (*table)[1] == '2' ? IB_UVERBS_GID_TYPE_ROCE_V2 : IB_UVERBS_GID_TYPE_ROCE_V1;
    return inet_pton(AF_INET6, *table + strlen("v2 "), gid->raw) == 1;
}

bool nic_gid_at(const nic_adapter *adapter, uint64_t index, nic_gid *gid)
{
    if (adapter->profile.gids)
        return listed_gid_at(adapter->profile.gids, index, gid);
    if (index >= (adapter->profile.roce ? ROCE_GIDS : adapter->profile.forwarding_lid ? 2 : 1))
        return false;
    *gid = (nic_gid){.type = IB_UVERBS_GID_TYPE_IB};
    if (adapter->profile.roce)
        gid->type = index % 2 ? IB_UVERBS_GID_TYPE_ROCE_V2 : IB_UVERBS_GID_TYPE_ROCE_V1;
    if (index < FIRST_IPV4_GID) {
        nic_store_be(gid->raw, 8, subnet_of(adapter));
        if (index == 1 && !adapter->profile.roce)
            nic_store_be(gid->raw + 4, 2, adapter->profile.forwarding_lid);
        nic_guid(adapter, gid->raw + 8);
    } else { /* ::ffff:192.0.2.x */
        nic_store_be(gid->raw + 10, 6, UINT64_C(0xffffc0000201) + (uint64_t)adapter->index);
    }
    return true;
}

/* IPv4, link-local IPv6 or routable IPv6: no packet goes from one to another. */
static int family_of(const uint8_t gid[16])
{
    return gid[0] == 0 ? 0 : gid[0] == 0xfe ? 1 : 2;
}

static bool answers_to(const nic_adapter *adapter, const nic_gid *source, const uint8_t gid[16])
{
    nic_gid own;
    bool same_family = !adapter->profile.roce || family_of(source->raw) == family_of(gid);
    for (uint64_t i = 0; same_family && i < NIC_GID_TABLE_LENGTH; i++)
        if (nic_gid_at(adapter, i, &own) && own.type == source->type &&
            memcmp(own.raw, gid, sizeof own.raw) == 0)
            return true;
    return false;
}

bool nic_resolve_mac(const nic_gid *source, const uint8_t destination[16], uint8_t mac[6])
{
    for (int i = 0; i < nic.adapter_count; i++) {
        if (answers_to(&nic.adapters[i], source, destination)) {
            mac_of(&nic.adapters[i], mac);
            return true;
        }
    }
    return false;
}

static bool path_reaches(const nic_qp *qp, const nic_adapter *to)
{
    const nic_adapter *from = qp->object.adapter;
    const nic_path *path = &qp->path;
    nic_gid source;
    bool gid_is_right = nic_gid_at(from, path->gid_index, &source) &&
                        answers_to(to, &source, path->gid) && path->hop_limit > 0;
    if (from->profile.roce != to->profile.roce || from->profile.network != to->profile.network ||
        to->profile.port_down || to->profile.port_unmanaged)
        return false;
    if (!from->profile.roce) {
        bool routed = (uint16_t)subnet_of(from) != (uint16_t)subnet_of(to);
        bool needs_grh = from->profile.grh_required || to->profile.grh_required || routed;
        uint16_t lid =
            routed && to->profile.forwarding_lid ? to->profile.forwarding_lid : nic_lid(to);
        return path->lid == lid && (path->grh ? gid_is_right : !needs_grh);
    }
    uint8_t mac[6];
    mac_of(to, mac);
    return gid_is_right && !path->grh && memcmp(path->mac, mac, sizeof mac) == 0 &&
           (source.type != IB_UVERBS_GID_TYPE_ROCE_V2 || path->udp_port >= NIC_MIN_UDP_PORT);
}

static bool is_listening(const nic_qp *qp)
{
    return qp->state == NIC_RTR || qp->state == NIC_RTS;
}

static uint16_t pkey_of(const nic_qp *qp)
{
    return nic_pkey_at(qp->object.adapter, qp->pkey_index);
}

/* At least one end must be a full member. */
static bool share_partition(const nic_qp *a, const nic_qp *b)
{
    return (pkey_of(a) ^ pkey_of(b)) % FULL_MEMBER == 0 && (pkey_of(a) | pkey_of(b)) & FULL_MEMBER;
}

static void trap_on_mismatch(nic_qp *qp, const nic_qp *peer)
{
    if (qp->mismatch_trapped)
        return;
    if (qp->mtu != peer->mtu)
        nic_trap(7, "QP 0x%x has MTU %u and its peer %u", qp->object.id, 128u << qp->mtu,
                 128u << peer->mtu);
    else if (qp->log_reads_issued > peer->log_reads_served)
        nic_trap(7, "QP 0x%x may issue %u READs at once and its peer serves %u", qp->object.id,
                 1u << qp->log_reads_issued, 1u << peer->log_reads_served);
    else
        return;
    qp->mismatch_trapped = true;
}

nic_qp *nic_reachable_peer(nic_qp *qp)
{
    if (qp->peer)
        return is_listening(qp->peer) ? qp->peer : NULL;
    nic_qp *peer = nic_find_id(NULL, NIC_QP, qp->remote_qpn);
    if (!peer || !is_listening(peer) || peer->remote_qpn != qp->object.id ||
        peer->receive_psn != qp->send_psn || !path_reaches(qp, peer->object.adapter) ||
        !path_reaches(peer, qp->object.adapter) || !share_partition(qp, peer))
        return NULL;
    trap_on_mismatch(qp, peer);
    return qp->peer = peer;
}

void nic_forget_peers(void)
{
    for (nic_qp *qp = nic_first(NIC_QP); qp; qp = nic_after(qp))
        qp->peer = NULL;
}

static model_wire wire_of(const nic_qp *qp)
{
    const nic_qp *peer = nic_find_id(NULL, NIC_QP, qp->remote_qpn);
    return (model_wire){.peer_adapter = peer ? peer->object.adapter->index : -1,
                        .service_level = qp->path.service_level,
                        .traffic_class = qp->path.traffic_class,
                        .hop_limit = qp->path.hop_limit,
                        .ack_timeout = qp->ack_timeout,
                        .retries = qp->retries,
                        .rnr_retries = qp->rnr_retries,
                        .rnr_timer = qp->rnr_timer,
                        .bond_port = qp->bond_port,
                        .udp_port = qp->path.udp_port,
                        .pkey = pkey_of(qp),
                        .mtu = 128u << qp->mtu,
                        .reads_issued = 1u << qp->log_reads_issued,
                        .reads_served = 1u << qp->log_reads_served,
                        .counted = qp->counter_set == nic_counter_set(qp->object.adapter),
                        .masked_atomics = qp->atomic_mode > 1,
                        .cq_bytes = qp->cq->entries.bytes};
}

int model_read_wires(int adapter, model_wire *wires, int most)
{
    int count = 0;
    nic_lock();
    for (const nic_qp *qp = nic_first(NIC_QP); qp && count < most; qp = nic_after(qp))
        if (qp->object.adapter->index == adapter && qp->state == NIC_RTS &&
            wire_of(qp).peer_adapter != adapter) {
            memmove(wires + 1, wires,
                    (size_t)count++ * sizeof *wires); /* the list is newest first */
            wires[0] = wire_of(qp);
        }
    nic_unlock();
    return count;
}
