/* Changes files in the working folder, in every way that the kernel offers. */
#define _GNU_SOURCE
#include <linux/fs.h>
#include <linux/openat2.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <sys/wait.h>

#include "pm.h"

static int make(const char *name, const char *text, int flags) {
    int file = open(name, O_RDWR | O_CREAT | flags, 0640);
    REQUIRE(file >= 0 && write(file, text, strlen(text)) >= 0);
    return file;
}

static void writes(void) {
    static char large[150000];
    struct iovec parts[] = {{"ab", 2}, {"", 0}, {"cde", 3}};
    int file = make("written", "0123456789", O_EXCL), pipe_ends[2];
    REQUIRE(writev(file, parts, 3) == 5 && pwritev(file, parts, 3, 100) == 5);
    REQUIRE(pwritev2(file, parts, 3, -1, 0) == 5 && pwritev2(file, parts, 3, 0, RWF_APPEND) == 5);
    REQUIRE(pwrite(file, memset(large, 7, sizeof large), sizeof large, 200) == sizeof large);
    REQUIRE(pwrite(make("written", "", O_APPEND), "end", 3, 0) == 3);
    int copy = open("copy", O_WRONLY | O_CREAT, 0200);
    loff_t from = 3, to = 50;
    REQUIRE(!fchmod(copy, 0600) && sendfile(copy, file, &from, 9) == 9);
    REQUIRE(copy_file_range(file, &from, copy, &to, 100000, 0) == 100000);
    REQUIRE(!pipe(pipe_ends) && write(pipe_ends[1], "piped", 5) == 5);
    REQUIRE(splice(pipe_ends[0], NULL, copy, NULL, 5, 0) == 5);
    /* Not every file system has these. */
    ioctl(make("clone", "", 0), FICLONE, file);
    fallocate(file, FALLOC_FL_COLLAPSE_RANGE, 4096, 4096);
    fallocate(file, FALLOC_FL_INSERT_RANGE, 0, 4096);
    fallocate(file, FALLOC_FL_ZERO_RANGE, 9000, 10);
    REQUIRE(!fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 140000, 1 << 20));
    REQUIRE(!fallocate(copy, 0, 0, 120000) && !ftruncate(copy, 110000));
    REQUIRE(!madvise(mmap(0, 8192, PROT_READ | PROT_WRITE, MAP_SHARED, file, 16384), 4096,
                     MADV_REMOVE));
    struct open_how how = {.flags = O_WRONLY | O_TRUNC};
    make("emptied", "full", 0);
    REQUIRE(syscall(SYS_openat2, AT_FDCWD, "emptied", &how, sizeof how) > 0);
    REQUIRE(syscall(SYS_creat, "created", 0604) > 0);
    REQUIRE(write(memfd_create("memory", 0), "x", 1) == 1);
    REQUIRE(write(open("/proc/self/comm", O_WRONLY), "x", 1) == 1);
}

static void names(void) {
    char link_name[64];
    REQUIRE(!mkdir("folder/", 0750) && !symlink("folder", "way") && !mkdir("way/inner", 0700));
    int folder = open("folder", O_RDONLY), file = make("way/a", "first", 0);
    REQUIRE(!renameat(folder, "a", folder, "inner/../b") && write(file, "+", 1) == 1);
    REQUIRE(!rename("folder", "moved") && write(file, "+", 1) == 1);
    REQUIRE(!link("moved/b", "second") && !rename("second", "moved/b"));
    REQUIRE(!unlinkat(folder, "b", 0) && write(file, "by no name", 10) == 10);
    REQUIRE(!symlinkat("../second", folder, "up") && !truncate("moved/up", 12));
    REQUIRE(!linkat(folder, "up", folder, "third", AT_SYMLINK_FOLLOW) && !chmod("moved/up", 0604));
    make("other", "other", 0);
    REQUIRE(!renameat2(AT_FDCWD, "other", folder, "inner", RENAME_EXCHANGE));
    int unnamed = open(".", O_TMPFILE | O_WRONLY, 0644);
    sprintf(link_name, "/proc/self/fd/%d", unnamed);
    REQUIRE(write(unnamed, "before", 6) == 6);
    REQUIRE(!linkat(AT_FDCWD, link_name, AT_FDCWD, "named", AT_SYMLINK_FOLLOW));
    REQUIRE(write(unnamed, " after", 6) == 6);
    for (int i = 0; i < 3; i++)
        REQUIRE(!close(make("again", "again", 0)) && !unlink("again"));
    REQUIRE(!mkfifo("fifo", 0600) && !mknod("plain", S_IFREG | 0600, 0));
    struct sockaddr_un address = {AF_UNIX, "socket"};
    REQUIRE(!bind(socket(AF_UNIX, SOCK_STREAM, 0), (void *)&address, sizeof address));
    REQUIRE(!mkdirat(folder, "gone", 0700) && !unlinkat(folder, "gone", AT_REMOVEDIR));
    REQUIRE(!fchdir(folder) && !chmod(".", 0700) && make("relative", "here", 0));
    REQUIRE(mkdir("relative", 0700) && unlink("absent") && rename("absent", "x"));
}

static void syncs(void) {
    int file = make("log", "one", 0);
    REQUIRE(!fsync(file) && !fdatasync(file) && !fsync(open(".", O_RDONLY)));
    make("log", "22", O_DSYNC | O_APPEND), make("log", "333", O_SYNC);
    REQUIRE(pwritev2(file, &(struct iovec){"4", 1}, 1, 9, RWF_DSYNC) == 1);
    REQUIRE(!sync_file_range(file, 0, 0, SYNC_FILE_RANGE_WRITE));
    void *view = mmap(0, 4096, PROT_READ, MAP_SHARED, file, 0);
    REQUIRE(!msync(view, 1, MS_ASYNC) && !msync(view, 1, MS_SYNC));
    *map_pool("pool") = 1;
    REQUIRE(!syncfs(file));
}

static void *append_lines(void *letter) {
    int file = make("shared", "", O_APPEND);
    for (int i = 0; i < 300; i++)
        REQUIRE(write(file, letter, 1) == 1 && pwrite(file, letter, 1, 0) == 1);
    return NULL;
}

static void races(void) {
    pthread_t other;
    pid_t child = fork();
    REQUIRE(!pthread_create(&other, NULL, append_lines, child ? "a" : "b"));
    append_lines(child ? "c" : "d");
    REQUIRE(!pthread_join(other, NULL) && (!child || wait(NULL) == child));
}

/* Reading a file back must not release the program's lock on it. */
static void locks(void) {
    struct flock lock = {.l_type = F_WRLCK};
    int file = make("locked", "", 0), status;
    REQUIRE(!fcntl(file, F_SETLK, &lock) && !chmod("locked", 0600));
    REQUIRE(sendfile(file, make("source", "text", 0), &(off_t){0}, 4) == 4);
    if (!fork())
        _exit(!fcntl(file, F_SETLK, &lock));
    REQUIRE(wait(&status) > 0 && status == 0);
}

int main(int argc, char **argv) {
    REQUIRE(argc == 2);
#define SCENE(name) (strcmp(argv[1], #name) ? (void)0 : name())
    SCENE(writes), SCENE(names), SCENE(syncs), SCENE(races), SCENE(locks);
}
