/* Marks a node obsolete long before its replacement is linked. A restart then waits for ever. */
#include <fcntl.h>
#include <immintrin.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>
struct node {
    long obsolete, v, w[6], a[64], b[64], c[64];
};
static volatile long *root;
static volatile struct node *nodes;
static void persist(volatile void *p) {
    _mm_clflush((void *)p);
    _mm_sfence();
}
static void head(volatile struct node *n) {
    for (int i = 0; i < 64; i++)
        n->a[i] = 1, persist(n->a + i);
}
static void middle(volatile struct node *n) {
    for (int i = 0; i < 64; i++)
        n->b[i] = 2, persist(n->b + i);
}
static void tail(volatile struct node *n) {
    for (int i = 0; i < 64; i++)
        n->c[i] = 3, persist(n->c + i);
}
static void put(long v) {
    volatile struct node *old = &nodes[*root], *n = old + 1;
    while (old->obsolete)
        usleep(1000);  /* waits for the writer that is replacing it */
    old->obsolete = 1; /* bug */
    head(n);
    middle(n);
    tail(n);
    n->v = v;
    persist(n);
    ++*root;
    persist(root);
}
int main(int argc, char **argv) {
    int fd = open(argv[argc - 1], O_RDWR | O_CREAT, 0600);
    if (ftruncate(fd, 65536))
        return 2;
    root = mmap(0, 65536, 3, MAP_SHARED, fd, 0);
    nodes = (void *)(root + 8);
    char line[64];
    long v;
    while (fgets(line, sizeof line, stdin)) {
        if (sscanf(line, "put %ld", &v) == 1)
            put(v), puts("ok");
        else
            printf("%ld\n", nodes[*root].v);
        fflush(stdout);
    }
}
