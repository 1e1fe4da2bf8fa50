/* A repeatable workload on one primitive, and its checker for `bento crashtest`.
 *
 *     pmr_workload init SUBJECT POOL
 *     pmr_workload run SUBJECT POOL STEPS [HISTORY]
 *     pmr_workload check SUBJECT IMAGE [HISTORY]
 *
 * A run prints its history, a character a step: `.` for a step that finished, and `+` or `-` for
 * one that was interrupted and that recovery found done or not done. HISTORY is what the runs
 * before it printed, so a run can start from a crash image and be crashed again. With
 * WORKLOAD_MSYNC set, a run treats the pool as an ordinary file. */
#include "workload.h"

#include <unistd.h>

enum { ERASE_EVERY = 16, REOPEN_EVERY = 5 };

static const struct subject *subject;
static const char *path;
static unsigned pool_flags = PMR_POOL_ASSUME_PM;
static pmr_pool *pool;
static struct model model;
static uint64_t step;

static pmr_status take_step(pmr_pool *target, struct model *state) {
    if (!state->exists) {
        state->exists = true;
        return subject->create(target, state);
    }
    if (step % ERASE_EVERY)
        return subject->operate(target, state, step);
    *state = (struct model){0};
    if (!target)
        return PMR_OK;
    subject->close();
    return pmr_pool_erase(target, 0);
}

static void advance(char outcome) {
    if (outcome != '-')
        take_step(NULL, &model);
    step++;
}

static void replay(const char *history) {
    for (; history && *history; history++)
        advance(*history);
}

static void close_all(void) {
    subject->close();
    check(pmr_pool_close(pool));
}

static bool equal(const struct model *a, const struct model *b) {
    return a->exists == b->exists && a->size == b->size && memcmp(a->bytes, b->bytes, a->size) == 0;
}

/* Reopens the pool, and says whether it is as before the next step or as after it. */
static char recover(void) {
    struct model found, after = model;
    pmr_status status;
    do {
        close_all();
        check(pmr_pool_open(path, "workload", pool_flags, &pool));
        found = (struct model){0};
        status = subject->open(pool, &found);
    } while (status == PMR_ERR_IO);
    found.exists = status != PMR_ERR_UNFORMATTED;
    if (found.exists)
        check(status);
    if (equal(&found, &model))
        return '-';
    take_step(NULL, &after);
    if (!equal(&found, &after))
        fail(path, "the contents are neither the old ones nor the new ones");
    return '+';
}

/* Tests make a barrier fail with PMR_ERR_IO, to stand for a process that dies there. */
static char attempt_step(void) {
    struct model scratch = model;
    pmr_status status = take_step(pool, &scratch);
    if (status == PMR_ERR_IO)
        return recover();
    check(status);
    return '.';
}

static void require_settled(void) {
    if (recover() != '-')
        fail(path, "recovering again changed the contents");
}

static void acknowledge(char outcome) {
    if (write(STDOUT_FILENO, &outcome, 1) != 1)
        fail("standard output", "cannot write");
    advance(outcome);
}

static void run(int steps) {
    acknowledge(recover());
    while (steps--) {
        acknowledge(attempt_step());
        if (step % REOPEN_EVERY == 0)
            require_settled();
    }
}

static void check_image(void) {
    char acknowledged[1024] = "";
    const char *output_path = getenv("BENTO_OUTPUT");
    if (output_path) {
        FILE *output = fopen(output_path, "r");
        if (!output)
            fail(output_path, "cannot read");
        acknowledged[fread(acknowledged, 1, sizeof acknowledged - 1, output)] = '\0';
        fclose(output);
    }
    replay(acknowledged);
    advance(recover());
    /* What recovery left behind may show only under a further write. */
    advance(attempt_step());
    require_settled();
}

/* Leftovers from an earlier use, which creation has to clear. */
static void init(void) {
    check(pmr_pool_create(path, "workload", POOL_SIZE, PMR_POOL_ASSUME_PM, &pool));
    char *data = pmr_pool_data(pool);
    for (int line = 1; line < 4; line++)
        data[line * PMR_LINE] = 0x55;
    check(pmr_pool_persist(pool, data, 4 * PMR_LINE));
}

int main(int argc, char **argv) {
    enum { INIT, RUN, CHECK };
    if (argc < 4 || (strcmp(argv[1], "run") == 0 && argc < 5))
        fail("usage", "pmr_workload init|run|check SUBJECT POOL [STEPS] [HISTORY]");
    int command = choose(argv[1], (const char *const[]){"init", "run", "check", NULL});
    subject = subject_named(argv[2]);
    path = argv[3];
    if (command == INIT) {
        init();
    } else if (command == RUN) {
        if (getenv("WORKLOAD_MSYNC"))
            pool_flags = 0;
        replay(argv[5]);
        run(atoi(argv[4]));
    } else {
        replay(argv[4]);
        check_image();
    }
    close_all();
}
