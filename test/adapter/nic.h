/* The model's state. One lock guards all of it, and every function here needs that lock unless it
 * says otherwise. "Rule N" refers to the list in docs/model-adapter.md. */
#ifndef WB_TEST_ADAPTER_NIC_H
#define WB_TEST_ADAPTER_NIC_H

#include "adapter.h"
#include "memory.h"

#define NIC_COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* Assembler names keep our hooks apart from libc's declarations and fortified wrappers. */
#define NIC_REPLACES(symbol) __asm__(symbol) __attribute__((visibility("default")))

enum {
    NIC_BLOCK_BYTES = 64,
    NIC_CQE_BYTES = 64,
    NIC_DBREC_BYTES = 8,
    NIC_MAX_WQE_BYTES = 1024,
    NIC_LOG_MAX_DEPTH = 15,
    NIC_LOG_MAX_CQ_SIZE = 22,
    NIC_LOG_MAX_READS = 4,
    NIC_LOG_MAX_MESSAGE = 30,
    NIC_MIN_UDP_PORT = 0xc000,
    NIC_GID_TABLE_LENGTH = 8,
    NIC_UAR_PAGES = 4096,
    NIC_WINDOW = 64, /* WQEs of one QP that are started but not finished */
};

typedef struct nic_held_write nic_held_write;

typedef struct nic_held_list {
    nic_held_write *first, *last;
    size_t count, bytes;
} nic_held_list;

typedef struct nic_adapter {
    int index;
    model_profile profile;
    model_counters counters;
    bool paused;
    uint64_t wqes_until_failure, calls_until_failure;
    uint8_t failure_syndrome;
    int failure_errno;
    unsigned contexts_to_deafen;
    uint64_t atomics_resume_at; /* a sweep: until then one atomic is between load and store */
    nic_held_list unflushed;
} nic_adapter;

/* An object depends only on kinds before its own. */
typedef enum nic_kind {
    NIC_CONTEXT,
    NIC_PD,
    NIC_UAR,
    NIC_UMEM,
    NIC_MR,
    NIC_AH,
    NIC_CQ,
    NIC_QP,
    NIC_KINDS
} nic_kind;

typedef struct nic_context nic_context;

/* The first member of every object. */
typedef struct nic_object {
    struct nic_object *next;
    nic_kind kind;
    nic_adapter *adapter;
    nic_context *context;
    uint32_t handle; /* the kernel's name for it */
    uint32_t id;     /* the firmware's */
    bool verbs;      /* a CQ or QP that the kernel made, not DEVX */
    unsigned users;
    unsigned dependency_count;
    struct nic_object *dependencies[6];
} nic_object;

struct nic_context {
    nic_object object;
    int fd;
    bool devx, has_shared_uar, has_made_qp, deaf;
    uint8_t *uar_pages;
    size_t uar_pages_used;
    int verbs_events, devx_events; /* the kernel's ends of the event files, or -1 */
};

typedef struct nic_uar {
    nic_object object;
    uint8_t *page;
} nic_uar;

typedef struct nic_umem {
    nic_object object;
    nic_span memory;
    uint64_t offset_unit;
} nic_umem;

typedef struct nic_mr {
    nic_object object;
    const nic_object *pd;
    nic_span memory;
    uint64_t iova;
    uint32_t lkey, rkey, access;
} nic_mr;

typedef struct nic_cq {
    nic_object object;
    nic_span entries, dbrec;
    bool collapsed, ignores_overrun;
    uint64_t produced;
    uint8_t last_body[28];
} nic_cq;

typedef struct nic_path {
    bool grh;
    uint16_t lid, udp_port;
    uint8_t gid_index, hop_limit, service_level, traffic_class;
    uint8_t gid[16], mac[6];
} nic_path;

typedef struct nic_completion {
    uint64_t index, end; /* the WQE's first block, and the one after its last */
    uint32_t bytes;
    uint8_t opcode, syndrome;
} nic_completion;

typedef struct nic_operation {
    nic_completion completion;
    bool signalled, awaits_response;
    uint64_t due;       /* a sweep */
    uint64_t old_value; /* of an atomic's target */
} nic_operation;

/* What is known about the next WQE to start, while it waits. */
typedef struct nic_next_wqe {
    bool admitted, atomic_loaded;
    uint8_t injected_syndrome;
    uint64_t due, give_up_ns, old_value;
    unsigned sample_segment;
    uint64_t sample_offset, sample_bytes, sample_digest;
} nic_next_wqe;

/* Block indices never wrap: record >= rung >= fetched >= started >= reported >= compared. */
typedef struct nic_send_queue {
    uint64_t dbrec, rung, fetched, started, reported, compared;
    uint64_t last_doorbell;
    const uint64_t *doorbell_register; /* NULL until the first doorbell shows which it is */
    bool doorbell_seen, dbrec_wanted;
    uint16_t doorbell_index;
    uint8_t dbrec_bytes[NIC_DBREC_BYTES];
    uint64_t fetch_due, report_due;
    nic_next_wqe next;
    nic_operation window[NIC_WINDOW];
    uint64_t window_head, window_tail;
    unsigned responses_awaited;
    bool halted; /* a WQE in the window has failed */
    bool has_unreported;
    nic_completion unreported;
    nic_held_list on_the_wire;
} nic_send_queue;

typedef enum nic_qp_state { NIC_RST, NIC_INIT, NIC_RTR, NIC_RTS, NIC_ERR = 6 } nic_qp_state;

typedef struct nic_qp {
    nic_object object;
    const nic_object *pd;
    const nic_uar *uar;
    nic_cq *cq;
    nic_span ring, dbrec;
    uint32_t depth, user_index;
    nic_qp_state state;
    bool allows_read, allows_write, allows_atomic;
    uint32_t atomic_mode, mtu, log_max_message, log_reads_served, log_reads_issued;
    uint32_t remote_qpn, send_psn, receive_psn;
    nic_path path;
    uint16_t pkey_index;
    uint8_t ack_timeout, retries, rnr_retries, rnr_timer, bond_port, counter_set, first_syndrome;
    uint32_t subscriptions; /* a bit for each type of event */
    uint64_t cookie;        /* that its events carry */
    struct nic_qp *peer;    /* a cache, cleared whenever a QP changes */
    bool mismatch_trapped;
    nic_send_queue sq;
    uint8_t *snapshot, *second_look; /* copies of the ring, at fetch and at completion */
} nic_qp;

typedef struct nic_state {
    int adapter_count;
    nic_adapter adapters[MODEL_MAX_ADAPTERS];
    bool seeded, sources_may_change, discard;
    int page_bytes;
    uint64_t random, sweep;
    uint32_t serial;
    nic_object *objects[NIC_KINDS];
} nic_state;

extern nic_state nic;

static inline void *nic_first(nic_kind kind)
{
    return nic.objects[kind];
}

static inline void *nic_after(const void *object)
{
    return ((const nic_object *)object)->next;
}

/* adapter.c */
bool nic_running(void); /* needs no lock */
void nic_lock(void);
void nic_unlock(void);
void nic_trap(int rule, const char *format, ...) __attribute__((format(printf, 2, 3)));
void *nic_allocate(size_t bytes);             /* zeroed; a model without memory ends the test */
int nic_injected_error(nic_adapter *adapter); /* counts a request; 0 lets it go ahead */

/* chance.c: without a seed there is no chance and no delay. */
uint64_t nic_random_below(uint64_t limit);
bool nic_one_in(unsigned n);
uint64_t nic_some_sweeps_later(void);
uint64_t nic_now_or_later(void);
uint64_t nic_clock_ns(void);

/* sysfs.c */
void nic_sysfs_create(int adapters);
void nic_sysfs_remove(void);

/* hooks.c */
void nic_claim_fd(int fd, bool claimed);

/* objects.c */
void *nic_create(nic_context *context, nic_kind kind, size_t bytes);
void nic_depend(nic_object *object, nic_object *on);
void *nic_find_handle(const nic_context *context, nic_kind kind, uint64_t handle);
void *nic_find_id(const nic_context *context /* NULL for any */, nic_kind kind, uint32_t id);
const nic_object *nic_queue_in(nic_span memory);
int nic_destroy(nic_object *object);
int nic_open_context(nic_adapter *adapter);
nic_context *nic_context_of(int fd);
void nic_close_context(nic_context *context);

/* port.c */
typedef struct nic_gid {
    uint8_t raw[16];
    uint32_t type;
} nic_gid;

uint16_t nic_lid(const nic_adapter *adapter);
uint32_t nic_mtu_code(const nic_adapter *adapter);
uint32_t nic_eqn(const nic_adapter *adapter);
uint8_t nic_counter_set(const nic_adapter *adapter);
uint16_t nic_pkey_at(const nic_adapter *adapter, uint64_t index); /* 0 if there is none */
bool nic_is_foreign_gid(const nic_adapter *adapter, uint64_t index);
void nic_guid(const nic_adapter *adapter, uint8_t guid[8]);
bool nic_gid_at(const nic_adapter *adapter, uint64_t index, nic_gid *gid);
bool nic_resolve_mac(const nic_gid *source, const uint8_t destination[16], uint8_t mac[6]);
nic_qp *nic_reachable_peer(nic_qp *qp);
void nic_forget_peers(void);

/* verbs.c */
typedef struct nic_limits {
    uint32_t max_qp_wr, max_cqe, max_reads, max_message;
} nic_limits;

nic_limits nic_verbs_limits(const nic_adapter *adapter);

/* events.c */
void nic_refuse_request(nic_qp *responder, uint8_t syndrome);

/* queue_commands.c */
void nic_finish_qp(nic_qp *qp, nic_object *pd, nic_object *receive_cq /* or NULL */);
void nic_count_qp(const nic_qp *qp); /* a verbs QP counts only once it has a path */
void nic_reset_qp(nic_qp *qp);

/* sanitizer.c */
struct ibv_cq;
void nic_show_order_to_sanitizer(const struct ibv_cq *cq);

/* registration.c */
void nic_forget_exports(void);

/* doorbell.c */
void nic_poll_doorbells(void);
void nic_read_dbrec(nic_qp *qp);
void nic_follow_dbrec(nic_qp *qp);

/* send_queue.c */
typedef enum nic_activity { NIC_IDLE, NIC_WAITING, NIC_WORKED } nic_activity;
nic_activity nic_sweep(void);

/* completion.c */
void nic_complete(nic_qp *qp, const nic_completion *completion);
void nic_report_if_due(nic_qp *qp);
void nic_compare_reported_wqes(nic_qp *qp);
void nic_read_ring(const nic_qp *qp, uint8_t *copy, uint64_t from, uint64_t to);

/* delivery.c */
typedef struct nic_write {
    nic_adapter *target;
    nic_span destination, source;
    const uint8_t *bytes; /* stands in for `source` unless NULL */
    bool relaxed;
    bool is_payload; /* not a flag, so rule 23 applies */
} nic_write;

void nic_deliver_write(nic_qp *qp, nic_write write);
void nic_deliver_read(nic_adapter *requester, nic_span destination, nic_span source);
void nic_land_earlier_writes(nic_qp *qp, bool may_pass_relaxed);
void nic_land_due_writes(nic_qp *qp);
void nic_flush_by_reading(nic_adapter *adapter, nic_span memory);
void nic_flush_overlapping(nic_adapter *adapter, nic_span memory);
void nic_land_writes_into(nic_adapter *adapter, nic_span memory);

#endif
