/* wb_comm_flush, wb_comm_destroy and wb_free: an accepted put arrives, or the caller is told. */
#include "base/os.h"
#include "comm/comm.h"
#include "engine/proxy/proxy.h"
#include "support/cpu_calls.h"
#include "support/worlds.h"

enum { SHORT_MS = 100, SLOW_MS = 1200, PART = 64 << 10 };

static wb_comm *sender;

/* Rank 1 stops or resumes whatever carries rank 0's puts. */
static void hold_up_puts(world_rank *rank, bool held)
{
    if (rank->setup->model)
        model_pause(0, held);
    else if (strcmp(rank->setup->engine, "fabric") == 0)
        world_pause_engine(rank, held);
    else
        (held ? wb_poller_pause : wb_poller_resume)(&((wb_proxy *)sender->engine)->poller);
}

static void put_while_held_up(world_rank *rank)
{
    fill_outbox(rank);
    if (rank->rank == 0)
        sender = rank->comm;
    world_meet(rank);
    if (rank->rank == 1)
        hold_up_puts(rank, true);
    world_meet(rank);
    if (rank->rank == 0)
        expect_ok(put_part(rank, link_to(rank, 1, 0), 0, PART));
    world_meet(rank);
}

static wb_status destroy(world_rank *rank)
{
    wb_comm *comm = rank->comm;
    rank->comm = NULL;
    return wb_comm_destroy(comm);
}

static void expect_arrival(world_rank *rank)
{
    static uint64_t words[PART / 8];
    if (rank->setup->model)
        model_peek(words, words_of(rank, INBOX), PART);
    else
        memcpy(words, words_of(rank, INBOX), PART);
    for (size_t i = 0; i < WB_COUNT(words); i++)
        expect(words[i] == pattern(0, i));
}

static void on_every_engine(int nranks, void (*rank_main)(world_rank *rank))
{
    static const model_config model = {.adapters = 3, .seed = 1};
    static const char *const engines[] = {"mlx5", "verbs", "copy", "fabric"};
    for (size_t i = 0; i < WB_COUNT(engines); i++)
        if (HAS_LIBFABRIC || strcmp(engines[i], "fabric") != 0)
            assert_world((world){.nranks = nranks,
                                 .engine = engines[i],
                                 .model = i < 2 ? &model : NULL,
                                 .buffer_bytes = BOXES_END},
                         rank_main);
}

static void destroy_behind_a_slow_put(world_rank *rank)
{
    put_while_held_up(rank);
    if (rank->rank == 0) {
        expect_ok(destroy(rank));
        return;
    }
    const uint64_t reads = rank->setup->model ? model_read_counters(0).reads : 0;
    wb_sleep_us(SLOW_MS * 1000);
    expect(wb_comm_alive(rank->comm, 0));
    hold_up_puts(rank, false);
    expect_eventually(!wb_comm_alive(rank->comm, 0));
    expect_arrival(rank);
    /* Only a READ shows that an adapter's writes have landed. */
    expect(!rank->setup->model || model_read_counters(0).reads == reads + 1);
}

static void a_slow_put_arrives_before_the_news_that_its_sender_has_left(void **state)
{
    (void)state;
    on_every_engine(2, destroy_behind_a_slow_put);
}

static void free_after_a_loss(world_rank *rank)
{
    put_while_held_up(rank);
    if (rank->rank == 2)
        expect_ok(wb_comm_abort(rank->comm));
    if (rank->rank == 0) {
        expect_eventually(!wb_comm_alive(rank->comm, 2));
        expect_ok(wb_comm_set_timeouts(rank->comm, SHORT_MS, 0));
        expect_error(wb_comm_flush(rank->comm), WB_ERR_TIMEOUT, "puts to rank 1 on channel 0");
        expect_error(wb_free(rank->comm, rank->buffer), WB_ERR_TIMEOUT, "puts to rank 1");
        expect(wb_buffer_ptr(rank->comm, rank->buffer));
        expect_ok(wb_comm_set_timeouts(rank->comm, 20000, 0));
    }
    world_meet(rank);
    if (rank->rank == 1)
        hold_up_puts(rank, false);
    if (rank->rank == 0) {
        expect_ok(wb_free(rank->comm, rank->buffer));
        expect_ok(wb_comm_flush(rank->comm));
        expect_ok(wb_comm_status(rank->comm));
    }
    world_meet(rank);
    if (rank->rank == 1)
        expect_arrival(rank);
}

static void after_a_loss_a_buffer_stays_until_its_puts_have_left(void **state)
{
    (void)state;
    on_every_engine(3, free_after_a_loss);
}

typedef enum ending { TIME_RUNS_OUT, SENDER_ABORTS, TARGET_ABORTS, TARGET_LEAVES, ENDINGS } ending;

static void give_up_on_a_put(world_rank *rank)
{
    static const struct {
        wb_status status;
        const char *words;
    } told[] = {{WB_ERR_TIMEOUT, "wb_comm_destroy: timed out waiting for the puts to rank 1"},
                {WB_ERR_ABORTED, "may not have arrived: this rank called wb_comm_abort"},
                {WB_ERR_PEER, "puts to rank 1 on channel 0 may not have arrived: it aborted"},
                {WB_OK, ""}};
    const ending how = *(const ending *)rank->setup->arg;
    put_while_held_up(rank);
    if (rank->rank == 0 && how == TIME_RUNS_OUT)
        expect_ok(wb_comm_set_timeouts(rank->comm, SHORT_MS, 0));
    if (how == (rank->rank == 0 ? SENDER_ABORTS : TARGET_ABORTS))
        expect_ok(wb_comm_abort(rank->comm));
    if (rank->rank == 1 && how == TARGET_LEAVES)
        expect_ok(destroy(rank));
    if (rank->rank == 0)
        expect_error(destroy(rank), told[how].status, told[how].words);
    world_meet(rank);
}

static void destroy_says_why_it_gave_up_on_a_put(void **state)
{
    (void)state;
    static const model_config model = {.adapters = 2};
    for (ending how = 0; how < ENDINGS; how++)
        assert_world((world){.nranks = 2,
                             .engine = "mlx5",
                             .model = &model,
                             .buffer_bytes = BOXES_END,
                             .arg = &how},
                     give_up_on_a_put);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_slow_put_arrives_before_the_news_that_its_sender_has_left),
        cmocka_unit_test(after_a_loss_a_buffer_stays_until_its_puts_have_left),
        cmocka_unit_test(destroy_says_why_it_gave_up_on_a_put),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
