/* The proxy's decoder: it accepts what kernels write, and nothing that leaves a buffer. */
#include <endian.h>

#include <warpbell/impl/wqe.h>

#include "engine/proxy/request.h"
#include "support/cmocka_all.h"

enum {
    BYTES = 4096,
    BUFFER_INDEX = 3,
    KEY = WBI_MAX_BUFFERS + BUFFER_INDEX,
    INDEX = 0x12345,
    PEER = 1
};
#define REMOTE ((uint64_t)0x7f0000100000)

static char local[BYTES];
static wb_copy_of copies[2] = {[PEER] = {.address = REMOTE}};
static const wb_symmetric memory = {.bytes = BYTES, .local = local, .copies = copies};
static const wb_proxy_buffer buffers[WBI_MAX_BUFFERS] = {
    [BUFFER_INDEX] = {&memory, KEY}, [BUFFER_INDEX + 1] = {NULL, KEY + 1} /* freed */};

static _Alignas(WBI_WQE_BYTES) char block[WBI_WQE_BYTES];
static const wbi_wqe_slot slot = {.block = block, .index = INDEX};
static wb_request request;

static wbi_keyed_address far(int64_t offset)
{
    return (wbi_keyed_address){REMOTE + (uint64_t)offset, htobe32(KEY)};
}

static wbi_keyed_address near(int64_t offset)
{
    return (wbi_keyed_address){(uint64_t)local + (uint64_t)offset, htobe32(KEY)};
}

static wb_syndrome decode(void)
{
    return wb_request_decode(block, INDEX, buffers, PEER, &request);
}

static wb_syndrome transfer(uint32_t opcode, wbi_keyed_address remote, wbi_keyed_address own,
                            uint32_t bytes)
{
    wbi_wqe_transfer(slot, opcode, remote, own, bytes);
    return decode();
}

static wb_syndrome word(wb_request_kind kind, int64_t offset, uint32_t bytes)
{
    const wbi_keyed_address sink = {0, htobe32(WBI_MAX_BUFFERS + WBI_SCRATCH_BUFFER)},
                            result = kind == WB_REQUEST_ADD ? sink : near(8);
    if (kind == WB_REQUEST_SET)
        wbi_wqe_inline_write(slot, far(offset), 0x1122334455667788, bytes);
    else if (kind == WB_REQUEST_COMPARE_SWAP && bytes == 8)
        wbi_wqe_compare_swap(slot, far(offset), 0x0102, 0x1122334455667788, result);
    else if (kind == WB_REQUEST_COMPARE_SWAP)
        wbi_wqe_masked_compare_swap32(slot, far(offset), 0x0102, 0x55667788, result);
    else if (bytes == 8)
        wbi_wqe_fetch_add(slot, far(offset), 0x1122334455667788, result);
    else
        wbi_wqe_masked_add32(slot, far(offset), 0x55667788, result);
    return decode();
}

static void transfers_stay_inside_both_buffers(void **state)
{
    (void)state;
    static const struct {
        int64_t offset;
        uint32_t bytes;
    } outside[] = {{-1, 1},    {-1, 2},        {BYTES, 1},     {BYTES - 1, 2},
                   {1, BYTES}, {INT64_MIN, 1}, {INT64_MAX, 1}, {-(int64_t)REMOTE - 1, 2}};
    for (int reads = 0; reads <= 1; reads++) {
        const uint32_t opcode = reads ? WBI_WQE_READ : WBI_WQE_WRITE;
        assert_int_equal(transfer(opcode, far(0), near(0), BYTES), WB_SYNDROME_NONE);
        assert_int_equal(transfer(opcode, far(BYTES - 3), near(5), 3), WB_SYNDROME_NONE);
        assert_int_equal(request.kind, reads ? WB_REQUEST_READ : WB_REQUEST_WRITE);
        assert_int_equal(request.remote_offset, BYTES - 3);
        assert_int_equal(request.bytes, 3);
        assert_ptr_equal(request.local, local + 5);
        assert_true(request.remote_buffer == BUFFER_INDEX && request.local_buffer == BUFFER_INDEX);
        for (size_t i = 0; i < sizeof outside / sizeof *outside; i++) {
            assert_int_equal(transfer(opcode, far(outside[i].offset), near(0), outside[i].bytes),
                             WB_SYNDROME_REMOTE_ACCESS);
            assert_int_equal(transfer(opcode, far(0), near(outside[i].offset), outside[i].bytes),
                             WB_SYNDROME_LOCAL_PROTECTION);
        }
        assert_int_equal(transfer(opcode, far(0), near(0), 0), WB_SYNDROME_LOCAL_LENGTH);
        assert_int_equal(transfer(opcode, far(0), near(0), WBI_WQE_MAX_TRANSFER + 1),
                         WB_SYNDROME_LOCAL_LENGTH);
    }
}

static void words_are_aligned_and_inside_the_buffer(void **state)
{
    (void)state;
    for (wb_request_kind kind = WB_REQUEST_SET; kind <= WB_REQUEST_COMPARE_SWAP; kind++) {
        for (uint32_t bytes = 4; bytes <= 8; bytes += 4) {
            assert_int_equal(word(kind, BYTES - bytes, bytes), WB_SYNDROME_NONE);
            assert_int_equal(request.kind, kind);
            assert_int_equal(request.bytes, bytes);
            assert_int_equal(request.value, bytes == 4 ? 0x55667788 : 0x1122334455667788);
            assert_int_equal(request.expected, kind == WB_REQUEST_COMPARE_SWAP ? 0x0102 : 0);
            assert_ptr_equal(request.local, wb_request_kind_fetches(kind) ? local + 8 : NULL);
            assert_int_equal(word(kind, bytes / 2, bytes), WB_SYNDROME_REMOTE_INVALID_REQUEST);
            assert_int_equal(word(kind, BYTES, bytes), WB_SYNDROME_REMOTE_ACCESS);
            assert_int_equal(word(kind, -8, bytes), WB_SYNDROME_REMOTE_ACCESS);
        }
    }
}

static void stale_freed_and_unknown_keys_are_refused(void **state)
{
    (void)state;
    static const uint32_t keys[] = {BUFFER_INDEX, KEY + WBI_MAX_BUFFERS, KEY + 1, 0, UINT32_MAX};
    for (size_t i = 0; i < sizeof keys / sizeof *keys; i++) {
        wbi_keyed_address remote = far(0), own = near(0);
        remote.key = own.key = htobe32(keys[i]);
        assert_int_equal(transfer(WBI_WQE_WRITE, remote, near(0), 8), WB_SYNDROME_REMOTE_ACCESS);
        assert_int_equal(transfer(WBI_WQE_WRITE, far(0), own, 8), WB_SYNDROME_LOCAL_PROTECTION);
    }
}

static void malformed_blocks_are_refused(void **state)
{
    (void)state;
    memset(block, 0, sizeof block);
    assert_int_equal(wb_request_decode(block, 0, buffers, PEER, &request), WB_SYNDROME_BAD_WQE);

    assert_int_equal(transfer(WBI_WQE_WRITE, far(0), near(0), 8), WB_SYNDROME_NONE);
    assert_int_equal(wb_request_decode(block, INDEX + 8, buffers, PEER, &request),
                     WB_SYNDROME_BAD_WQE); /* left from the ring's last lap */
    static const uint32_t controls[][2] = {
        {WBI_WQE_WRITE, 2}, {WBI_WQE_WRITE, 4},          {WBI_WQE_READ, 4},
        {WBI_WQE_DUMP, 2},  {WBI_WQE_FETCH_ADD, 3},      {WBI_WQE_MASKED_ADD32, 3},
        {0x15, 4},          {1 << 24 | WBI_WQE_WRITE, 3}};
    for (size_t i = 0; i < sizeof controls / sizeof *controls; i++) {
        wbi_wqe_control(slot, controls[i][0], controls[i][1]);
        assert_int_equal(decode(), WB_SYNDROME_BAD_WQE);
    }

    assert_int_equal(word(WB_REQUEST_SET, 0, 0), WB_SYNDROME_LOCAL_LENGTH);
    assert_int_equal(word(WB_REQUEST_SET, 0, 12), WB_SYNDROME_LOCAL_LENGTH);
    assert_int_equal(word(WB_REQUEST_ADD, 0, 4), WB_SYNDROME_NONE);
    wbi_wqe_segment(block, 2, 1, 1, 0, 0); /* a carry boundary */
    assert_int_equal(decode(), WB_SYNDROME_BAD_WQE);
    assert_int_equal(word(WB_REQUEST_COMPARE_SWAP, 0, 4), WB_SYNDROME_NONE);
    wbi_wqe_segment(block, 2, 1, 1, ~0u, 0); /* compares no bit */
    assert_int_equal(decode(), WB_SYNDROME_BAD_WQE);

    assert_int_equal(word(WB_REQUEST_FETCH_ADD, 0, 8), WB_SYNDROME_NONE);
    wbi_wqe_data(block, 3, near(BYTES), 8);
    assert_int_equal(decode(), WB_SYNDROME_LOCAL_PROTECTION);
    wbi_wqe_data(block, 3, near(0), 16);
    assert_int_equal(decode(), WB_SYNDROME_LOCAL_LENGTH);
}

static void a_dump_reads_the_scratch_buffer_on_the_queue_to_self_alone(void **state)
{
    (void)state;
    static const wb_proxy_buffer scratch[WBI_MAX_BUFFERS] = {[WBI_SCRATCH_BUFFER] = {&memory, KEY}};
    wbi_wqe_dump(slot, near(WBI_SCRATCH_CONSTANT));
    assert_int_equal(wb_request_decode(block, INDEX, scratch, PEER, &request), WB_SYNDROME_BAD_WQE);
    assert_int_equal(wb_request_decode(block, INDEX, scratch, memory.rank, &request),
                     WB_SYNDROME_NONE);
    assert_true(request.kind == WB_REQUEST_READ && request.remote_buffer == WBI_SCRATCH_BUFFER);
    assert_int_equal(request.remote_offset, WBI_SCRATCH_CONSTANT);
    assert_ptr_equal(request.local, local + WBI_SCRATCH_SINK);
}

static void no_damaged_byte_leads_outside_a_buffer(void **state)
{
    (void)state;
    int accepted = 0;
    for (int damage = 0; damage < 5 * WBI_WQE_BYTES * 256; damage++) {
        const int shape = damage / (WBI_WQE_BYTES * 256);
        if (shape < 2)
            transfer(shape ? WBI_WQE_READ : WBI_WQE_WRITE, far(BYTES - 64), near(BYTES - 64), 32);
        else
            word(shape == 2 ? WB_REQUEST_SET : WB_REQUEST_ADD, BYTES - 8, shape == 3 ? 4 : 8);
        block[damage / 256 % WBI_WQE_BYTES] = (char)damage;
        if (decode())
            continue;
        accepted++;
        assert_int_equal(request.remote_buffer, BUFFER_INDEX);
        assert_in_range(request.bytes, 1, BYTES);
        assert_in_range(request.remote_offset, 0, BYTES - request.bytes);
        if (request.kind == WB_REQUEST_WRITE || request.kind == WB_REQUEST_READ)
            assert_in_range((uint64_t)request.local - (uint64_t)local, 0, BYTES - request.bytes);
        else
            assert_int_equal(request.remote_offset % request.bytes, 0);
    }
    assert_true(accepted > 0);
}

static void only_a_transfer_that_continues_another_at_both_ends_is_merged(void **state)
{
    (void)state;
    for (wb_request_kind kind = WB_REQUEST_WRITE; kind <= WB_REQUEST_ADD; kind++) {
        const wb_request first = {kind, 8, BUFFER_INDEX, BUFFER_INDEX, 64, local, 0, 0, KEY, KEY};
        const wb_request next = {kind, 8, BUFFER_INDEX, BUFFER_INDEX, 72, local + 8,
                                 0,    0, KEY,          KEY};
        wb_request others[] = {next, next, next, next, next, next, next, first};
        others[0].kind ^= 1;
        others[1].remote_buffer++;
        others[2].local_buffer++;
        others[3].remote_offset++;
        others[4].local--;
        others[5].bytes = WBI_WQE_MAX_TRANSFER - 7;
        others[6].bytes = UINT32_MAX;
        request = first;
        for (size_t i = 0; i < sizeof others / sizeof *others; i++)
            assert_false(wb_request_merge(&request, &others[i]));
        assert_int_equal(wb_request_merge(&request, &next), kind <= WB_REQUEST_READ);
        assert_int_equal(request.bytes, kind <= WB_REQUEST_READ ? 16 : 8);
        assert_true(request.local == local && request.remote_offset == 64);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(transfers_stay_inside_both_buffers),
        cmocka_unit_test(words_are_aligned_and_inside_the_buffer),
        cmocka_unit_test(stale_freed_and_unknown_keys_are_refused),
        cmocka_unit_test(malformed_blocks_are_refused),
        cmocka_unit_test(a_dump_reads_the_scratch_buffer_on_the_queue_to_self_alone),
        cmocka_unit_test(only_a_transfer_that_continues_another_at_both_ends_is_merged),
        cmocka_unit_test(no_damaged_byte_leads_outside_a_buffer)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
