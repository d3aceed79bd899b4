/* Our DEVX commands against words worked out from the drivers' mlx5_ifc.h: "byte=word", others 0.
 */
#include <endian.h>
#include <stdlib.h>

#include "base/os.h"
#include "engine/mlx5/commands.h"
#include "support/cmocka_all.h"

static void assert_command(wb_command command, size_t bytes, const char *words)
{
    uint32_t expected[WB_COUNT(command.words)] = {0};
    for (char *at = (char *)words; *at;) {
        const unsigned long byte = strtoul(at, &at, 10);
        expected[byte / 4] = htobe32((uint32_t)strtoul(at + 1, &at, 16));
    }
    assert_int_equal(command.bytes, bytes);
    assert_memory_equal(command.words, expected, sizeof expected);
}

static void assert_words(wb_command command, const char *words)
{
    assert_command(command, 272, words);
}

static void short_commands(void **state)
{
    (void)state;
    assert_command(wb_command_query_hca_cap(WB_CAPABILITIES_ROCE), 16, "0=01000000 4=00000009");
    assert_command(wb_command_query_lag(), 16, "0=08420000");
    assert_command(wb_command_query_qp(0x123, true), 16, "0=050b0000 8=80000123");
    assert_command(wb_command_2err_qp(0x123), 16, "0=05070000 8=00000123");
}

static void create_cq(void **state)
{
    (void)state;
    const wb_cq_spec cq = {
        .cq_umem = {0x11, 0}, .dbr_umem = {0x22, 0x40}, .uar_page = 0x33, .c_eqn = 4};
    assert_words(wb_command_create_cq(&cq), "0=04000000 16=02120000 20=00000022 28=00000033 "
                                            "36=00000004 76=00000040 88=00000011 92=80000000");
}

static void create_qp(void **state)
{
    (void)state;
    const wb_qp_spec qp = {.wq_umem = {0x11, 0x1000},
                           .dbr_umem = {0x22, 0x80},
                           .log_sq_size = 10,
                           .uar_page = 0x33,
                           .pd = 5,
                           .cqn = 0x44,
                           .default_ts_format = true};
    assert_words(
        wb_command_create_qp(&qp),
        "0=05000000 24=00001800 28=00000005 32=00005040 36=00000033 148=00000044 180=00000044 "
        "188=00000080 196=03000000 232=10000000 252=00000022 260=00001000 264=00000011 "
        "268=80000000");
}

static void rst2init_qp(void **state)
{
    (void)state;
    assert_words(wb_command_rst2init_qp(0x123, &(wb_path){.port = 1}, 0, true),
                 "0=05020000 8=00000123 24=00001800 84=00010000 168=0003e000");
    assert_words(
        wb_command_rst2init_qp(0x123, &(wb_path){.port = 2, .pkey_index = 5}, 7, false),
        "0=05020000 8=00000123 24=00001800 36=07000000 48=00000005 84=00020000 168=0001e000");
}

static void init2rtr_qp(void **state)
{
    (void)state;
    const wb_path path = {.port = 1, .lid = 7, .mtu = 5, .log_rra_max = 4};
    assert_words(wb_command_init2rtr_qp(0x123, 0x456, &path),
                 "0=05030000 8=00000123 32=be000000 44=00000456 52=00000007 84=00010000 "
                 "168=00800000 172=0c000000");
}

static void init2rtr_qp_on_roce(void **state)
{
    (void)state;
    const wb_path path = {.port = 1,
                          .mtu = 3,
                          .service_level = 5,
                          .traffic_class = 106,
                          .gid_index = 3,
                          .roce = true,
                          .over_udp = true,
                          .gid = {[10] = 0xff, 0xff, 10, 0, 0, 2},
                          .bond_port = 2,
                          .udp_sport = 0xc123,
                          .rmac = {1, 2, 3, 4, 5, 6}};
    assert_words(
        wb_command_init2rtr_qp(0x123, 0x456, &path),
        "0=05030000 8=00000123 16=00008000 24=02000000 32=7e000000 44=00000456 56=000300ff "
        "72=0000ffff 76=0a000002 80=001ac123 84=50010102 88=03040506 172=0c000000");
    assert_words(wb_command_rts2rts_qp(0x123, 2), "0=05050000 8=00000123 16=00008000 24=02000000");
}

static void rtr2rts_qp(void **state)
{
    (void)state;
    assert_words(wb_command_rtr2rts_qp(0x123, 4), "0=05040000 8=00000123 56=a0000000 136=0087e000");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(create_cq),      cmocka_unit_test(create_qp),
        cmocka_unit_test(rst2init_qp),    cmocka_unit_test(init2rtr_qp),
        cmocka_unit_test(rtr2rts_qp),     cmocka_unit_test(init2rtr_qp_on_roce),
        cmocka_unit_test(short_commands),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
