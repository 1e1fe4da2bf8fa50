/* A crash-safe server with a log beside its pool. It refuses a log that holds a reply. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>
int main(int c, char **v) {
    struct sockaddr_un a = {AF_UNIX, "rb.sock"};
    int s = socket(AF_UNIX, SOCK_STREAM, 0);
    char l[999] = {0};
    if (c > 1 && v[1][0] == 'c') {
        if (connect(s, (void *)&a, sizeof a))
            return 1;
        while (fgets(l, 99, stdin)) {
            write(s, l, 1);
            read(s, l, 5);
            puts("ok");
            fflush(stdout);
        }
        return 0;
    }
    int f = open("pool", O_RDWR | O_CREAT, 0644);
    ftruncate(f, 4096);
    volatile long *n = mmap(0, 4096, 3, MAP_SHARED, f, 0);
    int log = open("log", O_RDWR | O_CREAT | O_APPEND, 0644);
    if (read(log, l, 998) > 0 && strstr(l, "REPLY"))
        return fprintf(stderr, "the log holds: %s\n", l), 1;
    unlink(a.sun_path);
    bind(s, (void *)&a, sizeof a);
    listen(s, 1);
    for (int k; (k = accept(s, 0, 0)) >= 0; close(k))
        while (read(k, l, 1) == 1) {
            ++*n;
            __asm__ volatile("clflush %0; mfence" : "+m"(*n));
            dprintf(log, "record-%c ", l[0]);
            write(k, "REPLY", 5);
        }
}
