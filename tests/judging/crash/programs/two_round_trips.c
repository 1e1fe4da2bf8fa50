/* A crash-safe server, whose client follows each `add` with a second request if it is given 2. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>
int main(int c, char **v) {
    struct sockaddr_un a = {AF_UNIX, "ea.sock"};
    int s = socket(AF_UNIX, SOCK_STREAM, 0);
    char l[99], b[8] = {0};
    if (c > 1 && v[1][0] == 'c') {
        if (connect(s, (void *)&a, sizeof a))
            return 1;
        while (fgets(l, sizeof l, stdin)) {
            write(s, l, 1);
            read(s, b, 4);
            if (l[0] == 'g')
                for (int i = 0; i < b[0]; i++)
                    printf("row %d\n", i);
            else {
                if (v[2][0] == '2') {
                    write(s, "p", 1);
                    read(s, b, 4);
                }
                puts("ok");
            }
            fflush(stdout);
        }
        return 0;
    }
    int f = open("pool", O_RDWR | O_CREAT, 0644);
    ftruncate(f, 4096);
    volatile long *n = mmap(0, 4096, 3, MAP_SHARED, f, 0);
    unlink(a.sun_path);
    bind(s, (void *)&a, sizeof a);
    listen(s, 1);
    for (int k; (k = accept(s, 0, 0)) >= 0; close(k))
        while (read(k, l, 1) == 1) {
            if (l[0] == 'a') {
                ++*n;
                __asm__ volatile("clflush %0; mfence" : "+m"(*n));
            }
            b[0] = *n;
            write(k, b, 4);
        }
}
