/* A bank on libpmemobj.
 * Usage: transactions POOL TRANSFERS
 *
 * A transfer is one transaction. It changes two balances, allocates a receipt, and frees the
 * payer's previous receipt. */
#include <err.h>
#include <errno.h>
#include <libpmemobj.h>
#include <stdlib.h>
#include <string.h>

#include "timed.h"

enum { ACCOUNTS = 1 << 14, POOL_BYTES = 16 << 20, RECEIPT_TYPE = 1 };

static const char LAYOUT[] = "bank";

struct receipt {
    uint32_t payer, payee;
    int64_t amount;
    unsigned char note[96];
};

struct account {
    int64_t balance;
    PMEMoid receipt;
};

static void transfer(PMEMobjpool *pool, struct account *accounts, const struct receipt *receipt) {
    struct account *payer = &accounts[receipt->payer], *payee = &accounts[receipt->payee];
    TX_BEGIN(pool) {
        pmemobj_tx_add_range_direct(payer, sizeof *payer);
        pmemobj_tx_add_range_direct(&payee->balance, sizeof payee->balance);
        payer->balance -= receipt->amount;
        payee->balance += receipt->amount;
        pmemobj_tx_free(payer->receipt);
        payer->receipt = pmemobj_tx_alloc(sizeof *receipt, RECEIPT_TYPE);
        memcpy(pmemobj_direct(payer->receipt), receipt, sizeof *receipt);
    }
    TX_ONABORT { errx(1, "a transfer failed: %s", pmemobj_errormsg()); }
    TX_END
}

static int64_t expected_balances[ACCOUNTS];

static void check(const struct account *accounts) {
    for (uint32_t i = 0; i < ACCOUNTS; i++) {
        const struct receipt *receipt = pmemobj_direct(accounts[i].receipt);
        if (accounts[i].balance != expected_balances[i] || (receipt && receipt->payer != i))
            errx(1, "account %u is wrong", i);
    }
}

int main(int argc, char **argv) {
    long count = argc == 3 ? atol(argv[2]) : 0;
    if (count < 1)
        errx(2, "usage: transactions POOL TRANSFERS");
    PMEMobjpool *pool = pmemobj_create(argv[1], LAYOUT, POOL_BYTES, 0666);
    if (!pool && errno == EEXIST)
        pool = pmemobj_open(argv[1], LAYOUT);
    struct account *accounts =
        pool ? pmemobj_direct(pmemobj_root(pool, ACCOUNTS * sizeof *accounts)) : NULL;
    if (!accounts)
        errx(2, "%s: %s", argv[1], pmemobj_errormsg());
    for (uint32_t i = 0; i < ACCOUNTS; i++)
        expected_balances[i] = accounts[i].balance;
    struct receipt receipt;
    uint64_t random = 0;
    fill_randomly(receipt.note, sizeof receipt.note, 0);

    double started = cpu_seconds();
    for (long i = 0; i < count; i++) {
        receipt.payer = next_random(&random) % ACCOUNTS;
        receipt.payee = next_random(&random) % ACCOUNTS;
        receipt.amount = next_random(&random) % 1000;
        transfer(pool, accounts, &receipt);
        expected_balances[receipt.payer] -= receipt.amount;
        expected_balances[receipt.payee] += receipt.amount;
    }
    print_rate(count, started);
    check(accounts);
    pmemobj_close(pool);
    return 0;
}
