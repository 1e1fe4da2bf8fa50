/* Preloaded beneath the window's library: a slow disk, which holds only what was really synced.
 * $SYNCED/INODE is a file as it was when its last finished sync began. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Straight to the kernel, since the window's library wraps libc's calls. */
static long kernel(long number, long a, long b, long c, long d) {
    register long r10 __asm__("r10") = d;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10)
                     : "rcx", "r11", "memory");
    return number;
}
#define KERNEL(name, a, b, c, d) kernel(SYS_##name, (long)(a), (long)(b), (long)(c), (long)(d))

static int keep(const char *path) {
    char name[4096], draft[4200];
    struct stat file;
    snprintf(name, sizeof name, "%s/full", getenv("SYNCED"));
    if (access(name, F_OK) == 0)
        return errno = ENOSPC, -1;
    if (stat(path, &file) != 0 || !S_ISREG(file.st_mode))
        return 0;
    snprintf(name, sizeof name, "%s/%lu", getenv("SYNCED"), file.st_ino);
    snprintf(draft, sizeof draft, "%s.%d", name, gettid());
    long source = KERNEL(open, path, O_RDONLY, 0, 0);
    long copy = KERNEL(open, draft, O_WRONLY | O_CREAT | O_TRUNC, 0666, 0);
    while (KERNEL(sendfile, copy, source, 0, file.st_size) > 0)
        continue;
    KERNEL(close, source, 0, 0, 0);
    KERNEL(close, copy, 0, 0, 0);
    usleep(3000);
    return KERNEL(rename, draft, name, 0, 0);
}

int fsync(int file) {
    char path[64];
    snprintf(path, sizeof path, "/proc/thread-self/fd/%d", file);
    return keep(path);
}

int fdatasync(int file) { return fsync(file); }

/* There is one pool, and the window's library syncs it whole. */
int msync(void *start, size_t size, int flags) {
    (void)start, (void)size, (void)flags;
    return keep(getenv("SYNCED_POOL"));
}
