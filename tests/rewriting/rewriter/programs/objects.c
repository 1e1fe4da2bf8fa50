/* Usage: objects POOL. Adds to a libpmemobj list in transactions, and prints the list's sum. */
#include <err.h>
#include <libpmemobj.h>
#include <stdio.h>

struct node {
    PMEMoid next;
    long value;
};

static void push(PMEMobjpool *pool, struct node *head, long value) {
    if (pmemobj_tx_begin(pool, NULL, TX_PARAM_NONE) || pmemobj_tx_add_range_direct(head, 16))
        errx(1, "%s", pmemobj_errormsg());
    PMEMoid added = pmemobj_tx_zalloc(sizeof *head + (size_t)value * 8, 1);
    *(struct node *)pmemobj_direct(added) = (struct node){head->next, value};
    head->next = added;
    pmemobj_tx_commit();
    pmemobj_tx_end();
}

int main(int argc, char **argv) {
    PMEMobjpool *pool = argc == 2 ? pmemobj_open(argv[1], NULL) : NULL;
    if (!pool)
        errx(1, "%s", pmemobj_errormsg());
    struct node *head = pmemobj_direct(pmemobj_root(pool, sizeof *head));
    for (long value = 1; value <= 100; value++)
        push(pool, head, value);
    long sum = 0;
    for (struct node *node = head; node; node = pmemobj_direct(node->next))
        sum += node->value;
    printf("%ld\n", sum);
    pmemobj_close(pool);
}
