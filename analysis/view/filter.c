/* Which system calls come to the supervisor, and who answers each, by the table of system calls. */
#include <asm/prctl.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stddef.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>

#include "view.h"

enum { WAIT_KILLABLE = 1 << 5 }; /* newer than some systems' headers */

/* The call comes to its handler if one of its two tests holds, or with `needs_both`, both. */
struct rule {
    long (*handle)(void);
    struct test {
        enum {
            NONE,
            HAS_BITS,
            LACKS_BITS,
            EQUALS,
            DIFFERS,
            IS_POINTER,
            IS_POSITIVE,
            IS_PINNED,
            IS_FOR_FILES
        } is;
        unsigned argument, value;
    } tests[2];
    bool needs_both;
};

static long refuse_other_paths(void) {
    refuse("the command calls %s, which reaches files by other ways than their usual paths, "
           "so bento cannot keep its writes private",
           describe_syscall(caller.call.number)->name);
}

static long leave_to_kernel(void) { return RUN_IN_KERNEL; }

static long withhold(void) {
    char mark[64];
    const char *name = describe_syscall(caller.call.number)->name;
    if (*name)
        snprintf(mark, sizeof mark, "withheld-%s", name);
    else
        snprintf(mark, sizeof mark, "withheld-system call %d", (int)caller.call.number);
    mknodat(view.folder, mark, S_IFREG | 0600, 0);
    return -ENOSYS;
}

static long (*const handlers[EFFECTS])(void) = {
    [EFFECT_UNKNOWN] = withhold,           [EFFECT_ASYNC] = withhold,
    [EFFECT_MOUNT] = refuse_other_paths,   [EFFECT_OPEN] = handle_open,
    [EFFECT_ALLOCATE] = handle_allocate,   [EFFECT_MKDIR] = handle_create,
    [EFFECT_MKNOD] = handle_create,        [EFFECT_SYMLINK] = handle_create,
    [EFFECT_LINK] = handle_link,           [EFFECT_RENAME] = handle_rename,
    [EFFECT_UNLINK] = handle_remove,       [EFFECT_RMDIR] = handle_remove,
    [EFFECT_BIND] = handle_bind,           [EFFECT_CHMOD] = handle_change,
    [EFFECT_CHOWN] = handle_change,        [EFFECT_UTIME] = handle_change,
    [EFFECT_SETXATTR] = handle_change,     [EFFECT_REMOVEXATTR] = handle_change,
    [EFFECT_STAT] = handle_stat,           [EFFECT_ACCESS] = handle_access,
    [EFFECT_READLINK] = handle_readlink,   [EFFECT_STATFS] = handle_statfs,
    [EFFECT_GETXATTR] = handle_read_xattr, [EFFECT_LISTXATTR] = handle_read_xattr,
    [EFFECT_WATCH] = handle_watch,         [EFFECT_HANDLE] = handle_watch,
    [EFFECT_CHDIR] = handle_chdir,         [EFFECT_GETCWD] = handle_getcwd,
    [EFFECT_LIST] = handle_getdents,       [EFFECT_LOCK] = handle_flock,
    [EFFECT_CONNECT] = handle_connect,     [EFFECT_EXEC] = handle_exec,
    [EFFECT_CLONE] = handle_fork,          [EFFECT_SET_USER] = handle_change_of_user,
    [EFFECT_EXIT_GROUP] = handle_exit,
};

/* Calls that concern the view only with some arguments, or unlike others of their effect. */
static struct rule rules[SYSCALLS + 1] = {
    [SYS_truncate] = {.handle = handle_truncate},
    [SYS_mmap] = {handle_mmap, {{HAS_BITS, 3, MAP_SHARED}}, false},
    [SYS_ioctl] = {handle_ioctl, {{IS_FOR_FILES, 1, 0}}, false},
    [SYS_lseek] = {handle_rewind, {{EQUALS, 1, 0}, {EQUALS, 2, SEEK_SET}}, true},
    [SYS_fstatfs] = {.handle = handle_statfs},
    [SYS_socket] = {handle_socket, {{EQUALS, 0, AF_UNIX}}, false},
    [SYS_sendto] = {handle_send, {{IS_POINTER, 4, 0}}, false},
    [SYS_sendmsg] = {handle_send, {{DIFFERS, 3, UNFILTERED}}, false},
    [SYS_sendmmsg] = {.handle = handle_send},
    [SYS_getsockname] = {.handle = handle_socket_name},
    [SYS_getpeername] = {.handle = handle_socket_name},
    [SYS_prctl] = {handle_change_of_user, {{EQUALS, 0, PR_SET_DUMPABLE}}, false},
    [SYS_rt_sigaction] = {handle_sigaction, {{IS_POINTER, 1, 0}}, false},
    [SYS_clone] = {handle_fork, {{LACKS_BITS, 0, CLONE_THREAD}}, false},
    [SYS_ptrace] = {.handle = handle_ptrace},
};

static struct test test_of(int number, enum syscall_role role, int condition) {
    int place = place_of(number, role);
    return (struct test){place < 0 ? NONE : condition, place, 0};
}

static struct rule pinning_rule(int number) {
    enum syscall_effect effect = describe_syscall(number)->effect;
    struct rule rule = {0};
    if (number == SYS_arch_prctl && view.pins)
        return (struct rule){handle_program_start, {{EQUALS, 0, ARCH_SET_FS}}, false};
    if (view.pins & PIN_RANDOM && effect == EFFECT_RANDOM)
        rule.handle = handle_getrandom;
    if (view.pins & PIN_PID && effect == EFFECT_GETPID)
        rule.handle = handle_getpid;
    if (view.pins & PIN_PID && place_of(number, ROLE_PID) >= 0)
        rule = (struct rule){
            handle_use_of_pid,
            {test_of(number, ROLE_PID, IS_PINNED), test_of(number, ROLE_PID2, IS_PINNED)},
            false};
    if (view.pins & PIN_TIME && (effect == EFFECT_CLOCK || effect == EFFECT_TIMER))
        rule.handle = effect == EFFECT_CLOCK ? handle_clock : handle_timer;
    if (view.pins & PIN_TIME && effect == EFFECT_WAIT)
        rule = (struct rule){handle_wait,
                             {test_of(number, ROLE_TIMEOUT, IS_POINTER),
                              test_of(number, ROLE_MILLISECONDS, IS_POSITIVE)},
                             false};
    return rule;
}

/* Landlock guards none of these, so without a handler they never reach the kernel. */
static bool needs_handler(int number) {
    enum syscall_effect effect = describe_syscall(number)->effect;
    return is_withheld(number) || effect == EFFECT_MOUNT || effect == EFFECT_IOCTL ||
           effect == EFFECT_CHMOD || effect == EFFECT_CHOWN || effect == EFFECT_UTIME ||
           effect == EFFECT_SETXATTR || effect == EFFECT_REMOVEXATTR;
}

static struct sock_filter program[BPF_MAXINSNS];
static unsigned short length;

static void add(int code, unsigned value, int if_true, int if_false) {
    program[length++] = (struct sock_filter)BPF_JUMP(code, value, if_true, if_false);
}

static void load(size_t offset) { add(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0); }

static void jump(int comparison, unsigned value, int if_true, int if_false) {
    add(BPF_JMP | comparison | BPF_K, value, if_true, if_false);
}

static void give(unsigned action) { add(BPF_RET | BPF_K, action, 0, 0); }

/* Goes on to the next instruction if the test holds, and skips one otherwise. */
static void add_test(const struct test *test) {
    enum { TERMINAL_REQUESTS = 'T' << 8, SOCKET_REQUESTS = 0x89 << 8 };
    size_t low = offsetof(struct seccomp_data, args) + 8 * test->argument;
    load(low);
    if (test->is == HAS_BITS || test->is == EQUALS) {
        jump(test->is == EQUALS ? BPF_JEQ : BPF_JSET, test->value, 0, 1);
    } else if (test->is == LACKS_BITS || test->is == DIFFERS) {
        jump(test->is == DIFFERS ? BPF_JEQ : BPF_JSET, test->value, 1, 0);
    } else if (test->is == IS_POINTER) {
        jump(BPF_JEQ, 0, 0, 2);
        load(low + 4);
        jump(BPF_JEQ, 0, 1, 0);
    } else if (test->is == IS_POSITIVE) {
        jump(BPF_JGT, INT_MAX, 2, 0);
        jump(BPF_JEQ, 0, 1, 0);
    } else if (test->is == IS_PINNED) {
        jump(BPF_JGE, FIRST_PINNED_PID + (1 << 16), 2, 0);
        jump(BPF_JGE, FIRST_PINNED_PID, 0, 1);
    } else {
        add(BPF_ALU | BPF_AND | BPF_K, 0xff00, 0, 0);
        jump(BPF_JEQ, TERMINAL_REQUESTS, 2, 0);
        jump(BPF_JEQ, SOCKET_REQUESTS, 1, 0);
    }
}

static unsigned action_for(int number) {
    return rules[number].handle    ? SECCOMP_RET_USER_NOTIF
           : needs_handler(number) ? SECCOMP_RET_ERRNO | ENOSYS
                                   : SECCOMP_RET_ALLOW;
}

static bool has_tests(int number) { return rules[number].tests[0].is || rules[number].tests[1].is; }

static void add_rule(int number) {
    const struct rule *rule = &rules[number];
    for (const struct test *test = rule->tests; test < rule->tests + COUNT(rule->tests); test++) {
        if (!test->is)
            continue;
        add_test(test);
        if (rule->needs_both)
            jump(BPF_JA, 1, 0, 0);
        give(rule->needs_both ? SECCOMP_RET_ALLOW : action_for(number));
    }
    give(has_tests(number) && !rule->needs_both ? SECCOMP_RET_ALLOW : action_for(number));
}

/* A binary search over runs of calls that are treated alike. */
static void add_runs(const int *starts, size_t count) {
    if (count == 1) {
        add_rule(*starts);
        return;
    }
    size_t half = count / 2;
    jump(BPF_JGE, starts[half], 0, 1);
    size_t branch = length;
    jump(BPF_JA, 0, 0, 0);
    add_runs(starts, half);
    program[branch].k = length - branch - 1;
    add_runs(starts + half, count - half);
}

void prepare_filter(void) {
    int starts[SYSCALLS + 1], count = 0;
    for (int number = 0; number <= SYSCALLS; number++) {
        const struct syscall *call = describe_syscall(number);
        if (!rules[number].handle && !(rules[number].handle = handlers[call->effect]))
            rules[number] = pinning_rule(number);
        if (view.write_log && changes_bytes(number) && !rules[number].handle)
            rules[number].handle = leave_to_kernel;
        if (view.unhandled && !strcmp(view.unhandled, call->name))
            rules[number].handle = NULL;
        if (!number || has_tests(number) || has_tests(number - 1) ||
            action_for(number) != action_for(number - 1))
            starts[count++] = number;
    }
    load(offsetof(struct seccomp_data, arch));
    jump(BPF_JEQ, AUDIT_ARCH_X86_64, 1, 0);
    give(SECCOMP_RET_USER_NOTIF);
    load(offsetof(struct seccomp_data, nr));
    add_runs(starts, count);
}

int install_filter(void) {
    struct sock_fprog filter = {length, program};
    unsigned flags = SECCOMP_FILTER_FLAG_NEW_LISTENER | SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    int listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags | WAIT_KILLABLE, &filter);
    if (listener < 0 && errno == EINVAL) /* before Linux 5.19 */
        listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &filter);
    return listener;
}

static const struct rule *rule_for(uint64_t number) {
    return &rules[number < SYSCALLS ? number : SYSCALLS];
}

bool is_handled(uint64_t number) { return rule_for(number)->handle; }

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
    struct seccomp_notif notice = {0};
    if (ioctl(view.listener, SECCOMP_IOCTL_NOTIF_RECV, &notice))
        return;
    if (notice.data.arch != AUDIT_ARCH_X86_64)
        refuse("the command makes 32-bit system calls, whose writes bento cannot keep private");
    struct call call = {.number = (unsigned)notice.data.nr};
    memcpy(call.arguments, notice.data.args, sizeof call.arguments);
    meet_caller(notice.id, notice.pid, &call);
    if (view.write_log)
        log_write();
    send_answer(notice.id, rule_for(call.number)->handle());
    leave_caller();
}
