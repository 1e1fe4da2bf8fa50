/* Each system call of the program passes through here. */
#include <asm/prctl.h>
#include <fcntl.h>
#include <sys/resource.h>

#include "exec.h"
#include "probe.h"

enum { SYSCALL_LENGTH = 2, WORDS_ON_STACK = 1 << 14 };

char program_path[MAX_PATH];

static bool names_own_program(struct context *context, uint64_t address) {
    static const char self[] = "/proc/self/exe", thread[] = "/proc/thread-self/exe";
    char path[MAX_PATH], own[32];
    if (!read_path(&context->watched, path, address) || !starts_with(path, "/proc/"))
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
    const uint64_t *arguments = call->arguments + place_of(call->number, ROLE_PATH);
    char path[MAX_PATH], *on_stack[WORDS_ON_STACK];
    long count = count_words(arguments[1]), variables = count_words(arguments[2]);
    if (context->pending)
        return INTERRUPTED;
    if (count < 0 || variables < 0 || !read_path(&context->watched, path, arguments[0]))
        return -EFAULT;
    if (names_own_program(context, arguments[0]))
        append_text(path, program_path);
    size_t size = (EXEC_SPARE_WORDS + count + variables + 4) * sizeof(char *);
    char **words = size <= sizeof on_stack ? on_stack : reserve(size, PROT_READ | PROT_WRITE, 0);
    struct exec exec = {
        argument(call, ROLE_FOLDER), argument(call, ROLE_AT_FLAGS),        path,
        words + EXEC_SPARE_WORDS,    words + EXEC_SPARE_WORDS + count + 2, kept_base,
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

static long read_link(struct context *context, const struct call *call) {
    const uint64_t *arguments = call->arguments + place_of(call->number, ROLE_PATH);
    long result = call_for_program(call), length = strlen(program_path);
    if (is_error(result) || !names_own_program(context, arguments[0]))
        return result;
    length = length < (int)arguments[2] ? length : (int)arguments[2];
    memset((void *)arguments[1], 0, result);
    memcpy((void *)arguments[1], program_path, length);
    return length;
}

/* /proc/self/exe leads to the probe. */
static long call_with_path(struct context *context, struct call call) {
    uint64_t *path = &call.arguments[place_of(call.number, ROLE_PATH)];
    if (!lookup_flags(&call) && names_own_program(context, *path))
        *path = (uint64_t)program_path;
    return call_for_program(&call);
}

/* A path that the kernel has read costs no call to check, so the rare one is looked up twice. */
static long stat_file(struct context *context, const struct call *call) {
    long result = call_for_program(call);
    context->watched.has_succeeded = !result;
    return result || lookup_flags(call) || !names_own_program(context, argument(call, ROLE_PATH))
               ? result
               : call_with_path(context, *call);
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

/* The probe's own mappings count against a limit on the address space, so the real limit is higher
 * by that much than the one that the program sets and sees. */
static long use_limit(struct call call) {
    int given_at = place_of(call.number, ROLE_DATA);
    uint64_t old = call.number == SYS_setrlimit ? 0 : call.arguments[given_at < 0 ? 1 : 3];
    struct rlimit wanted;
    if ((int)argument(&call, ROLE_REQUEST) != RLIMIT_AS)
        return call_for_program(&call);
    if (argument(&call, ROLE_DATA) && copy_in(&wanted, call.arguments[given_at], sizeof wanted)) {
        wanted = (struct rlimit){with_probe(wanted.rlim_cur), with_probe(wanted.rlim_max)};
        call.arguments[given_at] = (uint64_t)&wanted;
    }
    long result = call_for_program(&call);
    for (uint64_t *limit = (void *)old; old && !result && limit < (uint64_t *)old + 2; limit++)
        *limit -= *limit == RLIM_INFINITY ? 0 : least(*limit, PROBE_ADDRESS_SPACE);
    return result;
}

static long dispatch(struct context *context, const struct call *call, uint64_t next_pc) {
    const uint64_t *arguments = call->arguments;
    switch (effect_of(call)) {
    case EFFECT_MAP:
        return change_memory(context, call);
    case EFFECT_CLONE:
        return start_thread(context, call, next_pc);
    case EFFECT_EXIT:
    case EFFECT_EXIT_GROUP:
        if (has_pm)
            log_abandoned_locks(context, context->watched.site);
        return end_thread(context, call);
    case EFFECT_EXEC:
        return replace_program(context, call);
    case EFFECT_READLINK:
        return read_link(context, call);
    case EFFECT_OPEN:
        return call_with_path(context, *call);
    case EFFECT_STAT:
        return stat_file(context, call);
    case EFFECT_CLOSE:
    case EFFECT_FCNTL:
        if (call->number == SYS_close_range)
            return close_all_but_kept(*call);
        return is_kept(argument(call, ROLE_FD)) ? -EBADF : call_for_program(call);
    case EFFECT_DUP:
        if (is_kept(argument(call, ROLE_FD)))
            refuse("the program takes over a descriptor that the probe uses");
        break;
    default:
        break;
    }
    /* What the probe itself stands in for. */
    switch (call->number) {
    case SYS_rt_sigaction:
        return set_action(context, call);
    case SYS_rt_sigreturn:
        return leave_handler(context);
    case SYS_sigaltstack:
        return set_alternate_stack(context, call);
    case SYS_getrlimit:
    case SYS_setrlimit:
    case SYS_prlimit64:
        return use_limit(*call);
    case SYS_arch_prctl:
        if (arguments[0] == ARCH_SET_GS)
            refuse("the program uses the gs register");
        if (arguments[0] == ARCH_SET_FS)
            context->fs_base = arguments[1];
    }
    return call_for_program(call);
}

static long dispatch_and_record(struct context *context, uint64_t next_pc) {
    struct watched *watched = &context->watched;
    const struct call *call = &watched->call;
    if (arena->may_hold && effect_of(call) >= EFFECT_SYNC && effect_of(call) <= EFFECT_WRITEBACK)
        hold_at_sync(context);
    if (arena->records_stores) {
        watched->site = site_of(context, context->calling);
        if (!log_entry(watched))
            return -ENOSYS;
    }
    if (arena->records_loads) {
        log_kernel_loads(context);
        before_message_call(watched);
    }
    if (has_pm)
        expect_outputs(watched);
    before_file_call(watched);
    long result = dispatch(context, call, next_pc);
    watched->has_succeeded = !is_error(result);
    if (context->span_count) {
        lock_stores(context);
        log_changes(context, (struct record){.site = watched->site, .flags = FLAG_KERNEL});
    }
    if (has_pm)
        confirm_outputs(watched, result);
    if (!is_error(result))
        after_file_call(watched, result);
    unlock_stores(context);
    if (arena->records_loads && !is_error(result))
        after_message_call(watched, result);
    return result;
}

uint64_t run_system_call(struct context *context, struct point *point, uint64_t next_pc) {
    uint64_t *r = context->registers;
    struct call *call = &context->watched.call;
    if (context->pending)
        return next_pc - SYSCALL_LENGTH;
    *call = (struct call){(uint32_t)r[RAX], {r[RDI], r[RSI], r[RDX], r[R10], r[R8], r[R9]}};
    context->watched.has_succeeded = false;
    r[RCX] = next_pc;
    context->calling = point;
    long result = arena->records_stores || (arena->records_files && may_change_files(call))
                      ? dispatch_and_record(context, next_pc)
                      : dispatch(context, call, next_pc);
    if (result == INTERRUPTED)
        return next_pc - SYSCALL_LENGTH;
    context->watched.has_succeeded = !is_error(result);
    if (found_no_space(&context->watched, result))
        log_loss(context, LOST_SPACE);
    r[RAX] = result;
    return next_pc;
}
