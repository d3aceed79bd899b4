/* An endpoint outside the job, which the test opens on loopback, can reach no rank's memory. Each
 * attempt is then made with the real secret or key, to show that nothing else stopped it. */
#include "support/fabric_worlds.h"

#ifdef WB_LIBFABRIC
#include "comm/comm.h"
#include "engine/fabric/fabric.h"

enum { TARGET = 1, SPARE_CHANNEL = 3, WORD = INBOX + BOX_BYTES - 8 };

typedef struct stranger {
    wb_endpoint endpoint;
    fi_addr_t target;
    struct fi_context2 context;
} stranger;

typedef struct forged_eager_msg {
    wb_message_header header;
    wb_record record;
} forged_eager_msg;

static wb_fabric *fabric_of(const world_rank *rank)
{
    return (wb_fabric *)rank->comm->engine;
}

static void arrive(const world_rank *rank, stranger *self)
{
    *self = (stranger){0};
    expect_ok(wb_endpoint_open(&self->endpoint, &rank->comm->job));
    expect_ok(wb_endpoint_add_peer(&self->endpoint, fabric_of(rank)->rank_infos[TARGET].names[0],
                                   &self->target));
}

static void leave(stranger *self)
{
    wb_endpoint_shut(&self->endpoint);
    wb_endpoint_close(&self->endpoint);
}

static bool was_posted(const stranger *self, long result)
{
    expect(result == 0 || result == -FI_EAGAIN);
    fi_cq_read(self->endpoint.completions, NULL, 0); /* connects */
    return result == 0;
}

static bool succeeds(const stranger *self)
{
    struct fi_cq_msg_entry entry;
    ssize_t count;
    expect_eventually((count = fi_cq_read(self->endpoint.completions, &entry, 1)) != -FI_EAGAIN);
    return count == 1;
}

static void send_message(stranger *self, const void *message, size_t bytes)
{
    expect_eventually(was_posted(
        self, fi_send(self->endpoint.ep, message, bytes, NULL, self->target, &self->context)));
    succeeds(self);
}

/* As the next eager message from this rank on the spare channel would be. */
static forged_eager_msg forge(world_rank *rank, uint64_t value)
{
    const wb_fabric *fabric = fabric_of(rank);
    world_drain(rank);
    world_pause_engine(rank, true);
    const wb_fabric_link *link = &fabric->links[fabric->proxy.first_queue[TARGET] + SPARE_CHANNEL];
    const forged_eager_msg eager_msg = {
        wb_fabric_header(fabric, link, WB_MESSAGE_EAGER, link->next_sequence),
        {.kind = WB_REQUEST_ADD,
         .bytes = 8,
         .key = fabric->proxy.buffers[wb_buffer_index(rank->comm, rank->buffer)].key,
         .offset = WORD,
         .value = value}};
    world_pause_engine(rank, false);
    return eager_msg;
}

static void send_forgeries(world_rank *rank)
{
    static char too_long[2 * WB_EAGER_MSG_BYTES];
    stranger self;
    forged_eager_msg forgeries[7];
    for (size_t i = 0; i < WB_COUNT(forgeries); i++)
        forgeries[i] = forge(rank, 2);
    forgeries[0].header.secret.words[0] ^= 1;
    forgeries[1].header.secret.words[1] ^= (uint64_t)1 << 63;
    forgeries[2].header.secret = fabric_of(rank)->rank_infos[rank->rank].secret;
    forgeries[3].header.secret = (wb_secret){0};
    forgeries[4].header.sender = UINT32_MAX;
    forgeries[5].header.sender = TARGET;
    forgeries[6].header.channel = UINT32_MAX;
    memcpy(too_long, &forgeries[0], sizeof forgeries[0]);
    arrive(rank, &self);
    for (int lap = 0; lap < 8; lap++) { /* more than the target has receives */
        for (size_t i = 0; i < WB_COUNT(forgeries); i++)
            send_message(&self, &forgeries[i], sizeof forgeries[i]);
        send_message(&self, too_long, 1);
        send_message(&self, too_long, sizeof too_long);
    }
    const forged_eager_msg sound = forge(rank, 1);
    send_message(&self, &sound, sizeof sound);
    world_meet(rank);
    world_meet(rank);
    leave(&self);
}

static void exchange_and_find_the_rest_untouched(world_rank *rank)
{
    const int peer = 1 - rank->rank;
    expect(is_zero(words_of(rank, 0), OUTBOX) && is_zero(words_of(rank, INBOX), WORD - INBOX));
    world_meet(rank);
    send_part(rank, peer, 0, 0, LONG_BYTES);
    fetch_part(rank, peer, 0, LONG_BYTES, SHORT_BYTES);
    world_meet(rank);
    expect(inbox_has(rank, peer, 0, LONG_BYTES));
    expect_ok(wb_comm_status(rank->comm));
}

static void try_wrong_secrets(world_rank *rank)
{
    fill_outbox(rank);
    if (rank->rank == TARGET) {
        world_meet(rank);
        expect_eventually(wb_load64(words_of(rank, WORD)));
        expect(wb_load64(words_of(rank, WORD)) == 1);
        world_meet(rank);
    } else {
        send_forgeries(rank);
    }
    exchange_and_find_the_rest_untouched(rank);
}

/* On a connection of its own, since a provider may close one that it has refused. */
static bool rma_succeeds(const world_rank *rank, bool reads, uint64_t offset, uint64_t key,
                         uint64_t *word)
{
    stranger self;
    arrive(rank, &self);
    const struct iovec local = {word, sizeof *word};
    const struct fi_rma_iov remote = {offset, sizeof *word, key};
    const struct fi_msg_rma rma = {&local, NULL, 1, self.target, &remote, 1, &self.context, 0};
    expect_eventually(was_posted(
        &self, reads ? fi_readmsg(self.endpoint.ep, &rma, FI_COMPLETION)
                     : fi_writemsg(self.endpoint.ep, &rma, FI_COMPLETION | FI_DELIVERY_COMPLETE)));
    const bool succeeded = succeeds(&self);
    leave(&self);
    return succeeded;
}

static void try_wrong_keys(world_rank *rank)
{
    fill_outbox(rank);
    world_meet(rank);
    if (rank->rank != TARGET) {
        const int buffer_index = wb_buffer_index(rank->comm, rank->buffer);
        const wb_copy_of *copies = rank->comm->buffers[buffer_index].memory.copies;
        const uint64_t key = copies[TARGET].network_keys[0];
        const uint64_t guesses[] = {key ^ (uint64_t)1 << 63, copies[rank->rank].network_keys[0],
                                    (uint64_t)buffer_index};
        uint64_t one = 1, seen = 0;
        for (size_t i = 0; i < WB_COUNT(guesses); i++)
            expect(!rma_succeeds(rank, false, INBOX, guesses[i], &one));
        expect(!rma_succeeds(rank, true, OUTBOX, key ^ 1, &seen) && seen == 0);
        expect(rma_succeeds(rank, false, WORD, key, &one));
    }
    world_meet(rank);
    expect(*words_of(rank, WORD) == (rank->rank == TARGET));
    exchange_and_find_the_rest_untouched(rank);
}
#else
#define try_wrong_secrets NULL
#define try_wrong_keys NULL
#endif

static void a_message_without_the_secret_changes_nothing(void **state)
{
    (void)state;
    assert_world(fabric_world(2), try_wrong_secrets);
}

static void rma_without_the_key_changes_and_learns_nothing(void **state)
{
    (void)state;
    assert_world(fabric_world(2), try_wrong_keys);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_message_without_the_secret_changes_nothing),
        cmocka_unit_test(rma_without_the_key_changes_and_learns_nothing)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
