/* A crash-safe server whose recovery takes two seconds. */
#include <fcntl.h>
#include <immintrin.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>
static long *p;
static void set(volatile long *at, long x) {
    *at = x;
    _mm_clflush((void *)at);
    _mm_mfence();
}
static void stop(__attribute__((unused)) int number) {
    set(p, 0);
    _exit(0);
}
int main(int c, char **v) {
    struct sockaddr_un a = {AF_UNIX, "slow.socket"};
    int s = socket(AF_UNIX, SOCK_STREAM, 0);
    char l[80];
    if (c == 2) {
        if (connect(s, (void *)&a, sizeof a))
            return perror("connect"), 1;
        while (fgets(l, sizeof l, stdin))
            if (write(s, l, 1) != 1 || read(s, l, 2) != 2 || write(1, l, 2) != 2)
                return 1;
        return 0;
    }
    int fd = open(v[2], O_RDWR | O_CREAT, 0666);
    if (ftruncate(fd, 4096))
        return 2;
    p = mmap(0, 4096, 3, MAP_SHARED, fd, 0);
    if (p[0])
        sleep(2);
    signal(SIGTERM, stop);
    set(p, 1);
    unlink(a.sun_path);
    if (bind(s, (void *)&a, sizeof a) || listen(s, 1))
        return 2;
    for (int k; (k = accept(s, 0, 0)) >= 0; close(k))
        while (read(k, l, 1) == 1) {
            if (*l == 'a')
                set(p + 8, p[8] + 1);
            dprintf(k, "%ld\n", p[8]);
        }
}
