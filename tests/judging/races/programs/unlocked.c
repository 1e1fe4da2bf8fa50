/* A reader copies a value that a transaction changes under no lock. Usage: unlocked POOL
 *
 * The reader has so little to do that it is done if it runs while the transaction begins. */
#include <err.h>
#include <libpmemobj.h>
#include <pthread.h>

enum { ROUNDS = 20 };

static PMEMobjpool *pool;
static struct {
    long value;
    char apart[128];
    long copy;
} * root;

static void *reader(void *unused) {
    for (int i = 0; i < ROUNDS; i++) {
        root->copy = root->value; /* load: value */
        pmemobj_persist(pool, &root->copy, sizeof root->copy);
    }
    return unused;
}

static void set(long value) {
    TX_BEGIN(pool) {
        pmemobj_tx_add_range_direct(&root->value, sizeof root->value);
        root->value = value; /* store: value */
    }
    TX_END
}

static void *writer(void *unused) {
    for (int i = 1; i <= ROUNDS; i++)
        set(i);
    return unused;
}

int main(int argc, char **argv) {
    if (argc != 2 || !(pool = pmemobj_create(argv[1], "unlocked", PMEMOBJ_MIN_POOL, 0666)))
        errx(2, "usage: unlocked POOL");
    root = pmemobj_direct(pmemobj_root(pool, sizeof *root));
    pthread_t threads[2];
    pthread_create(&threads[0], NULL, writer, NULL);
    pthread_create(&threads[1], NULL, reader, NULL);
    pthread_join(threads[0], NULL);
    pthread_join(threads[1], NULL);
    pmemobj_close(pool);
    return 0;
}
