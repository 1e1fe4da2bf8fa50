/* The calls that must come after every deferred sync. If one of those failed, so do they: a program
 * must not delete its old log in the belief that the new one is saved. */
#include "preload.h"

#include <aio.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#define AFTER(wait, call)                                                                          \
    int error = wait;                                                                              \
    return error ? fail_with(error) : call

/* Any name counts, since it may be a matching file's folder, or the file that a log replaces. */
EXPORT int rename(const char *old, const char *new) { AFTER(barrier(), NEXT(rename)(old, new)); }
EXPORT int link(const char *old, const char *new) { AFTER(barrier(), NEXT(link)(old, new)); }
EXPORT int unlink(const char *path) { AFTER(barrier(), NEXT(unlink)(path)); }
EXPORT int remove(const char *path) { AFTER(barrier(), NEXT(remove)(path)); }
EXPORT int rmdir(const char *path) { AFTER(barrier(), NEXT(rmdir)(path)); }
EXPORT int symlink(const char *to, const char *new) { AFTER(barrier(), NEXT(symlink)(to, new)); }

EXPORT int symlinkat(const char *target, int folder, const char *new) {
    AFTER(barrier(), NEXT(symlinkat)(target, folder, new));
}

EXPORT int renameat(int from, const char *old, int to, const char *new) {
    AFTER(barrier(), NEXT(renameat)(from, old, to, new));
}

EXPORT int renameat2(int from, const char *old, int to, const char *new, unsigned flags) {
    AFTER(barrier(), NEXT(renameat2)(from, old, to, new, flags));
}

EXPORT int linkat(int from, const char *old, int to, const char *new, int flags) {
    AFTER(barrier(), NEXT(linkat)(from, old, to, new, flags));
}

EXPORT int unlinkat(int folder, const char *path, int flags) {
    AFTER(barrier(), NEXT(unlinkat)(folder, path, flags));
}

static int before_cutting(int folder, const char *path, off_t length) {
    struct stat file;
    if (!process || !family->members_used)
        return 0;
    int error = errno;
    bool loses_data = fstatat(folder, path, &file, AT_EMPTY_PATH) == 0 && S_ISREG(file.st_mode) &&
                      file.st_size > length;
    errno = error;
    return loses_data ? barrier() : 0;
}

EXPORT int truncate(const char *path, off_t length) {
    AFTER(before_cutting(AT_FDCWD, path, length), NEXT(truncate)(path, length));
}
ALIAS(truncate64, truncate);

EXPORT int ftruncate(int file, off_t length) {
    AFTER(before_cutting(file, "", length), NEXT(ftruncate)(file, length));
}
ALIAS(ftruncate64, ftruncate);

EXPORT int fallocate(int file, int mode, off_t offset, off_t length) {
    AFTER(mode & ~FALLOC_FL_KEEP_SIZE ? barrier() : 0, NEXT(fallocate)(file, mode, offset, length));
}
ALIAS(fallocate64, fallocate);

static int before_opening(int folder, const char *path, int flags) {
    return flags & O_TRUNC ? before_cutting(folder, path, 0) : 0;
}

static int opened(int file) {
    forget_descriptors(file, file);
    return file;
}

#define MODE_AFTER(flags)                                                                          \
    ({                                                                                             \
        va_list arguments;                                                                         \
        va_start(arguments, flags);                                                                \
        bool creates = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE;                        \
        mode_t mode = creates ? va_arg(arguments, mode_t) : 0;                                     \
        va_end(arguments);                                                                         \
        mode;                                                                                      \
    })

EXPORT int open(const char *path, int flags, ...) {
    AFTER(before_opening(AT_FDCWD, path, flags),
          opened(NEXT(open)(path, flags, MODE_AFTER(flags))));
}
ALIAS(open64, open);

EXPORT int openat(int folder, const char *path, int flags, ...) {
    AFTER(before_opening(folder, path, flags),
          opened(NEXT(openat)(folder, path, flags, MODE_AFTER(flags))));
}
ALIAS(openat64, openat);

EXPORT int creat(const char *path, mode_t mode) {
    return open(path, O_CREAT | O_WRONLY | O_TRUNC, mode);
}
ALIAS(creat64, creat);

/* _FORTIFY_SOURCE calls these. */
EXPORT int __open_2(const char *path, int flags) { return open(path, flags, 0); }
EXPORT int __open64_2(const char *path, int flags) { return open(path, flags, 0); }
EXPORT int __openat_2(int at, const char *path, int flags) { return openat(at, path, flags, 0); }
EXPORT int __openat64_2(int at, const char *path, int flags) { return openat(at, path, flags, 0); }

static bool may_open_stream(int folder, const char *path, const char *mode) {
    int error = mode[0] == 'w' ? before_cutting(folder, path, 0) : 0;
    if (error)
        errno = error;
    return !error;
}

EXPORT FILE *fopen(const char *path, const char *mode) {
    return may_open_stream(AT_FDCWD, path, mode) ? NEXT(fopen)(path, mode) : NULL;
}
ALIAS(fopen64, fopen);

EXPORT FILE *freopen(const char *path, const char *mode, FILE *stream) {
    int file = fileno(stream);
    if (!may_open_stream(path ? AT_FDCWD : file, path ? path : "", mode))
        return NULL;
    stream = NEXT(freopen)(path, mode, stream);
    opened(file);
    return stream;
}
ALIAS(freopen64, freopen);

EXPORT void sync(void) {
    barrier();
    NEXT(sync)();
}

EXPORT int syncfs(int file) {
    int error = barrier();
    return finish_real_sync(error, NEXT(syncfs)(file));
}

EXPORT int aio_fsync(int operation, struct aiocb *request) {
    return finish_real_sync(barrier(), 0) ? -1 : NEXT(aio_fsync)(operation, request);
}

EXPORT int aio_fsync64(int operation, struct aiocb64 *request) {
    return aio_fsync(operation, (struct aiocb *)request);
}

/* The new program may be one that does not load this library. */
static int before_exec(void) {
    barrier();
    return prepare_to_leave();
}

#define EXEC(call)                                                                                 \
    int error = before_exec();                                                                     \
    if (!error) {                                                                                  \
        call;                                                                                      \
        error = errno;                                                                             \
    }                                                                                              \
    cancel_leaving();                                                                              \
    return fail_with(error)

typedef char *const strings[];

EXPORT int execve(const char *path, strings words, strings variables) {
    EXEC(NEXT(execve)(path, words, variables));
}

EXPORT int execvpe(const char *name, strings words, strings variables) {
    EXEC(NEXT(execvpe)(name, words, variables));
}

EXPORT int fexecve(int file, strings words, strings variables) {
    EXEC(NEXT(fexecve)(file, words, variables));
}

EXPORT int execveat(int folder, const char *path, strings words, strings variables, int flags) {
    EXEC(NEXT(syscall)(SYS_execveat, folder, path, words, variables, flags));
}

EXPORT int execv(const char *path, strings words) { return execve(path, words, environ); }
EXPORT int execvp(const char *name, strings words) { return execvpe(name, words, environ); }

#define EXEC_LIST(exec, variables)                                                                 \
    va_list arguments;                                                                             \
    size_t count = 1;                                                                              \
    va_start(arguments, first);                                                                    \
    while (va_arg(arguments, char *))                                                              \
        count++;                                                                                   \
    va_end(arguments);                                                                             \
    char *words[count + 1];                                                                        \
    words[0] = (char *)first;                                                                      \
    va_start(arguments, first);                                                                    \
    for (size_t i = 1; i <= count; i++)                                                            \
        words[i] = va_arg(arguments, char *);                                                      \
    int result = exec(path, words, variables);                                                     \
    va_end(arguments);                                                                             \
    return result

EXPORT int execl(const char *path, const char *first, ...) { EXEC_LIST(execve, environ); }
EXPORT int execlp(const char *path, const char *first, ...) { EXEC_LIST(execvpe, environ); }

EXPORT int execle(const char *path, const char *first, ...) {
    EXEC_LIST(execve, va_arg(arguments, char **));
}

EXPORT int posix_spawn(pid_t *child, const char *path, const posix_spawn_file_actions_t *actions,
                       const posix_spawnattr_t *attributes, strings words, strings variables) {
    barrier();
    return NEXT(posix_spawn)(child, path, actions, attributes, words, variables);
}

EXPORT int posix_spawnp(pid_t *child, const char *name, const posix_spawn_file_actions_t *actions,
                        const posix_spawnattr_t *attributes, strings words, strings variables) {
    barrier();
    return NEXT(posix_spawnp)(child, name, actions, attributes, words, variables);
}

/* Programs use this for calls that were once missing from libc, such as renameat2. */
EXPORT long syscall(long number, ...) {
    long words[6];
    va_list arguments;
    va_start(arguments, number);
    for (int i = 0; i < 6; i++)
        words[i] = va_arg(arguments, long);
    va_end(arguments);
    int error = 0;
    switch (number) {
    case SYS_fsync:
        return fsync(words[0]);
    case SYS_fdatasync:
        return fdatasync(words[0]);
    case SYS_msync:
        return msync((void *)words[0], words[1], words[2]);
    case SYS_mmap:
        /* Allocators come this way to avoid being called back, and they map no files. */
        if (words[3] & MAP_SHARED || overlaps_pool((void *)words[0], words[1]))
            return (long)mmap((void *)words[0], words[1], words[2], words[3], words[4], words[5]);
        break;
    case SYS_munmap:
        return munmap((void *)words[0], words[1]);
    case SYS_execve:
        return execve((char *)words[0], (char **)words[1], (char **)words[2]);
    case SYS_execveat:
        return execveat(words[0], (char *)words[1], (char **)words[2], (char **)words[3], words[4]);
    case SYS_signalfd:
    case SYS_signalfd4:
        return signalfd(words[0], (sigset_t *)words[1], number == SYS_signalfd ? 0 : words[3]);
    case SYS_exit_group:
        _exit(words[0]);
    case SYS_rename:
    case SYS_renameat:
    case SYS_renameat2:
    case SYS_link:
    case SYS_linkat:
    case SYS_symlink:
    case SYS_symlinkat:
    case SYS_rmdir:
    case SYS_unlink:
    case SYS_unlinkat:
    case SYS_truncate:
    case SYS_ftruncate:
    case SYS_fallocate:
    case SYS_sync:
    case SYS_syncfs:
        error = barrier();
    }
    return error
               ? fail_with(error)
               : NEXT(syscall)(number, words[0], words[1], words[2], words[3], words[4], words[5]);
}
