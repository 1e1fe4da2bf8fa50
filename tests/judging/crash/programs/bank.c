/* Transfers between accounts, in libpmemobj transactions: bank create|run|careless|check POOL. */
#include "pool.h"

#include <libpmemobj.h>

enum { ACCOUNTS = 4, TRANSFERS = 4 };

struct bank {
    uint64_t transfers;
    PMEMoid receipt; /* of the latest transfer */
    struct {
        int64_t balance, rest_of_line[7];
    } accounts[ACCOUNTS];
};

static void transfer(PMEMobjpool *pool, struct bank *bank, int careless) {
    int64_t *from = &bank->accounts[bank->transfers % ACCOUNTS].balance;
    int64_t *to = &bank->accounts[(bank->transfers + 1) % ACCOUNTS].balance;
    TX_BEGIN(pool) {
        pmemobj_tx_add_range_direct(bank, sizeof bank->transfers + sizeof bank->receipt);
        pmemobj_tx_add_range_direct(from, sizeof *from);
        if (!careless)
            pmemobj_tx_add_range_direct(to, sizeof *to);
        bank->transfers++;
        *from -= 10 * bank->transfers;
        *to += 10 * bank->transfers;
        pmemobj_tx_free(bank->receipt);
        bank->receipt = pmemobj_tx_alloc(sizeof(uint64_t), 1);
        *(uint64_t *)pmemobj_direct(bank->receipt) = bank->transfers;
    }
    TX_ONABORT { exit(9); }
    TX_END
}

static int check(struct bank *bank) {
    int64_t total = 0;
    for (int account = 0; account < ACCOUNTS; account++)
        total += bank->accounts[account].balance;
    if (total)
        return reject("money appeared or vanished");
    if (bank->transfers < acknowledged())
        return reject("an acknowledged transfer is missing");
    if (bank->transfers && *(uint64_t *)pmemobj_direct(bank->receipt) != bank->transfers)
        return reject("the receipt is wrong");
    return 0;
}

int main(int argc, char **argv) {
    if (argc != 3)
        return 9;
    PMEMobjpool *pool = strcmp(argv[1], "create")
                            ? pmemobj_open(argv[2], "bank")
                            : pmemobj_create(argv[2], "bank", PMEMOBJ_MIN_POOL, 0644);
    if (!pool)
        return reject(pmemobj_errormsg());
    struct bank *bank = pmemobj_direct(pmemobj_root(pool, sizeof *bank));
    if (!strcmp(argv[1], "check"))
        return check(bank);
    for (int i = 0; i < TRANSFERS && strcmp(argv[1], "create"); i++) {
        transfer(pool, bank, !strcmp(argv[1], "careless"));
        acknowledge();
    }
    pmemobj_close(pool);
    return 0;
}
