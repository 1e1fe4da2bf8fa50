/* The thread that waits for an answer: its memory, its descriptors and its rights. */
#include <linux/seccomp.h>
#include <sys/fsuid.h>
#include <sys/ioctl.h>

#include "view.h"

enum { PAGE = 4096, ADD_AND_ANSWER = 1 << 1 };

struct caller caller = {.memory = -1};
static struct process *processes;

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
        *process = (struct process){.next = processes, .pid = pid, .memory = -1};
        processes = process;
    }
    return process;
}

long handle_exit(void) {
    pass_on_working_folder();
    for (struct process **link = &processes, *process; (process = *link); link = &process->next)
        if (process->pid == caller.pid) {
            *link = process->next;
            close(process->memory);
            free_listings(process->listings);
            free(process->folder);
            free(process);
            break;
        }
    return RUN_IN_KERNEL;
}

static char *field(char *status, const char *name) {
    char *found = strstr(status, name);
    return found ? found + strlen(name) : "";
}

bool meet_caller(void) {
    static char status[16384];
    snprintf(status, sizeof status, "/proc/%d/status", caller.tid);
    int file = open(status, O_RDONLY);
    ssize_t size = read(file, status, sizeof status - 1);
    close(file);
    if (size <= 0)
        return false;
    status[size] = 0;
    caller.pid = atoi(field(status, "\nTgid:"));
    caller.umask = strtol(field(status, "\nUmask:"), NULL, 8);
    sscanf(field(status, "\nUid:"), "%*u %*u %*u %u", &caller.uid);
    sscanf(field(status, "\nGid:"), "%*u %*u %*u %u", &caller.gid);
    caller.is_other_user = caller.uid != geteuid() || caller.gid != getegid();
    caller.group_count = 0;
    for (char *at = field(status, "\nGroups:"), *end; caller.group_count < MAX_GROUPS; at = end) {
        gid_t group = strtoul(at, &end, 10);
        if (end == at)
            break;
        caller.groups[caller.group_count++] = group;
    }
    return true;
}

void leave_caller(void) {
    if (caller.memory >= 0)
        close(caller.memory);
    caller.memory = -1;
}

static int open_memory(void) {
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/mem", caller.tid);
    return open(path, O_RDWR);
}

/* Without CAP_SYS_PTRACE, the process is about to be closed to this one. What is open stays so. */
long handle_change_of_user(void) {
    int memory = open_memory();
    if (memory < 0)
        return RUN_IN_KERNEL;
    struct process *process = record_process(caller.pid);
    close(process->memory);
    process->memory = memory;
    struct place here;
    if (!resolve_name(AT_FDCWD, ".", 0, &here)) {
        free(process->folder);
        process->folder = strdup(here.path);
    }
    return RUN_IN_KERNEL;
}

static int memory(void) {
    if (caller.memory >= 0 || (caller.memory = open_memory()) >= 0)
        return caller.memory;
    const struct process *process = find_process(caller.pid);
    if (errno != EACCES && errno != EPERM)
        return -1;
    if (!process || process->memory < 0)
        refuse("process %d has changed its user or is not dumpable, so bento cannot keep its "
               "writes private: that takes CAP_SYS_PTRACE (in Docker, --cap-add=SYS_PTRACE)",
               caller.pid);
    return caller.memory = dup(process->memory);
}

int read_memory(uint64_t address, void *bytes, size_t size) {
    return pread(memory(), bytes, size, address) == (ssize_t)size ? 0 : -EFAULT;
}

int write_memory(uint64_t address, const void *bytes, size_t size) {
    /* A thread that no longer waits may be using that memory for something else. */
    if (ioctl(view.listener, SECCOMP_IOCTL_NOTIF_ID_VALID, &caller.id))
        return -EFAULT;
    return pwrite(memory(), bytes, size, address) == (ssize_t)size ? 0 : -EFAULT;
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

const char *descriptor_link(int descriptor) {
    static char path[48];
    if (descriptor == AT_FDCWD)
        snprintf(path, sizeof path, "/proc/%d/cwd", caller.tid);
    else
        snprintf(path, sizeof path, "/proc/%d/fd/%d", caller.tid, descriptor);
    return path;
}

long give_descriptor(uint64_t id, int file, bool close_on_exec) {
    if (file < 0)
        return -errno;
    struct seccomp_notif_addfd request = {id, ADD_AND_ANSWER, file, 0,
                                          close_on_exec ? O_CLOEXEC : 0};
    long result = or_error(ioctl(view.listener, SECCOMP_IOCTL_NOTIF_ADDFD, &request));
    close(file);
    if (result == -EINVAL)
        refuse("cannot keep the command's writes private: that takes Linux 5.14");
    /* The kernel's name for a descriptor number that is over the limit. */
    return result >= 0 ? ANSWERED : result == -EBADF ? -EMFILE : result;
}

void replace_descriptor(int descriptor, int file, bool close_on_exec) {
    struct seccomp_notif_addfd request = {caller.id, SECCOMP_ADDFD_FLAG_SETFD, file, descriptor,
                                          close_on_exec ? O_CLOEXEC : 0};
    if (ioctl(view.listener, SECCOMP_IOCTL_NOTIF_ADDFD, &request) < 0 && errno != ENOENT &&
        errno != ESRCH)
        refuse("cannot give the command a private file: %s", strerror(errno));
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
    syscall(SYS_setgroups, as_caller ? (int)caller.group_count : own_count,
            as_caller ? caller.groups : own_groups);
    setfsgid(as_caller ? caller.gid : getegid());
    setfsuid(as_caller ? caller.uid : geteuid());
    errno = error;
}
