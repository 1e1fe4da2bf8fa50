/*
 * A disk that the page cache cannot stand in for. Bytes reach the file $DISK only when they were
 * given to pwrite and a later fdatasync succeeded; a failed one drops them, as Linux does.
 *
 * SIGUSR1 makes it raise SIGPWR. It keeps the count of bytes synced since that notice, or since
 * the writers were stopped by a call, in the file $DISK_FINAL.
 */
#define _GNU_SOURCE
#include "disk.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>

struct pending {
    struct pending *next;
    off_t offset;
    size_t length;
    char bytes[];
};

atomic_int disk_write_error, disk_sync_error;
atomic_bool disk_stalled;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct pending *oldest, **newest = &oldest;
static int disk = -1, final_count = -1;
static size_t pool_bytes, final_bytes;
static atomic_bool noticed;

ssize_t pwrite(int file, const void *bytes, size_t length, off_t offset) {
    if (disk_write_error)
        return errno = disk_write_error, -1;
    /* Long writes come out short, which the library has to cope with. */
    length = length > 100000 ? 100000 : length;
    struct pending *write = malloc(sizeof *write + length);
    *write = (struct pending){NULL, offset, length};
    memcpy(write->bytes, bytes, length);
    pthread_mutex_lock(&lock);
    *newest = write;
    newest = &write->next;
    pthread_mutex_unlock(&lock);
    return disk < 0 ? syscall(SYS_pwrite64, file, bytes, length, offset) : (ssize_t)length;
}

int fdatasync(int file) {
    (void)file;
    while (disk_stalled)
        usleep(100);
    pthread_mutex_lock(&lock);
    int error = disk_sync_error;
    for (struct pending *write; (write = oldest); free(write)) {
        if (!error && disk >= 0)
            CHECK(syscall(SYS_pwrite64, disk, write->bytes, write->length, write->offset) > 0);
        final_bytes += noticed ? write->length : 0;
        oldest = write->next;
    }
    newest = &oldest;
    if (final_count >= 0)
        syscall(SYS_pwrite64, final_count, &final_bytes, sizeof final_bytes, 0);
    pthread_mutex_unlock(&lock);
    return error ? errno = error, -1 : 0;
}

/* The whole pool is protected once as it opens, and again to stop its writers. */
int mprotect(void *address, size_t length, int access) {
    static atomic_int times;
    if (access == PROT_READ && length >= pool_bytes && ++times > 1)
        noticed = true;
    return syscall(SYS_mprotect, address, length, access);
}

static void *cut_power(void *signals) {
    int number;
    sigwait(signals, &number);
    pthread_mutex_lock(&lock);
    noticed = true;
    raise(SIGPWR);
    pthread_mutex_unlock(&lock);
    return NULL;
}

__attribute__((constructor)) static void plug_in(void) {
    static sigset_t signals;
    if (!getenv("DISK"))
        return;
    CHECK((disk = open(getenv("DISK"), O_RDWR)) >= 0);
    pool_bytes = lseek(disk, 0, SEEK_END) - 4096;
    if (!getenv("DISK_FINAL"))
        return;
    CHECK((final_count = open(getenv("DISK_FINAL"), O_WRONLY | O_CREAT, 0600)) >= 0);
    sigaddset(&signals, SIGUSR1);
    pthread_sigmask(SIG_BLOCK, &signals, NULL);
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, cut_power, &signals) == 0);
    pthread_detach(thread);
}
