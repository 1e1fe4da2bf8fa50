/* Which system calls come to the supervisor, and who answers each. */
#include <asm/prctl.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/fs.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>

#include "view.h"

/* Newer than some systems' headers. */
enum {
    WAIT_KILLABLE = 1 << 5,
    FCHMODAT2 = 452,
    FIRST_UNKNOWN_CALL = 463,
};

enum test { ALWAYS, HAS_BITS, LACKS_BITS, EQUALS, IS_POINTER, IS_POSITIVE, IS_PINNED_PID };

static long refuse_ring(void) {
    refuse("the command uses io_uring, whose writes bento cannot keep private: "
           "run it with io_uring turned off");
}

static long refuse_other_paths(void) {
    refuse("the command mounts, changes its root or opens a file by handle (system call %d), "
           "so bento cannot keep its writes private",
           caller.number);
}

static const struct rule {
    int number;
    long (*handle)(void);
    enum test test;
    unsigned argument, value, pins;
} rules[] = {
#define RULE(name, ...)                                                                            \
    { .number = SYS_##name, .handle = __VA_ARGS__ }
#define IF(condition, index, operand) .test = condition, .argument = index, .value = operand
    RULE(open, handle_open),
    RULE(openat, handle_open),
    RULE(openat2, handle_open),
    RULE(creat, handle_open),
    RULE(truncate, handle_truncate),
    RULE(mmap, handle_mmap, IF(HAS_BITS, 3, MAP_SHARED)),
    RULE(flock, handle_flock),
    RULE(execve, handle_exec),
    RULE(execveat, handle_exec),

    RULE(mkdir, handle_create),
    RULE(mkdirat, handle_create),
    RULE(mknod, handle_create),
    RULE(mknodat, handle_create),
    RULE(symlink, handle_create),
    RULE(symlinkat, handle_create),
    RULE(unlink, handle_remove),
    RULE(unlinkat, handle_remove),
    RULE(rmdir, handle_remove),
    RULE(rename, handle_rename),
    RULE(renameat, handle_rename),
    RULE(renameat2, handle_rename),
    RULE(link, handle_link),
    RULE(linkat, handle_link),

    RULE(stat, handle_stat),
    RULE(lstat, handle_stat),
    /* With that flag, these are how libc asks about a descriptor. */
    RULE(newfstatat, handle_stat, IF(LACKS_BITS, 3, AT_EMPTY_PATH)),
    RULE(statx, handle_stat, IF(LACKS_BITS, 2, AT_EMPTY_PATH)),
    RULE(access, handle_access),
    RULE(faccessat, handle_access),
    RULE(faccessat2, handle_access),
    RULE(readlink, handle_readlink),
    RULE(readlinkat, handle_readlink),
    RULE(statfs, handle_statfs),
    RULE(getxattr, handle_read_xattr),
    RULE(lgetxattr, handle_read_xattr),
    RULE(listxattr, handle_read_xattr),
    RULE(llistxattr, handle_read_xattr),
    RULE(inotify_add_watch, handle_watch),
    RULE(chmod, handle_change),
    RULE(fchmodat, handle_change),
    {.number = FCHMODAT2, .handle = handle_change},
    RULE(chown, handle_change),
    RULE(lchown, handle_change),
    RULE(fchownat, handle_change),
    RULE(utime, handle_change),
    RULE(utimes, handle_change),
    RULE(futimesat, handle_change),
    RULE(utimensat, handle_change),
    RULE(setxattr, handle_change),
    RULE(lsetxattr, handle_change),
    RULE(removexattr, handle_change),
    RULE(lremovexattr, handle_change),
    RULE(fchmod, handle_change_by_descriptor),
    RULE(fchown, handle_change_by_descriptor),
    RULE(fsetxattr, handle_change_by_descriptor),
    RULE(fremovexattr, handle_change_by_descriptor),
    RULE(ioctl, handle_change_by_descriptor, IF(EQUALS, 1, FS_IOC_SETFLAGS)),
    RULE(ioctl, handle_change_by_descriptor, IF(EQUALS, 1, FS_IOC_FSSETXATTR)),

    RULE(chdir, handle_chdir),
    RULE(fchdir, handle_chdir),
    RULE(getcwd, handle_getcwd),
    RULE(getdents64, handle_getdents),
    RULE(lseek, handle_rewind, IF(EQUALS, 1, 0)),
    RULE(socket, handle_socket, IF(EQUALS, 0, AF_UNIX)),
    RULE(bind, handle_bind),
    RULE(connect, handle_connect),

    RULE(setuid, handle_change_of_user),
    RULE(setreuid, handle_change_of_user),
    RULE(setresuid, handle_change_of_user),
    RULE(setfsuid, handle_change_of_user),
    RULE(setgid, handle_change_of_user),
    RULE(setregid, handle_change_of_user),
    RULE(setresgid, handle_change_of_user),
    RULE(setfsgid, handle_change_of_user),
    RULE(prctl, handle_change_of_user, IF(EQUALS, 0, PR_SET_DUMPABLE)),
    RULE(exit_group, handle_exit),

    RULE(io_uring_setup, refuse_ring),
    RULE(mount, refuse_other_paths),
    RULE(umount2, refuse_other_paths),
    RULE(move_mount, refuse_other_paths),
    RULE(open_tree, refuse_other_paths),
    RULE(fsopen, refuse_other_paths),
    RULE(chroot, refuse_other_paths),
    RULE(pivot_root, refuse_other_paths),
    RULE(setns, refuse_other_paths),
    RULE(open_by_handle_at, refuse_other_paths),
    RULE(swapon, refuse_other_paths),
    RULE(acct, refuse_other_paths),

    RULE(arch_prctl, handle_program_start, IF(EQUALS, 0, ARCH_SET_FS), .pins = ~0u),
    RULE(getrandom, handle_getrandom, .pins = PIN_RANDOM),
    RULE(getpid, handle_getpid, .pins = PIN_PID),
#define TAKES_PID(name, index)                                                                     \
    RULE(name, handle_use_of_pid, IF(IS_PINNED_PID, index, 0), .pins = PIN_PID)
    TAKES_PID(kill, 0),
    TAKES_PID(tkill, 0),
    TAKES_PID(tgkill, 0),
    TAKES_PID(rt_sigqueueinfo, 0),
    TAKES_PID(rt_tgsigqueueinfo, 0),
    TAKES_PID(pidfd_open, 0),
    TAKES_PID(getpgid, 0),
    TAKES_PID(setpgid, 0),
    TAKES_PID(setpgid, 1),
    TAKES_PID(getsid, 0),
    TAKES_PID(prlimit64, 0),
    TAKES_PID(getpriority, 1),
    TAKES_PID(setpriority, 1),
    TAKES_PID(sched_getaffinity, 0),
    TAKES_PID(sched_setaffinity, 0),
    TAKES_PID(sched_getscheduler, 0),
    TAKES_PID(sched_setscheduler, 0),
    TAKES_PID(sched_getparam, 0),
    TAKES_PID(sched_setparam, 0),
    TAKES_PID(process_vm_readv, 0),
    TAKES_PID(process_vm_writev, 0),
    TAKES_PID(perf_event_open, 1),
    TAKES_PID(fcntl, 2),
    RULE(clock_gettime, handle_clock, .pins = PIN_TIME),
    RULE(gettimeofday, handle_clock, .pins = PIN_TIME),
    RULE(time, handle_clock, .pins = PIN_TIME),
    RULE(nanosleep, handle_wait, .pins = PIN_TIME),
    RULE(clock_nanosleep, handle_wait, .pins = PIN_TIME),
    RULE(poll, handle_wait, IF(IS_POSITIVE, 2, 0), .pins = PIN_TIME),
    RULE(epoll_wait, handle_wait, IF(IS_POSITIVE, 3, 0), .pins = PIN_TIME),
    RULE(epoll_pwait, handle_wait, IF(IS_POSITIVE, 3, 0), .pins = PIN_TIME),
    RULE(epoll_pwait2, handle_wait, IF(IS_POINTER, 3, 0), .pins = PIN_TIME),
    RULE(ppoll, handle_wait, IF(IS_POINTER, 2, 0), .pins = PIN_TIME),
    RULE(select, handle_wait, IF(IS_POINTER, 4, 0), .pins = PIN_TIME),
    RULE(pselect6, handle_wait, IF(IS_POINTER, 4, 0), .pins = PIN_TIME),
    RULE(futex, handle_wait, IF(IS_POINTER, 3, 0), .pins = PIN_TIME),
    RULE(timerfd_settime, handle_timer, .pins = PIN_TIME),
    RULE(timer_settime, handle_timer, .pins = PIN_TIME),
    RULE(setitimer, handle_timer, .pins = PIN_TIME),
    RULE(alarm, handle_timer, .pins = PIN_TIME),
};

enum { LONGEST_RULE = 8 };
static struct sock_filter program[8 + COUNT(rules) * LONGEST_RULE];
static unsigned short length;

static void load(size_t offset) {
    program[length++] = (struct sock_filter)BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offset);
}

static void jump(int comparison, unsigned value, int if_true, int if_false) {
    program[length++] =
        (struct sock_filter)BPF_JUMP(BPF_JMP | comparison | BPF_K, value, if_true, if_false);
}

static void give(unsigned action) {
    program[length++] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, action);
}

/* Goes on to the next instruction if the test holds, and skips one otherwise. */
static void add_test(const struct rule *rule) {
    size_t low = offsetof(struct seccomp_data, args) + 8 * rule->argument;
    load(low);
    switch (rule->test) {
    case HAS_BITS:
        jump(BPF_JSET, rule->value, 0, 1);
        break;
    case LACKS_BITS:
        jump(BPF_JSET, rule->value, 1, 0);
        break;
    case EQUALS:
        jump(BPF_JEQ, rule->value, 0, 1);
        break;
    case IS_POINTER:
        jump(BPF_JEQ, 0, 0, 2);
        load(low + 4);
        jump(BPF_JEQ, 0, 1, 0);
        break;
    case IS_POSITIVE:
        jump(BPF_JGT, INT_MAX, 2, 0);
        jump(BPF_JEQ, 0, 1, 0);
        break;
    case IS_PINNED_PID:
        jump(BPF_JGE, FIRST_PINNED_PID + (1 << 16), 2, 0);
        jump(BPF_JGE, FIRST_PINNED_PID, 0, 1);
        break;
    case ALWAYS:
        break;
    }
}

static void add_rule(const struct rule *rule) {
    unsigned short start = length;
    jump(BPF_JEQ, rule->number, 0, 0);
    if (rule->test != ALWAYS)
        add_test(rule);
    give(SECCOMP_RET_USER_NOTIF);
    if (rule->test != ALWAYS)
        load(offsetof(struct seccomp_data, nr));
    program[start].jf = length - start - 1;
}

int install_filter(void) {
    load(offsetof(struct seccomp_data, arch));
    jump(BPF_JEQ, AUDIT_ARCH_X86_64, 1, 0);
    give(SECCOMP_RET_USER_NOTIF);
    load(offsetof(struct seccomp_data, nr));
    /* A call that is newer than this table may write through a path. To libc, it is then absent. */
    jump(BPF_JGE, FIRST_UNKNOWN_CALL, 0, 1);
    give(SECCOMP_RET_ERRNO | ENOSYS);
    for (size_t i = 0; i < COUNT(rules); i++)
        if (!rules[i].pins || rules[i].pins & view.pins)
            add_rule(&rules[i]);
    give(SECCOMP_RET_ALLOW);

    struct sock_fprog filter = {length, program};
    unsigned flags = SECCOMP_FILTER_FLAG_NEW_LISTENER | SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    int listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags | WAIT_KILLABLE, &filter);
    if (listener < 0 && errno == EINVAL) /* before Linux 5.19 */
        listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &filter);
    return listener;
}

void send_answer(uint64_t id, long result) {
    struct seccomp_notif_resp answer = {.id = id};
    if (result == ANSWERED)
        return;
    if (result == RUN_IN_KERNEL)
        answer.flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE;
    else if (result < 0)
        answer.error = result;
    else
        answer.val = result;
    ioctl(view.listener, SECCOMP_IOCTL_NOTIF_SEND, &answer);
}

void answer_one_call(void) {
    struct seccomp_notif call = {0};
    if (ioctl(view.listener, SECCOMP_IOCTL_NOTIF_RECV, &call))
        return;
    if (call.data.arch != AUDIT_ARCH_X86_64)
        refuse("the command makes 32-bit system calls, whose writes bento cannot keep private");
    const struct rule *rule = rules;
    while (rule->number != call.data.nr)
        rule++;
    caller.id = call.id;
    caller.tid = call.pid;
    caller.number = call.data.nr;
    memcpy(caller.arguments, call.data.args, sizeof caller.arguments);
    send_answer(call.id, meet_caller() ? rule->handle() : -ESRCH);
    leave_caller();
}
