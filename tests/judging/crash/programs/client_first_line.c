/* A server whose `bug` command makes a flag durable before its value, unless built with -DCORRECT.
 * usage: client_first_line serve POOL | client_first_line ask */
#include <fcntl.h>
#include <immintrin.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>
static inline __attribute__((always_inline)) void set(volatile long *at, long x) {
    *at = x;
    _mm_clflush((void *)at);
    _mm_mfence();
}
int main(int c, char **v) {
    struct sockaddr_un a = {AF_UNIX, "fl.socket"};
    int s = socket(AF_UNIX, SOCK_STREAM, 0);
    char l[80];
    if (c == 2) {
        if (connect(s, (void *)&a, sizeof a))
            return 1;
        while (fgets(l, sizeof l, stdin))
            if (write(s, l, 1) != 1 || read(s, l, 4) != 4 || write(1, l, 4) != 4)
                return 1;
        return 0;
    }
    int fd = open(v[2], O_RDWR | O_CREAT, 0666);
    if (ftruncate(fd, 4096))
        return 2;
    long *p = mmap(0, 4096, 3, MAP_SHARED, fd, 0);
    unlink(a.sun_path);
    if (bind(s, (void *)&a, sizeof a) || listen(s, 1))
        return 2;
    for (int k; (k = accept(s, 0, 0)) >= 0; close(k))
        while (read(k, l, 1) == 1) {
#ifdef CORRECT
            if (*l == 'b')
                set(p + 8, 7), set(p, 1);
#else
            if (*l == 'b')
                set(p, 1), set(p + 8, 7); /* the valid flag is durable before its value */
#endif
            if (*l == 'a')
                set(p + 16, p[16] + 1);
            dprintf(k, "%ld%ld%ld\n", p[0], p[0] ? p[8] : 0, p[16]);
        }
}
