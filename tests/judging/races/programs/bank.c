/* Threads that move money in libpmemobj transactions, under a lock in the pool.
 * Usage: bank right|racy|check POOL
 *
 * Each also keeps a receipt of how many transfers it has seen. The racy form frees the lock before
 * it commits. */
#include <err.h>
#include <libpmemobj.h>
#include <pthread.h>
#include <stdbool.h>
#include <string.h>

enum { THREADS = 3, TRANSFERS = 12, ACCOUNTS = 4 };

static struct bank {
    PMEMmutex lock;
    struct {
        long number, padding[15];
    } transfers, balances[ACCOUNTS];
    PMEMoid receipts[THREADS];
} * bank;
static PMEMobjpool *pool;
static bool is_right;

static void transfer(int from, int to) {
    pmemobj_mutex_lock(pool, &bank->lock);
    TX_BEGIN(pool) {
        TX_ADD_DIRECT(&bank->transfers);
        TX_ADD_DIRECT(&bank->balances);
        bank->balances[from].number -= 5;
        bank->balances[to].number += 5;
        bank->transfers.number++; /* store: transfers */
        if (!is_right)
            pmemobj_mutex_unlock(pool, &bank->lock);
    }
    TX_END
    if (is_right)
        pmemobj_mutex_unlock(pool, &bank->lock);
}

static void audit(PMEMoid *receipt) {
    pmemobj_mutex_lock(pool, &bank->lock);
    long seen = bank->transfers.number; /* load: transfers */
    pmemobj_mutex_unlock(pool, &bank->lock);
    TX_BEGIN(pool) {
        TX_ADD_DIRECT(receipt);
        pmemobj_tx_free(*receipt);
        *receipt = pmemobj_tx_alloc(sizeof seen, 1);
        *(long *)pmemobj_direct(*receipt) = seen;
    }
    TX_END
}

static void *work(void *receipt) {
    for (int i = 0; i < TRANSFERS; i++) {
        if (is_right || receipt == bank->receipts)
            transfer(i % ACCOUNTS, (i + 1) % ACCOUNTS);
        audit(receipt);
    }
    return NULL;
}

static int check(void) {
    long total = 0;
    for (int i = 0; i < ACCOUNTS; i++)
        total += bank->balances[i].number;
    for (int i = 0; i < THREADS; i++) {
        const long *seen = pmemobj_direct(bank->receipts[i]);
        if (total || (seen && *seen > bank->transfers.number))
            errx(1, "the books are wrong");
    }
    return 0;
}

int main(int argc, char **argv) {
    if (argc != 3)
        errx(2, "usage: bank right|racy|check POOL");
    bool checks = !strcmp(argv[1], "check");
    pool = checks ? pmemobj_open(argv[2], "bank")
                  : pmemobj_create(argv[2], "bank", PMEMOBJ_MIN_POOL, 0666);
    if (!pool)
        errx(2, "%s", pmemobj_errormsg());
    bank = pmemobj_direct(pmemobj_root(pool, sizeof *bank));
    if (checks)
        return check();
    is_right = !strcmp(argv[1], "right");
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        pthread_create(&threads[i], NULL, work, &bank->receipts[i]);
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    pmemobj_close(pool);
}
