/* workers MASTER WORKER COUNT: a master that never syncs, and workers that write until they are
 * stopped. Each prints a dot once it is under way. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static _Noreturn void work(const char *kind) {
    int log = open("log", O_WRONLY | O_CREAT | O_APPEND, 0666);
    for (int round = 0;; round++, usleep(100000))
        if (write(log, "x", 1) != 1 || (strcmp(kind, "never-syncs") && fsync(log)) ||
            (round == 1 && write(1, ".", 1) != 1))
            _exit(1);
}

int main(int count, char **words) {
    sigset_t all;
    sigfillset(&all);
    const char *master = words[1];
    if (strcmp(master, "plain") != 0)
        syscall(SYS_rt_sigprocmask, SIG_BLOCK, &all, NULL, NSIG / 8);
    for (int left = atoi(words[count - 1]); left > 0; left--) {
        if (fork() != 0)
            continue;
        if (strcmp(master, "grandparent") == 0 && fork() != 0)
            _exit(wait(NULL) < 0);
        work(words[2]);
    }
    close(1);
    struct signalfd_siginfo got;
    if (strcmp(master, "signalfd") == 0)
        for (int source = signalfd(-1, &all, 0); read(source, &got, sizeof got) > 0;)
            continue;
    if (strcmp(master, "sigwait") == 0)
        sigwaitinfo(&all, NULL);
    for (;;)
        pause();
}
