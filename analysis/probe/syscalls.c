/* Each system call of the program passes through here. */
#include <asm/prctl.h>
#include <fcntl.h>
#include <sys/resource.h>

#include "exec.h"
#include "probe.h"

#define AMPLE_ADDRESS_SPACE (1ul << 40)

enum { SYSCALL_LENGTH = 2, WORDS_ON_STACK = 1 << 14 };

char program_path[MAX_PATH];

static bool names_own_program(uint64_t address) {
    static const char self[] = "/proc/self/exe", thread[] = "/proc/thread-self/exe";
    char path[MAX_PATH], own[32];
    if (!copy_path_in(path, address) || memcmp(path, "/proc/", 6))
        return false;
    append_text(append_number(append_text(own, "/proc/"), KERNEL(SYS_getpid)), "/exe");
    return !memcmp(path, self, sizeof self) || !memcmp(path, thread, sizeof thread) ||
           !memcmp(path, own, strlen(own) + 1);
}

/* -1 if the list cannot be read. */
static long count_words(uint64_t list) {
    for (long count = 0;; count++, list += sizeof(char *)) {
        if (list && (!count || list % PAGE_BYTES < sizeof(char *)) && !is_readable(list))
            return -1;
        if (!list || !*(char **)list)
            return count;
    }
}

/* An exec that leaves the probe behind. Needs the store lock. */
static long escape(struct context *context, const struct call *call, const char *path) {
    /* The collector frees the lock when its holder's id is gone, but the first thread's stays. */
    if (context->ring->tid == context->ring->pid)
        unlock_stores(context);
    append_text(context->memory->text, path);
    __atomic_store_n(&context->ring->is_escaping, true, __ATOMIC_RELEASE);
    long result = call_for_program(call);
    __atomic_store_n(&context->ring->is_escaping, false, __ATOMIC_RELEASE);
    return result;
}

static long replace_program(struct context *context, const struct call *call) {
    bool is_at = call->number == SYS_execveat;
    const uint64_t *arguments = call->arguments + is_at;
    char path[MAX_PATH], *on_stack[WORDS_ON_STACK];
    long count = count_words(arguments[1]), variables = count_words(arguments[2]);
    if (context->pending)
        return INTERRUPTED;
    if (count < 0 || variables < 0 || !copy_path_in(path, arguments[0]))
        return -EFAULT;
    if (names_own_program(arguments[0]))
        append_text(path, program_path);
    size_t size = (EXEC_SPARE_WORDS + count + variables + 4) * sizeof(char *);
    char **words = size <= sizeof on_stack ? on_stack : reserve(size, PROT_READ | PROT_WRITE, 0);
    struct exec exec = {is_at ? call->arguments[0] : (uint64_t)AT_FDCWD,
                        is_at ? arguments[3] : 0,
                        path,
                        words + EXEC_SPARE_WORDS,
                        words + EXEC_SPARE_WORDS + count + 2,
                        kept_base,
                        context->ring - arena->rings};
    memset(words, 0, size);
    memcpy(exec.arguments, (const void *)arguments[1], count * sizeof(char *));
    memcpy(exec.environment, (const void *)arguments[2], variables * sizeof(char *));
    /* The exec kills the other threads, and none may be between a store and its record. */
    lock_stores(context);
    __atomic_store_n(&context->ring->is_replacing, true, __ATOMIC_RELEASE);
    long result = exec_under_probe(exec);
    __atomic_store_n(&context->ring->is_replacing, false, __ATOMIC_RELEASE);
    if (words != on_stack)
        KERNEL(SYS_munmap, words, size);
    if (result == EXEC_NOT_FOLLOWED)
        result = escape(context, call, path);
    unlock_stores(context);
    return result;
}

static long read_link(const struct call *call) {
    const uint64_t *arguments = call->arguments + (call->number == SYS_readlinkat);
    long result = call_for_program(call), length = strlen(program_path);
    if (is_error(result) || !names_own_program(arguments[0]))
        return result;
    length = length < (int)arguments[2] ? length : (int)arguments[2];
    memset((void *)arguments[1], 0, result);
    memcpy((void *)arguments[1], program_path, length);
    return length;
}

/* /proc/self/exe leads to the probe. */
static long call_with_path(struct call call, int argument) {
    if (names_own_program(call.arguments[argument]))
        call.arguments[argument] = (uint64_t)program_path;
    return call_for_program(&call);
}

static bool is_kept(uint32_t descriptor) { return descriptor - kept_base < KEPT_DESCRIPTORS; }

static long close_all_but_kept(struct call call) {
    uint32_t first = call.arguments[0], last = call.arguments[1],
             past = kept_base + KEPT_DESCRIPTORS;
    if (first > last || last < (uint32_t)kept_base || first >= past)
        return call_for_program(&call);
    long result = first < (uint32_t)kept_base
                      ? KERNEL(SYS_close_range, first, kept_base - 1, call.arguments[2])
                      : 0;
    return result || last < past ? result : KERNEL(SYS_close_range, past, last, call.arguments[2]);
}

/* The probe's own mappings would count against a limit on the address space. */
static long set_limit(const struct call *call) {
    const uint64_t *arguments = call->arguments + (call->number == SYS_prlimit64);
    long result = call_for_program(call);
    if (!result && arguments[0] == RLIMIT_AS && arguments[1] &&
        ((const struct rlimit *)arguments[1])->rlim_cur < AMPLE_ADDRESS_SPACE)
        refuse("the program limits its address space, which the probe shares");
    return result;
}

static long dispatch(struct context *context, const struct call *call, uint64_t next_pc) {
    const uint64_t *arguments = call->arguments;
    switch (call->number) {
    case SYS_mmap:
    case SYS_munmap:
    case SYS_mremap:
    case SYS_mprotect:
    case SYS_pkey_mprotect:
    case SYS_brk:
    case SYS_shmat:
    case SYS_shmdt:
        return change_memory(context, call);
    case SYS_clone:
    case SYS_clone3:
    case SYS_fork:
    case SYS_vfork:
        return start_thread(context, call, next_pc);
    case SYS_exit:
    case SYS_exit_group:
        return end_thread(context, call);
    case SYS_execve:
    case SYS_execveat:
        return replace_program(context, call);
    case SYS_rt_sigaction:
        return set_action(context, call);
    case SYS_rt_sigreturn:
        return leave_handler(context);
    case SYS_sigaltstack:
        return set_alternate_stack(context, call);
    case SYS_readlink:
    case SYS_readlinkat:
        return read_link(call);
    case SYS_open:
    case SYS_stat:
        return call_with_path(*call, 0);
    case SYS_openat:
        return call_with_path(*call, 1);
    case SYS_setrlimit:
    case SYS_prlimit64:
        return set_limit(call);
    case SYS_close_range:
        return close_all_but_kept(*call);
    case SYS_close:
    case SYS_fcntl:
        return is_kept(arguments[0]) ? -EBADF : call_for_program(call);
    case SYS_dup2:
    case SYS_dup3:
        if (is_kept(arguments[1]))
            refuse("the program takes over a descriptor that the probe uses");
        break;
    case SYS_arch_prctl:
        if (arguments[0] == ARCH_SET_GS)
            refuse("the program uses the gs register");
        if (arguments[0] == ARCH_SET_FS)
            context->fs_base = arguments[1];
        break;
    case SYS_io_uring_enter:
    case SYS_io_submit:
        if (has_pm)
            refuse(
                "the program uses io_uring or asynchronous I/O, whose stores to PM cannot be seen");
    }
    return call_for_program(call);
}

uint64_t run_system_call(struct context *context, struct point *point, uint64_t next_pc) {
    uint64_t *r = context->registers;
    const struct call call = {r[RAX], {r[RDI], r[RSI], r[RDX], r[R10], r[R8], r[R9]}};
    if (context->pending)
        return next_pc - SYSCALL_LENGTH;
    struct record head = {.kind = EVENT_SYSCALL, .offset = call.number, .size = call.arguments[0]};
    uint64_t client_output = 0;
    if (arena->records_stores) {
        head.site = site_of(context, point);
        log_event(context, head);
        client_output = client_output_size(&call);
        expect_kernel_stores(context, &call, head.site);
    }
    r[RCX] = next_pc;
    long result = dispatch(context, &call, next_pc);
    if (arena->records_stores)
        log_kernel_stores(context, &call, result, head.site);
    if (result == INTERRUPTED)
        return next_pc - SYSCALL_LENGTH;
    if (arena->records_stores && !is_error(result))
        log_file_effects(context, &call, result, head.site, client_output);
    if (result == -ENOSPC || result == -EDQUOT)
        log_loss(context, LOST_SPACE);
    r[RAX] = result;
    return next_pc;
}
