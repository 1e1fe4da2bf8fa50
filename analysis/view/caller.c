/* The thread that waits for an answer: its process, its memory and its rights. */
#include <linux/seccomp.h>
#include <sys/fsuid.h>
#include <sys/ioctl.h>
#include <sys/uio.h>

#include "view.h"

enum { PAGE = 4096, MAX_GROUPS = 1024 };

struct caller caller;
static struct process *processes;
static bool any_change_of_user;

/* From /proc, which is slow, so only once they are needed. */
static pid_t known_pid;
static struct {
    bool is_read;
    mode_t umask;
    uid_t uid;
    gid_t gid, groups[MAX_GROUPS];
    size_t group_count;
} known;

/* A call uses only a few at a time, however many it opens. */
static int temporaries[16];
static size_t temporary_count;

int for_this_call(int file) {
    if (file < 0)
        return file;
    int *slot = &temporaries[temporary_count % COUNT(temporaries)];
    if (temporary_count++ >= COUNT(temporaries))
        close(*slot);
    return *slot = file;
}

void leave_caller(void) {
    for (size_t i = 0; i < temporary_count && i < COUNT(temporaries); i++)
        close(temporaries[i]);
    temporary_count = 0;
}

struct process *find_process(pid_t pid) {
    struct process *process = processes;
    while (process && process->pid != pid)
        process = process->next;
    return process;
}

struct process *record_process(pid_t pid) {
    struct process *process = find_process(pid);
    if (!process) {
        process = resize(NULL, sizeof *process);
        *process = (struct process){.next = processes, .pid = pid, .folder = -1, .memory = -1};
        processes = process;
    }
    return process;
}

static void forget_process(struct process **link) {
    struct process *process = *link;
    *link = process->next;
    close(process->memory);
    close(process->folder);
    free_listings(process->listings);
    free(process);
}

long handle_fork(void) {
    if (caller.tid != view.repeater) {
        record_process(caller_pid())->has_forked = true;
        return RUN_IN_KERNEL;
    }
    /* A new run begins, in a view that bento has cleared. */
    while (processes)
        forget_process(&processes);
    forget_copies();
    return RUN_IN_KERNEL;
}

long handle_exit(void) {
    pass_on_working_folder();
    for (struct process **link = &processes; *link; link = &(*link)->next)
        if ((*link)->pid == caller_pid()) {
            forget_process(link);
            break;
        }
    return RUN_IN_KERNEL;
}

static char *field(char *status, const char *name) {
    char *found = strstr(status, name);
    return found ? found + strlen(name) : "";
}

static void read_status(void) {
    static char status[16384];
    if (known.is_read)
        return;
    snprintf(status, sizeof status, "/proc/%d/status", caller.tid);
    int file = open(status, O_RDONLY);
    ssize_t size = read(file, status, sizeof status - 1);
    close(file);
    status[size > 0 ? size : 0] = 0;
    known.is_read = true;
    known.umask = strtol(field(status, "\nUmask:"), NULL, 8);
    sscanf(field(status, "\nUid:"), "%*u %*u %*u %u", &known.uid);
    sscanf(field(status, "\nGid:"), "%*u %*u %*u %u", &known.gid);
    known.group_count = 0;
    for (char *at = field(status, "\nGroups:"), *end; known.group_count < MAX_GROUPS; at = end) {
        gid_t group = strtoul(at, &end, 10);
        if (end == at)
            break;
        known.groups[known.group_count++] = group;
    }
}

pid_t caller_pid(void) { return known_pid ? known_pid : (known_pid = process_of(caller.tid)); }

mode_t caller_umask(void) {
    read_status();
    return known.umask;
}

void meet_caller(uint64_t id, pid_t tid, const struct call *call) {
    static uid_t own = -1;
    own = own == (uid_t)-1 ? geteuid() : own;
    caller = (struct caller){id, *call, tid, own, false};
    known_pid = 0;
    known.is_read = false;
    if (any_change_of_user) {
        read_status();
        caller.is_other_user = known.uid != caller.uid || known.gid != getegid();
        caller.uid = known.uid;
    }
}

static int open_memory(void) {
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/mem", caller.tid);
    return open(path, O_RDWR);
}

/* Without CAP_SYS_PTRACE, the process is about to be closed to this one. What is open stays so. */
long handle_change_of_user(void) {
    any_change_of_user = true;
    int memory = open_memory();
    if (memory < 0)
        return RUN_IN_KERNEL;
    struct process *process = record_process(caller_pid());
    close(process->memory);
    process->memory = memory;
    struct place here;
    if (!resolve_descriptor(AT_FDCWD, &here))
        set_working_folder(&here);
    return RUN_IN_KERNEL;
}

/* The slower way, which also reaches read-only pages, and processes that have been closed. */
static int memory(void) {
    int file = for_this_call(open_memory());
    if (file >= 0 || (errno != EACCES && errno != EPERM))
        return file;
    const struct process *process = find_process(caller_pid());
    if (!process || process->memory < 0)
        refuse("process %d has changed its user or is not dumpable, so bento cannot keep its "
               "writes private: that takes CAP_SYS_PTRACE (in Docker, --cap-add=SYS_PTRACE)",
               caller_pid());
    return process->memory;
}

int read_memory(uint64_t address, void *bytes, size_t size) {
    struct iovec own = {bytes, size}, other = {(void *)address, size};
    bool is_read = process_vm_readv(caller.tid, &own, 1, &other, 1, 0) == (ssize_t)size ||
                   pread(memory(), bytes, size, address) == (ssize_t)size;
    return is_read ? 0 : -EFAULT;
}

int write_memory(uint64_t address, const void *bytes, size_t size) {
    struct iovec own = {(void *)bytes, size}, other = {(void *)address, size};
    /* A thread that no longer waits may be using that memory for something else. */
    if (ioctl(view.listener, SECCOMP_IOCTL_NOTIF_ID_VALID, &caller.id))
        return -EFAULT;
    bool is_written = process_vm_writev(caller.tid, &own, 1, &other, 1, 0) == (ssize_t)size ||
                      pwrite(memory(), bytes, size, address) == (ssize_t)size;
    return is_written ? 0 : -EFAULT;
}

int read_name(uint64_t address, char name[PATH_MAX]) {
    for (size_t done = 0, size; done < PATH_MAX; done += size) {
        size = PAGE - (address + done) % PAGE;
        size = size < PATH_MAX - done ? size : PATH_MAX - done;
        if (read_memory(address + done, name + done, size))
            return -EFAULT;
        if (memchr(name + done, 0, size))
            return 0;
    }
    return -ENAMETOOLONG;
}

void act_as_caller(bool as_caller) {
    static gid_t own_groups[MAX_GROUPS];
    static int own_count = -1;
    if (!caller.is_other_user)
        return;
    int error = errno;
    if (own_count < 0)
        own_count = getgroups(MAX_GROUPS, own_groups);
    /* libc's wrapper would signal every thread. */
    syscall(SYS_setgroups, as_caller ? (int)known.group_count : own_count,
            as_caller ? known.groups : own_groups);
    setfsgid(as_caller ? known.gid : getegid());
    setfsuid(as_caller ? known.uid : geteuid());
    errno = error;
}
