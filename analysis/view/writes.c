/* A log of which bytes of which files a command may have changed, so that bento need not read a
 * large file to find out. Each record is made before its call runs. */
#include <sys/mman.h>

#include "view.h"

static const uint64_t END = INT64_MAX;

bool changes_bytes(int number) {
    enum syscall_effect effect = describe_syscall(number)->effect;
    return (effect == EFFECT_WRITE || effect == EFFECT_COPY || effect == EFFECT_TRUNCATE) &&
           number != SYS_sendto && number != SYS_sendmsg && number != SYS_sendmmsg;
}

static void add_record(ino_t inode, uint64_t start, uint64_t stop) {
    const uint64_t record[] = {inode, start, stop};
    if (write(view.write_log, record, sizeof record) != sizeof record)
        refuse_for_room("");
}

void log_truncation(const struct place *file, uint64_t length) {
    if (view.write_log && S_ISREG(file->status.st_mode))
        add_record(file->status.st_ino, length, END);
}

void log_write(void) {
    enum syscall_effect effect = effect_of(&caller.call);
    bool maps = effect == EFFECT_MAP && !(ARGUMENT(FLAGS) & MAP_ANONYMOUS);
    if (!HAS_ARGUMENT(FD) || !(maps || changes_bytes(caller.call.number) ||
                               effect == EFFECT_ALLOCATE || effect == EFFECT_IOCTL))
        return;
    struct stat file;
    long long position;
    unsigned flags;
    if (stat(descriptor_link(ARGUMENT(FD)), &file) && (errno == EACCES || errno == EPERM))
        add_record(0, 0, END); /* any file */
    if (!read_position(ARGUMENT(FD), &position, &flags) || (flags & O_ACCMODE) == O_RDONLY ||
        stat(descriptor_link(ARGUMENT(FD)), &file) || !S_ISREG(file.st_mode))
        return;
    /* Another thread may move the position, and a mapping may grow or become writable. */
    if (caller.call.number == SYS_pwrite64 && !(flags & O_APPEND))
        add_record(file.st_ino, ARGUMENT(OFFSET), ARGUMENT(OFFSET) + ARGUMENT(SIZE));
    else if (caller.call.number == SYS_write && flags & O_APPEND)
        add_record(file.st_ino, file.st_size, END);
    else if (effect == EFFECT_TRUNCATE)
        add_record(file.st_ino, ARGUMENT(SIZE), END);
    else
        add_record(file.st_ino, maps || effect == EFFECT_ALLOCATE ? ARGUMENT(OFFSET) : 0, END);
}
