/* The mapped route's short cuts, on every route: flagged packets, bulk copies and brief messages.
 */
#include "conformance/scenario.h"

#define LONGEST_MESSAGE ((size_t)4100)
#define MESSAGE_SIZES 9
#define MESSAGE_ROUNDS (4 * MESSAGE_SIZES)
#define INBOX_AT (32 * KIB)
#define TAKEN_AT (64 * KIB)

WB_DEVICE_FN uint32_t message_bytes(uint64_t round)
{
    const uint32_t sizes[MESSAGE_SIZES] = {8, LONGEST_MESSAGE, 4, 0, 12, 256, 1024, 1028, 36};
    return sizes[round % MESSAGE_SIZES];
}

/* Some words look like the flags of this round and the next. */
WB_DEVICE_FN uint32_t message_word(uint64_t round, int sender, uint32_t nth)
{
    return nth % 3 == 1 ? 0x80000000u | (uint32_t)(round + nth % 2)
                        : (uint32_t)pattern(round * 2 + (uint64_t)sender, nth);
}

WB_DEVICE_FN void send_message(kernel_args k, uint64_t round, wb_scope scope)
{
    uint32_t *source = (uint32_t *)bytes_at(k, DATA + 4);
    for (uint32_t i = wbi_scope_lane(scope); i < message_bytes(round) / 4;
         i += wbi_scope_lanes(scope))
        source[i] = message_word(round, k.rank, i);
    CHECK_OK(wb_put_packets(wb_link_to(k.ctx, 1 - k.rank, 1), wb_at(k.buffer, INBOX_AT),
                            wb_at(k.buffer, DATA + 4), message_bytes(round), round, scope));
}

WB_DEVICE_FN bool take_message(kernel_args k, uint64_t round, wb_scope scope)
{
    uint32_t *taken = (uint32_t *)bytes_at(k, TAKEN_AT + 4);
    const uint32_t words = message_bytes(round) / 4;
    if (wbi_scope_lane(scope) == 0)
        taken[words] = 77;
    const wb_status status = wb_wait_packets(wb_link_to(k.ctx, 1 - k.rank, 0), taken,
                                             wb_at(k.buffer, INBOX_AT), words * 4, round, scope);
    CHECK_OK(status);
    for (uint32_t i = wbi_scope_lane(scope); i <= words; i += wbi_scope_lanes(scope))
        CHECK(taken[i] == (i < words ? message_word(round, 1 - k.rank, i) : 77));
    wb_scope_sync(scope);
    return status == WB_OK;
}

/* values: the scope, the first round. */
KERNEL(bounce_messages)
{
    const wb_scope scope = (wb_scope)k.values[0];
    for (uint64_t round = k.values[1];
         round < k.values[1] + MESSAGE_ROUNDS && in_first_group(k, scope); round++)
        for (int sender = 0; sender < 2; sender++)
            if (sender == k.rank)
                send_message(k, round, scope);
            else if (!take_message(k, round, scope))
                return;
    if (k.lane == 0)
        CHECK_OK(wb_flush(wb_link_to(k.ctx, 1 - k.rank, 1), WB_THREAD));
}

static void packets_of_changing_size_reuse_one_inbox_in_every_scope(world_rank *rank)
{
    const uint64_t first_rounds[] = {1, ((uint64_t)1 << 31) + 1000, ((uint64_t)1 << 32) - 5};
    for (uint64_t scope = WB_THREAD; scope <= WB_BLOCK; scope++) {
        RUN(rank, bounce_messages, 1, 100, scope, first_rounds[scope]);
        world_meet(rank);
    }
}

/* values: the round, the size, the status that a receiver expects. */
KERNEL(pass_one_message)
{
    const uint64_t round = k.values[0];
    const uint32_t words = (uint32_t)k.values[1] / 4;
    const wb_link link = wb_link_to(k.ctx, 1 - k.rank, 0);
    const wb_ref inbox = wb_at(k.buffer, INBOX_AT), data = wb_at(k.buffer, DATA);
    uint32_t *message = (uint32_t *)wb_local(data);
    if (k.rank == 0) {
        for (uint32_t i = k.lane; i < words; i += k.lanes)
            message[i] = (uint32_t)pattern(round >> 31, round + i);
        CHECK_OK(wb_put_packets(link, inbox, data, k.values[1], round, WB_BLOCK));
        CHECK_OK(wb_flush(link, WB_BLOCK));
        return;
    }
    const wb_status status = wb_wait_packets(link, message, inbox, k.values[1], round, WB_BLOCK);
    CHECK(status == (wb_status)k.values[2]);
    for (uint32_t i = k.lane; i < words && !status; i += k.lanes)
        CHECK(message[i] == (uint32_t)pattern(round >> 31, round + i));
}

/* Nearly all of these rounds share their low 31 bits with an earlier one. */
static void old_packets_never_pass_for_a_later_round(world_rank *rank)
{
    const uint64_t lap = (uint64_t)1 << 31;
    const uint64_t messages[][2] = {{1, 64},
                                    {lap, 8},
                                    {lap + 1, 64},
                                    {2 * lap + 1, 8},
                                    {2 * lap + 2, 1028},
                                    {3 * lap + 2, 0},
                                    {4 * lap + 2, 1028},
                                    {4 * lap + 3, 8},
                                    {0 - lap + 3, 8}};
    for (size_t i = 0; i < sizeof messages / sizeof *messages; i++) {
        if (rank->rank == 1) {
            expect_ok(wb_comm_set_timeouts(rank->comm, 2, 0));
            RUN(rank, pass_one_message, 1, 32, messages[i][0], messages[i][1], WB_ERR_TIMEOUT);
            expect_ok(wb_comm_set_timeouts(rank->comm, 20000, 0));
        }
        world_meet(rank);
        RUN(rank, pass_one_message, 1, 32, messages[i][0], messages[i][1], WB_OK);
        world_meet(rank);
    }
}

/* values: the message's size, the inbox's place. */
KERNEL(fill_an_inbox)
{
    const size_t bytes = k.values[0], inbox_at = k.values[1];
    const wb_link link = wb_link_to(k.ctx, 1 - k.rank, 0);
    const wb_ref inbox = wb_at(k.buffer, inbox_at);
    CHECK_OK(wb_put_packets(link, inbox, wb_at(k.buffer, DATA), bytes, 1, WB_BLOCK));
    CHECK_OK(wb_wait_packets(link, bytes_at(k, TAKEN_AT), inbox, bytes, 1, WB_BLOCK));
    CHECK_OK(wb_flush(link, WB_BLOCK));
    for (size_t word = 0; word < 4; word++)
        CHECK(words_at(k, inbox_at + WB_INBOX_BYTES(bytes))[word] == 0);
}

static void packets_stay_inside_an_inbox_of_their_own_size(world_rank *rank)
{
    for (uint64_t bytes = 0; bytes <= 20; bytes += 4)
        RUN(rank, fill_an_inbox, 1, 32, bytes, INBOX_AT + bytes * 64);
}

/* values: the mistake, the buffer's size, a buffer's handle that the compiler cannot see. */
KERNEL(misuse_packets)
{
    const uint64_t mistake = k.values[0];
    const wb_link link = wb_link_to(k.ctx,
                                    mistake == 0   ? WB_ANY_PEER
                                    : mistake == 1 ? 30000
                                                   : 1 - k.rank,
                                    0);
    const wb_ref inbox = mistake == 2   ? wb_at((wb_buffer)k.values[2], 0)
                         : mistake == 3 ? wb_at(k.buffer, INBOX_AT + 16)
                         : mistake == 4 ? wb_at(k.buffer, k.values[1] - WB_INBOX_BYTES(64) + 32)
                                        : wb_at(k.buffer, INBOX_AT);
    const wb_ref data = wb_at(k.buffer, mistake == 5 ? DATA + 2 : DATA);
    const size_t bytes = mistake == 6 ? 62 : 64;
    const uint64_t round = mistake != 7;
    CHECK(wb_put_packets(link, inbox, data, bytes, round, WB_BLOCK) == WB_ERR_ARG);
    CHECK(wb_wait_packets(link, wb_local(data), inbox, bytes, round, WB_BLOCK) == WB_ERR_ARG);
}

KERNEL(take_a_message_to_nowhere)
{
    CHECK(wb_wait_packets(wb_link_to(k.ctx, 1 - k.rank, 0), wb_local(wb_at(k.buffer, MIB)),
                          wb_at(k.buffer, INBOX_AT), 64, 1, WB_BLOCK) == WB_ERR_ARG);
}

KERNEL(miss_a_message)
{
    CHECK(wb_wait_packets(wb_link_to(k.ctx, 0, 0), bytes_at(k, TAKEN_AT), wb_at(k.buffer, INBOX_AT),
                          message_bytes(1), 1, WB_BLOCK) == WB_ERR_TIMEOUT);
}

static void packets_refuse_bad_arguments_and_a_wait_for_them_can_be_tried_again(world_rank *rank)
{
    static const char *const causes[] = {
        "must be a rank", "must be a rank", "past its buffer's end", "aligned to 32",
        "do not fit",     "4-byte words",   "4-byte words",          "start at 1"};
    for (uint64_t mistake = 0; mistake < sizeof causes / sizeof *causes; mistake++) {
        RUN(rank, misuse_packets, 1, 64, mistake, rank->setup->buffer_bytes, 0);
        expect_error(wb_comm_status(rank->comm), WB_ERR_ARG, causes[mistake]);
        expect_words("wb_put_packets");
        expect_ok(wb_comm_clear_status(rank->comm));
    }
    RUN(rank, take_a_message_to_nowhere, 1, 64, 0);
    expect_error(wb_comm_status(rank->comm), WB_ERR_ARG, "past its buffer's end");
    expect_ok(wb_comm_clear_status(rank->comm));
    world_meet(rank);
    if (rank->rank == 1) {
        expect_ok(wb_comm_set_timeouts(rank->comm, 20, 0));
        RUN(rank, miss_a_message, 1, 64, 0);
        expect_error(wb_comm_status(rank->comm), WB_ERR_TIMEOUT, "wb_wait_packets with rank 0");
        expect_ok(wb_comm_clear_status(rank->comm));
        expect_ok(wb_comm_set_timeouts(rank->comm, 20000, 0));
    }
    world_meet(rank);
    RUN(rank, bounce_messages, 1, 64, WB_BLOCK, 1);
}

#define BULK_SHAPES 9
#define BULK_TARGET MIB
#define SHARED_BYTES 20000

/* Each round's source is written just before its put, and its signal follows at once. */
KERNEL(send_in_bulk)
{
#ifdef __CUDA_ARCH__
    __shared__ WBI_ALIGNED(16) char shared[SHARED_BYTES];
#else
    char shared[SHARED_BYTES];
#endif
    const uint32_t sizes[BULK_SHAPES] = {16, 0, 7168, 4864, 19456, 19472, 300000, 1000, 65536};
    const wb_scope scope = (wb_scope)k.values[0];
    const wb_link link = wb_link_to(k.ctx, 1 - k.rank, 0);
    for (uint64_t nth = 0; nth < BULK_SHAPES; nth++) {
        const uint64_t round = scope * BULK_SHAPES + nth + 1, words = sizes[nth] / 8;
        const wb_ref target = wb_at(k.buffer, BULK_TARGET);
        if (k.rank == 0) {
            fill_words(k, DATA, words + 1, round);
            if (in_first_group(k, scope))
                CHECK_OK(wb_put_bulk(link, target, wb_at(k.buffer, DATA), words * 8,
                                     shared + 16 * (nth % 2),
                                     nth == BULK_SHAPES - 1 ? 512 : SHARED_BYTES - 16, scope));
            if (k.lane == 0)
                CHECK_OK(wb_signal(link, signal_ref(k, 0), WB_SET, round));
        }
        CHECK_OK(wb_wait(link, signal_ref(k, 0), round, NULL, WB_BLOCK));
        if (k.rank == 1) {
            CHECK(words_at(k, BULK_TARGET)[words] != pattern(round, words));
            CHECK(words_match(k, BULK_TARGET, words, round));
            if (k.lane == 0)
                CHECK_OK(wb_signal(link, signal_ref(k, 0), WB_SET, round));
        }
    }
    CHECK(wb_put_bulk(link, wb_at(k.buffer, BULK_TARGET), wb_at(k.buffer, DATA), 2 * MIB, shared,
                      SHARED_BYTES, WB_BLOCK) == WB_ERR_ARG);
    CHECK_OK(wb_flush(link, WB_BLOCK));
}

static void a_signal_covers_a_bulk_put_of_any_shape_in_every_scope(world_rank *rank)
{
    for (uint64_t scope = WB_THREAD; scope <= WB_BLOCK; scope++) {
        RUN(rank, send_in_bulk, 1, 128, scope);
        expect_error(wb_comm_status(rank->comm), WB_ERR_ARG, "do not fit");
        expect_ok(wb_comm_clear_status(rank->comm));
    }
}

#define BRIEF_SIZES 9
#define BRIEF_WORDS 34

WB_DEVICE_FN uint32_t brief_bytes(uint64_t round)
{
    const uint32_t sizes[BRIEF_SIZES] = {8, 4, 0, 28, 32, 36, 124, 128, 132};
    return sizes[round % BRIEF_SIZES];
}

/* values: the scope, the first round. A warp's part falls to the last, which may be short. No lane
 * writes the word that it will copy. */
KERNEL(bounce_brief_messages)
{
    const wb_scope scope = (wb_scope)k.values[0];
    const wb_link link = wb_link_to(k.ctx, 1 - k.rank, 0);
    const uint32_t lane = wbi_scope_lane(scope), lanes = wbi_scope_lanes(scope);
    uint32_t *source = (uint32_t *)bytes_at(k, DATA + 4),
             *inbox = (uint32_t *)bytes_at(k, INBOX_AT);
    if (scope == WB_WARP && k.lane / 32 != (k.lanes - 1) / 32)
        return;
    for (uint64_t round = k.values[1]; round < k.values[1] + BRIEF_SIZES; round++)
        for (int sender = 0; sender < 2; sender++) {
            const uint32_t bytes = brief_bytes(round);
            if (sender == k.rank) {
                for (uint32_t i = lanes - 1 - lane; i < BRIEF_WORDS; i += lanes)
                    source[i] = message_word(round, sender, i);
                CHECK_OK(wb_put_signal(link, wb_at(k.buffer, INBOX_AT), wb_at(k.buffer, DATA + 4),
                                       bytes, signal_ref(k, 0), WB_SET, round, scope));
                continue;
            }
            CHECK_OK(wb_wait(link, signal_ref(k, 0), round, NULL, scope));
            for (uint32_t i = lane; i < BRIEF_WORDS; i += lanes) {
                CHECK(inbox[i] == (i < bytes / 4 ? message_word(round, sender, i) : 0));
                inbox[i] = 0;
            }
        }
    CHECK_OK(wb_flush(link, scope));
}

static void a_signal_covers_a_word_a_lane_in_short_warps_and_blocks_too(world_rank *rank)
{
    const uint32_t block_sizes[] = {8, 40, 96};
    uint64_t round = 1;
    for (uint64_t scope = WB_WARP; scope <= WB_BLOCK; scope++)
        for (int nth = 0; nth < 3; nth++, round += BRIEF_SIZES)
            RUN(rank, bounce_brief_messages, 1, block_sizes[nth], scope, round);
}

/* values: the scope. In the second call odd lanes have a link as one made after the failure is. */
KERNEL(send_briefly_across_a_failure)
{
    const wb_scope scope = (wb_scope)k.values[0];
    const wb_ref data = wb_at(k.buffer, DATA), sig = signal_ref(k, 0);
    wb_link link = wb_link_to(k.ctx, 1, (int)scope);
    wb_scope_sync(WB_BLOCK);
    wbi_fail_link(link, WBI_FAULT(WB_ERR_PEER, WBI_CAUSE_PEER_LOST));
    CHECK(wb_put_signal(link, data, data, 4, sig, WB_ADD, 1, scope) == WB_ERR_PEER);
    if (k.lane % 2)
        link.bits &= ~(uint32_t)(WBI_LINK_MAPPED | WBI_LINK_QUEUED);
    CHECK(wb_put_signal(link, data, data, 4, sig, WB_ADD, 1, scope) == WB_ERR_PEER);
}

static void a_brief_message_learns_that_its_link_has_failed(world_rank *rank)
{
    for (uint64_t scope = WB_WARP; scope <= WB_BLOCK && rank->rank == 0; scope++) {
        expect_ok(wb_comm_clear_status(rank->comm));
        RUN(rank, send_briefly_across_a_failure, 1, 64, scope);
        expect_error(wb_comm_status(rank->comm), WB_ERR_PEER, "wb_put_signal with rank 1");
    }
}

const scenario fast_path_scenarios[] = {
    SCENARIO(packets_of_changing_size_reuse_one_inbox_in_every_scope, 2, 128 * KIB, 0, 0),
    SCENARIO(old_packets_never_pass_for_a_later_round, 2, 128 * KIB, 0, 0),
    SCENARIO(packets_stay_inside_an_inbox_of_their_own_size, 2, 128 * KIB, 0, 0),
    SCENARIO(packets_refuse_bad_arguments_and_a_wait_for_them_can_be_tried_again, 2, 128 * KIB, 0,
             0),
    SCENARIO(a_signal_covers_a_bulk_put_of_any_shape_in_every_scope, 2, 2 * MIB, 0, 0),
    SCENARIO(a_signal_covers_a_word_a_lane_in_short_warps_and_blocks_too, 2, 128 * KIB, 0, 0),
    SCENARIO(a_brief_message_learns_that_its_link_has_failed, 2, 128 * KIB, 0, SENDS_NOTHING),
    END_OF_SCENARIOS};
