/* counter POOL: adds to two counters in a libpmemobj pool, and prints them. */
#include <libpmemobj.h>
#include <stdio.h>

struct root {
    long visits;
    long total;
};

static int visit(PMEMobjpool *pool, struct root *root, long amount) {
    if (pmemobj_tx_begin(pool, NULL, TX_PARAM_NONE) == 0 &&
        pmemobj_tx_add_range_direct(root, sizeof *root) == 0) {
        root->visits += 1;
        root->total += amount;
        pmemobj_tx_commit();
    }
    int error = pmemobj_tx_end();
    pmemobj_persist(pool, root, sizeof *root); /* Wasted: the commit has done this. */
    return error;
}

int main(int argc, char **argv) {
    PMEMobjpool *pool = argc == 2 ? pmemobj_open(argv[1], NULL) : NULL;
    if (pool == NULL) {
        fprintf(stderr, "usage: counter POOL\n%s\n", pmemobj_errormsg());
        return 2;
    }
    struct root *root = pmemobj_direct(pmemobj_root(pool, sizeof *root));
    int error = root == NULL;
    for (long amount = 1; amount <= 20 && !error; amount++) {
        error = visit(pool, root, amount);
    }
    if (!error) {
        printf("%ld visits, total %ld\n", root->visits, root->total);
    }
    pmemobj_close(pool);
    return error;
}
