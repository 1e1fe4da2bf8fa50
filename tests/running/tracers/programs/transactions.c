/* Usage: transactions POOL. Runs on libpmemobj, in a pool that exists. */
#include <libpmemobj.h>
#include <string.h>

int main(int count, char **words) {
    PMEMobjpool *pool = count == 2 ? pmemobj_open(words[1], NULL) : NULL;
    if (!pool)
        return 2;
    PMEMoid root = pmemobj_root(pool, 1024);
    for (volatile int i = 0; i < 3; i++) {
        TX_BEGIN(pool) {
            pmemobj_tx_add_range(root, 0, 1024);
            memset(pmemobj_direct(root), i + 1, 1024);
        }
        TX_END
    }
    pmemobj_close(pool);
    return 0;
}
