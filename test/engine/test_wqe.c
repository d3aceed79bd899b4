/* Our WQEs against bytes that libmlx5 (rdma-core 44, 50 and 65) wrote for the same requests.
 * ".." is a byte that the library left unwritten. */
#include <endian.h>
#include <stdio.h>

#include <warpbell/device.h>

#include "base/os.h"
#include "support/cmocka_all.h"

#define QPN 0x0a1b2c
#define REMOTE ((wbi_keyed_address){0x00007e5566778800, htobe32(0x00d1d2d3)})
#define LOCAL ((wbi_keyed_address){0x00007f1122334400, htobe32(0x00c1c2c3)})

typedef struct vector {
    enum { WRITE, READ, INLINE, FETCH_ADD, COMPARE_SWAP } kind;
    uint32_t index, bytes;
    bool signalled;
    const char *dbrec, *wqe;
} vector;

static const vector vectors[] = {
    {WRITE, 0, 4096, true, "00000001",
     "00000008 0a1b2c03 00000008 00000000 "
     "00007e55 66778800 00d1d2d3 00000000 "
     "00001000 00c1c2c3 00007f11 22334400 "
     "........ ........ ........ ........ "},
    {WRITE, 1, 4096, false, "00000002",
     "00000108 0a1b2c03 00000000 00000000 "
     "00007e55 66778800 00d1d2d3 00000000 "
     "00001000 00c1c2c3 00007f11 22334400 "
     "........ ........ ........ ........ "},
    {WRITE, 3, 1, true, "00000004",
     "00000308 0a1b2c03 00000008 00000000 "
     "00007e55 66778800 00d1d2d3 00000000 "
     "00000001 00c1c2c3 00007f11 22334400 "
     "........ ........ ........ ........ "},
    {WRITE, 5, 1073741824, true, "00000006",
     "00000508 0a1b2c03 00000008 00000000 "
     "00007e55 66778800 00d1d2d3 00000000 "
     "40000000 00c1c2c3 00007f11 22334400 "
     "........ ........ ........ ........ "},
    {WRITE, 65535, 4096, true, "00000000",
     "00ffff08 0a1b2c03 00000008 00000000 "
     "00007e55 66778800 00d1d2d3 00000000 "
     "00001000 00c1c2c3 00007f11 22334400 "
     "........ ........ ........ ........ "},
    {WRITE, 65536, 4096, true, "00000001",
     "00000008 0a1b2c03 00000008 00000000 "
     "00007e55 66778800 00d1d2d3 00000000 "
     "00001000 00c1c2c3 00007f11 22334400 "
     "........ ........ ........ ........ "},
    {READ, 18, 4096, true, "00000013",
     "00001210 0a1b2c03 00000008 00000000 "
     "00007e55 66778800 00d1d2d3 00000000 "
     "00001000 00c1c2c3 00007f11 22334400 "
     "........ ........ ........ ........ "},
    {INLINE, 9, 4, true, "0000000a",
     "00000908 0a1b2c03 00000008 00000000 "
     "00007e55 66778800 00d1d2d3 00000000 "
     "80000004 40414243 ........ ........ "
     "........ ........ ........ ........ "},
    {INLINE, 10, 8, true, "0000000b",
     "00000a08 0a1b2c03 00000008 00000000 "
     "00007e55 66778800 00d1d2d3 00000000 "
     "80000008 40414243 44454647 ........ "
     "........ ........ ........ ........ "},
    {FETCH_ADD, 19, 8, true, "00000014",
     "00001312 0a1b2c04 00000008 00000000 "
     "00007e55 66778800 00d1d2d3 00000000 "
     "01020304 05060708 ........ ........ "
     "00000008 00c1c2c3 00007f11 22334400 "},
    {COMPARE_SWAP, 20, 8, true, "00000015",
     "00001411 0a1b2c04 00000008 00000000 "
     "00007e55 66778800 00d1d2d3 00000000 "
     "11121314 15161718 01020304 05060708 "
     "00000008 00c1c2c3 00007f11 22334400 "},
};

/* Three writes posted together, from index 21. */
static const char chain[] = "00001508 0a1b2c03 00000000 00000000 "
                            "00007e55 66778800 00d1d2d3 00000000 "
                            "00001000 00c1c2c3 00007f11 22334400 "
                            "........ ........ ........ ........ "
                            "00001608 0a1b2c03 00000000 00000000 "
                            "00007e55 66778800 00d1d2d3 00000000 "
                            "00001000 00c1c2c3 00007f11 22334400 "
                            "........ ........ ........ ........ "
                            "00001708 0a1b2c03 00000008 00000000 "
                            "00007e55 66778800 00d1d2d3 00000000 "
                            "00001000 00c1c2c3 00007f11 22334400 "
                            "........ ........ ........ ........ ";

static void assert_bytes(const void *bytes, const char *hex)
{
    const unsigned char *byte = bytes;
    for (const char *at = hex; *(at += strspn(at, " ")); at += 2, byte++) {
        char ours[3];
        snprintf(ours, sizeof ours, "%02x", *byte);
        if (*at != '.' && memcmp(ours, at, 2) != 0)
            fail_msg("byte %td is %s in %s", byte - (const unsigned char *)bytes, ours, hex);
    }
}

static void each_operation_equals_libmlx5s(void **state)
{
    (void)state;
    for (const vector *v = vectors; v < vectors + WB_COUNT(vectors); v++) {
        char block[WBI_WQE_BYTES];
        memset(block, 0x5a, sizeof block);
        const wbi_wqe_slot slot = {block, v->index, QPN, v->signalled ? WBI_WQE_SIGNALLED : 0};
        if (v->kind == INLINE)
            wbi_wqe_inline_write(slot, REMOTE, 0x4746454443424140, v->bytes);
        else if (v->kind == FETCH_ADD)
            wbi_wqe_fetch_add(slot, REMOTE, 0x0102030405060708, LOCAL);
        else if (v->kind == COMPARE_SWAP)
            wbi_wqe_compare_swap(slot, REMOTE, 0x0102030405060708, 0x1112131415161718, LOCAL);
        else
            wbi_wqe_transfer(slot, v->kind == READ ? WBI_WQE_READ : WBI_WQE_WRITE, REMOTE, LOCAL,
                             v->bytes);
        assert_bytes(block, v->wqe);
        const uint32_t dbrec = wbi_dbrec_value(v->index + 1);
        assert_bytes(&dbrec, v->dbrec);
    }
}

static void a_reservation_signals_its_last_wqe_alone(void **state)
{
    (void)state;
    char ring[128 * WBI_WQE_BYTES];
    const wbi_post post = {NULL, NULL, {ring, QPN, 128}, {NULL, NULL}, 21, 3, true, WBI_ALONE, 0};
    for (uint32_t nth = 0; nth < post.count; nth++)
        wbi_wqe_transfer(wbi_post_slot(&post, nth, 0), WBI_WQE_WRITE, REMOTE, LOCAL, 4096);
    assert_bytes(ring + 21 * WBI_WQE_BYTES, chain);

    const wb_put_entry entries[] = {{0, 0, 4096}, {8, 8, 0}, {0, 0, 4096}, {0, 0, 4096}, {0, 0, 1}};
    memset(ring, 0, sizeof ring);
    assert_int_equal(
        wbi_write_entries(&post, (wbi_list){.entries = entries, .count = 5}, 0, 3, REMOTE, LOCAL),
        4);
    assert_bytes(ring + 21 * WBI_WQE_BYTES, chain);
}

static void the_doorbell_holds_16_bits_of_the_producer_and_the_qp(void **state)
{
    (void)state;
    const uint64_t doorbell = wbi_doorbell_value(0x7712345, QPN);
    assert_bytes(&doorbell, "00234500 0a1b2c00");
}

static void completions_read_as_libmlx5_read_them(void **state)
{
    (void)state;
    static const struct {
        uint32_t last_word, index;
        bool failed;
    } completions[] = {
        {0x00000000, 0, false}, {0x00010000, 1, false},
        {0x000400d0, 4, true},  {0x000700d0, 7, true},
        {0x00080001, 8, false}, {0xffffffff, 0xffff, false}, /* nothing has completed */
    };
    for (size_t i = 0; i < WB_COUNT(completions); i++) {
        assert_int_equal(wbi_cqe_counter(htobe32(completions[i].last_word)), completions[i].index);
        assert_int_equal(wbi_cqe_failed(htobe32(completions[i].last_word)), completions[i].failed);
    }
}

/* Against 64-bit indices, for every state in which a waiter can find the queue. */
static void a_16_bit_counter_never_misleads_a_waiter(void **state)
{
    (void)state;
    const int64_t index = 0xfffffff0;
    for (int64_t depth = 8; depth <= WBI_MAX_QUEUE_DEPTH; depth *= 64)
        for (int64_t head = index - 140000; head < index + 140000; head++)
            for (int64_t in_flight = 0; in_flight <= depth; in_flight += depth / 2) {
                const int64_t last_done = head - in_flight - 1;
                const uint64_t cursor = (uint64_t)(head + 70000) << 32 | 70000;
                const uint32_t word = htobe32((uint32_t)last_done << 16);
                if (wbi_has_completed((uint32_t)index, cursor, word, (uint32_t)depth) !=
                    (last_done >= index))
                    fail_msg("depth %ld, head %+ld, %ld in flight", depth, head - index, in_flight);
            }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_operation_equals_libmlx5s),
        cmocka_unit_test(a_reservation_signals_its_last_wqe_alone),
        cmocka_unit_test(the_doorbell_holds_16_bits_of_the_producer_and_the_qp),
        cmocka_unit_test(completions_read_as_libmlx5_read_them),
        cmocka_unit_test(a_16_bit_counter_never_misleads_a_waiter),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
