/* A libpmemobj transaction that changes a count without logging it. */
#include <libpmemobj.h>
#include <stdio.h>
struct node {
    PMEMoid next;
    long v;
};
struct root {
    PMEMoid head;
    char pad[112];
    long count;
};
int main(int argc, char **argv) {
    PMEMobjpool *pop = pmemobj_open(argv[argc - 1], "t");
    if (!pop)
        pop = pmemobj_create(argv[argc - 1], "t", PMEMOBJ_MIN_POOL, 0600);
    struct root *r = pmemobj_direct(pmemobj_root(pop, sizeof *r));
    char line[64];
    long v;
    while (fgets(line, sizeof line, stdin)) {
        if (sscanf(line, "put %ld", &v) == 1) {
            TX_BEGIN(pop) {
                PMEMoid o = pmemobj_tx_zalloc(sizeof(struct node), 1);
                struct node *n = pmemobj_direct(o);
                n->v = v;
                n->next = r->head;
                r->count++; /* bug */
                pmemobj_tx_add_range_direct(&r->head, sizeof r->head);
                r->head = o;
            }
            TX_END
            puts("ok");
        } else {
            printf("%ld:", r->count);
            for (struct node *n = pmemobj_direct(r->head); n; n = pmemobj_direct(n->next))
                printf(" %ld", n->v);
            puts("");
        }
        fflush(stdout);
    }
}
