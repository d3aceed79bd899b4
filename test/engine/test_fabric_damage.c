/* A damaged message gives an error completion, and never a stray write. */
#include "base/os.h"
#include "comm/comm.h"
#include "engine/fabric/wire.h"
#include "engine/proxy/proxy.h"
#include "support/fabric_worlds.h"

static const char invalid[] = "the peer found the request invalid",
                  denied[] = "remote access error";
static uint32_t freed_key;

static uint32_t key_of(const world_rank *rank, wb_buffer buffer)
{
    return ((const wb_proxy *)rank->comm->engine)->buffers[wb_buffer_index(rank->comm, buffer)].key;
}

/* Each is done to the first record of an eager message: a short put, which a signal follows. */
typedef struct damage {
    const char *answer;
    uint64_t offset;
    wb_request_kind kind;
    uint32_t bytes;
    uint32_t key_change;
    bool names_freed_buffer;
    size_t kept; /* of the eager message behind its header; 0: all */
} damage;

static const damage damages[] = {
    {denied, BOXES_END - 8, WB_REQUEST_WRITE, .bytes = 16},
    {denied, UINT64_MAX - 7, WB_REQUEST_WRITE, .bytes = 16},
    {denied, BOXES_END - 8, WB_REQUEST_READ, .bytes = 16},
    {denied, BOXES_END, WB_REQUEST_ADD, .bytes = 8},
    {denied, 0, WB_REQUEST_WRITE, .bytes = 16, .names_freed_buffer = true},
    {denied, INBOX, WB_REQUEST_WRITE, .bytes = 16, .key_change = WBI_MAX_BUFFERS},
    {invalid, INBOX + 4, WB_REQUEST_SET, .bytes = 8},
    {invalid, INBOX + 2, WB_REQUEST_ADD, .bytes = 4},
    {invalid, INBOX, WB_REQUEST_SET, .bytes = 2},
    {invalid, INBOX, WB_REQUEST_FETCH_ADD, .bytes = 8, .kept = sizeof(wb_record) + 8},
    {invalid, INBOX, WB_REQUEST_COMPARE_SWAP + 1, .bytes = 8},
    {invalid, INBOX, WB_REQUEST_WRITE, .bytes = 0},
    {invalid, INBOX, WB_REQUEST_WRITE, .bytes = WB_EAGER_MSG_BYTES},
    {invalid, INBOX, WB_REQUEST_WRITE, .bytes = UINT32_MAX},
    {invalid, INBOX, WB_REQUEST_READ, .bytes = WB_EAGER_MSG_BYTES - 8},
    {invalid, INBOX, WB_REQUEST_SET, .bytes = 8, .kept = sizeof(wb_record) - 8},
    {invalid, INBOX, WB_REQUEST_WRITE, .bytes = 16, .kept = sizeof(wb_record) + 8},
    {invalid, INBOX, WB_REQUEST_WRITE, .bytes = 16, .kept = sizeof(wb_record) + 17}};
static const damage *next_damage;

static size_t bend(char *message, size_t bytes)
{
    wb_record *record = (wb_record *)(message + sizeof(wb_message_header));
    *record = (wb_record){
        .kind = next_damage->kind,
        .bytes = next_damage->bytes,
        .key = next_damage->names_freed_buffer ? freed_key : record->key + next_damage->key_change,
        .offset = next_damage->offset,
        .value = UINT64_MAX};
    return next_damage->kept ? sizeof(wb_message_header) + next_damage->kept : bytes;
}

static size_t shorten_reply(char *message, size_t bytes)
{
    (void)message;
    return bytes - 8;
}

enum { SOUND_CHANNEL = WB_COUNT(damages) };

static void send_damaged_eager_msgs(world_rank *rank)
{
    for (int channel = 0; channel < (int)WB_COUNT(damages); channel++) {
        const wb_link link = link_to(rank, 1, channel);
        next_damage = &damages[channel];
        picky_set_faults(rank, (picky_faults){.peer = 1, .bend_next = bend});
        world_pause_engine(rank, true);
        expect_ok(put_part(rank, link, 0, SHORT_BYTES));
        for (int i = 0; i < 20; i++) { /* sound records, in this eager message and the next */
            expect_ok(wb_signal(link, nth_signal(rank, 0), WB_ADD, 1));
            expect_ok(put_part(rank, link, 0, SHORT_BYTES));
        }
        world_pause_engine(rank, false);
        expect_link_to_fail(rank, link, next_damage->answer);
    }
}

static void damage_eager_msgs(world_rank *rank)
{
    wb_buffer freed;
    expect_ok(wb_alloc(rank->comm, SHORT_BYTES, &freed));
    if (rank->rank == 0)
        freed_key = key_of(rank, freed);
    expect_ok(wb_free(rank->comm, freed));
    if (rank->rank == 0) {
        fill_outbox(rank);
        send_damaged_eager_msgs(rank);
        send_part(rank, 1, SOUND_CHANNEL, LONG_BYTES, 16);
    }
    world_meet(rank);
    if (rank->rank == 1) {
        expect(is_zero(words_of(rank, 0), INBOX + LONG_BYTES) &&
               inbox_has(rank, 0, LONG_BYTES, 16));
        expect(is_zero(words_of(rank, INBOX + LONG_BYTES + 16), BOX_BYTES - LONG_BYTES - 16));
    }
}

static void a_damaged_eager_msg_fails_its_link_and_writes_nothing(void **state)
{
    (void)state;
    world setup = fabric_world(2);
    setup.channels = SOUND_CHANNEL + 1;
    assert_picky_world(setup, damage_eager_msgs);
}

static void damage_a_reply(world_rank *rank)
{
    fill_outbox(rank);
    if (rank->rank == 1)
        picky_set_faults(rank, (picky_faults){.peer = 0, .bend_next = shorten_reply});
    world_meet(rank);
    if (rank->rank == 1)
        return;
    expect_ok(get_part(rank, link_to(rank, 1, 0), 0, SHORT_BYTES));
    expect_link_to_fail(rank, link_to(rank, 1, 0), "bad response");
    expect(is_zero(words_of(rank, INBOX), BOX_BYTES));
    fetch_part(rank, 1, 1, 0, SHORT_BYTES);
}

static void a_short_reply_fails_its_link_and_writes_nothing(void **state)
{
    (void)state;
    assert_picky_world(fabric_world(2), damage_a_reply);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_damaged_eager_msg_fails_its_link_and_writes_nothing),
        cmocka_unit_test(a_short_reply_fails_its_link_and_writes_nothing)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
