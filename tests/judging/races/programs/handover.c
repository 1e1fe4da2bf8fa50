/* A child stores a value and says so, and its parent loads it.
 * Usage: handover POOL CHANNEL right|late-write-back|early-invalidation|locked|stale-store
 *
 * The parent maps the pool only for reading, unless it has to store. */
#include <arpa/inet.h>
#include <err.h>
#include <fcntl.h>
#include <immintrin.h>
#include <stdbool.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

static char **arguments;
static int ends[2];

static bool is(const char *word) {
    return !strcmp(arguments[2], word) || !strcmp(arguments[3], word);
}

static bool waits(void) { return is("wait") || is("successor"); }

static void flush(volatile long *address) {
    _mm_clflushopt((void *)address);
    _mm_mfence();
}

static bool connect_ends(int family, int type) {
    struct sockaddr_in host = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct sockaddr_un path = {AF_UNIX, "handover.socket"};
    struct sockaddr *address = family == AF_UNIX ? (void *)&path : (void *)&host;
    socklen_t size = family == AF_UNIX ? sizeof path : sizeof host;
    ends[0] = socket(family, type, 0), ends[1] = socket(family, type, 0);
    if (bind(ends[0], address, size) || (family == AF_INET && getsockname(ends[0], address, &size)))
        return false;
    if (type == SOCK_DGRAM)
        return !connect(ends[1], address, size);
    return !listen(ends[0], 1) && !connect(ends[1], address, size) &&
           (ends[0] = accept(ends[0], NULL, NULL)) >= 0;
}

static volatile long *map(int flags) {
    int protection = flags == O_RDWR ? PROT_READ | PROT_WRITE : PROT_READ;
    return mmap(NULL, 4096, protection, MAP_SHARED, open(arguments[1], flags), 0);
}

static int child(void) {
    volatile long *value = map(O_RDWR);
    if (is("locked"))
        __atomic_fetch_add(value, 7, __ATOMIC_SEQ_CST);
    else
        *value = 7; /* store: value */
    if (is("rewritten"))
        *value = 7 + (1L << 32);
    if (!is("late-write-back") && !is("locked"))
        flush(value);
    if (waits())
        return 0;
    if (is("close") ? close(ends[1]) : write(ends[1], "", 1) != 1)
        return 1;
    flush(value);
    return 0;
}

int main(int argc, char **argv) {
    arguments = argv;
    if (argc != 4 || (access(argv[1], F_OK) && ftruncate(creat(argv[1], 0666), 4096)))
        errx(2, "usage: handover POOL CHANNEL FORM");
    if (!(is("socketpair")  ? !socketpair(AF_UNIX, SOCK_STREAM, 0, ends)
          : is("unix")      ? connect_ends(AF_UNIX, SOCK_STREAM)
          : is("datagrams") ? connect_ends(AF_UNIX, SOCK_DGRAM)
          : is("tcp")       ? connect_ends(AF_INET, SOCK_STREAM)
          : is("udp")       ? connect_ends(AF_INET, SOCK_DGRAM)
                            : !pipe(ends)))
        err(2, "%s", argv[2]);
    volatile long *value = map(is("stale-store") ? O_RDWR : O_RDONLY);
    if (is("early-invalidation"))
        flush(value);
    if (!fork())
        return child();
    char byte;
    close(ends[1]);
    if (waits() ? wait(NULL) < 0 : read(ends[0], &byte, 1) < 0)
        err(1, "%s", argv[2]);
    if (is("successor") && fork())
        return wait(NULL) < 0;
    if (is("stale-store"))
        value[1] = 1; /* store: neighbour */
    if (!is("early-invalidation") && !is("locked"))
        flush(value);
    int seen = *(volatile int *)value; /* load: value */
    wait(NULL);
    return seen != 7;
}
