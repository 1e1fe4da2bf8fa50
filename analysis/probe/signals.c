/* Signals. The kernel gives each to the probe, on a stack of its own. The probe lets the thread
 * step on to the start of one of the program's instructions, and builds there the frame that the
 * kernel would have built, with the original address in it. */
#include <ucontext.h>

#include "cache.h"

enum {
    RESTORER = 0x04000000,
    AUTODISARM = 1u << 31,
    FXSAVE_BYTES = 512,
    EXTENDED_MAGIC = 0x46505853
};
#define BIT(number) (1ull << ((number)-1))
static const uint64_t FAULTS =
    BIT(SIGSEGV) | BIT(SIGBUS) | BIT(SIGILL) | BIT(SIGFPE) | BIT(SIGTRAP);

/* As the kernel lays them out. */
struct kernel_context {
    uint64_t flags, link;
    stack_t stack;
    mcontext_t machine;
    uint64_t mask;
};
struct signal_frame {
    uint64_t return_address;
    struct kernel_context context;
    siginfo_t info;
};

extern const char __executable_start[], etext[];

static bool is_handler(uint64_t handler) { return handler > (uint64_t)SIG_IGN; }

static stack_t own_stack(const struct context *context) {
    return (stack_t){.ss_sp = (void *)context->stack, .ss_size = SIGNAL_STACK_BYTES};
}

/* The probe needs SIGTRAP for itself, whatever the program does with it. */
static long install(int number, const struct action *wanted) {
    struct action real = *wanted;
    if (is_handler(wanted->handler) || number == SIGTRAP) {
        real.handler = (uint64_t)enter_for_signal;
        real.flags = (real.flags & ~(uint64_t)SA_RESETHAND) | SA_SIGINFO | SA_ONSTACK | RESTORER;
        real.restorer = (uint64_t)return_from_signal;
        real.mask = -1;
    }
    return KERNEL(SYS_rt_sigaction, number, &real, 0, sizeof real.mask);
}

void start_signals(struct context *context) {
    for (int number = 1; number < SIGNALS; number++)
        KERNEL(SYS_rt_sigaction, number, 0, &context->actions[number], sizeof(uint64_t));
    install(SIGTRAP, &context->actions[SIGTRAP]);
}

void use_own_signal_stack(const struct context *context) {
    stack_t stack = own_stack(context);
    KERNEL(SYS_sigaltstack, &stack, 0);
}

bool block_signals(struct context *context) {
    uint64_t all = -1, old;
    KERNEL(SYS_rt_sigprocmask, SIG_SETMASK, &all, &old, sizeof all);
    if (context->pending)
        KERNEL(SYS_rt_sigprocmask, SIG_SETMASK, &old, 0, sizeof old);
    else
        context->signal_mask = old;
    return !context->pending;
}

void unblock_signals(struct context *context) {
    KERNEL(SYS_rt_sigprocmask, SIG_SETMASK, &context->signal_mask, 0, sizeof(uint64_t));
}

long set_action(struct context *context, const struct call *call) {
    const uint64_t *arguments = call->arguments;
    int number = arguments[0];
    struct action wanted;
    if (number < 1 || number >= SIGNALS || arguments[3] != sizeof wanted.mask)
        return -EINVAL;
    if (arguments[1] && !copy_in(&wanted, arguments[1], sizeof wanted))
        return -EFAULT;
    if (!block_signals(context))
        return INTERRUPTED;
    struct action old = context->actions[number];
    long result = arguments[1] ? install(number, &wanted) : 0;
    if (arguments[1] && !result)
        context->actions[number] = wanted;
    unblock_signals(context);
    return result || !arguments[2] || copy_out(arguments[2], &old, sizeof old) ? result : -EFAULT;
}

static stack_t alternate_stack(const struct context *context, uint64_t sp) {
    stack_t stack = context->alternate_stack;
    bool is_on_it =
        !(stack.ss_flags & AUTODISARM) && sp - (uint64_t)stack.ss_sp - 1 < stack.ss_size;
    stack.ss_flags = (stack.ss_flags & AUTODISARM) | (!stack.ss_size ? SS_DISABLE
                                                      : is_on_it     ? SS_ONSTACK
                                                                     : 0);
    return stack;
}

static long change_alternate_stack(struct context *context, stack_t wanted, uint64_t sp) {
    int mode = wanted.ss_flags & ~AUTODISARM;
    if (alternate_stack(context, sp).ss_flags & SS_ONSTACK)
        return -EPERM;
    if (mode && mode != SS_DISABLE && mode != SS_ONSTACK)
        return -EINVAL;
    if (mode != SS_DISABLE && wanted.ss_size < 2048)
        return -ENOMEM;
    context->alternate_stack = mode == SS_DISABLE ? (stack_t){0} : wanted;
    return 0;
}

long set_alternate_stack(struct context *context, const struct call *call) {
    const uint64_t *arguments = call->arguments, sp = context->registers[RSP];
    stack_t old = alternate_stack(context, sp), wanted;
    if (arguments[0] && !copy_in(&wanted, arguments[0], sizeof wanted))
        return -EFAULT;
    long result = arguments[0] ? change_alternate_stack(context, wanted, sp) : 0;
    return result || !arguments[1] || copy_out(arguments[1], &old, sizeof old) ? result : -EFAULT;
}

static void send_to_self(int number, const siginfo_t *info, const struct context *context) {
    if (KERNEL(SYS_rt_tgsigqueueinfo, context->ring->pid, context->ring->tid, number, info))
        KERNEL(SYS_tgkill, context->ring->pid, context->ring->tid, number);
}

/* It takes effect when the probe's handler returns. */
static void take_default_action(struct context *context, int number, struct kernel_context *to) {
    KERNEL(SYS_rt_sigaction, number, &(struct action){0}, 0, sizeof(uint64_t));
    KERNEL(SYS_tgkill, context->ring->pid, context->ring->tid, number);
    to->mask &= ~BIT(number);
}

static size_t size_of_vector_state(const uint32_t *state) {
    const uint32_t *reserved = state + 116; /* struct _fpx_sw_bytes */
    return !state ? 0 : reserved[0] == EXTENDED_MAGIC ? reserved[1] : FXSAVE_BYTES;
}

/* `now` holds the program's registers and mask, before the instruction at `pc`. */
static void deliver(struct context *context, const siginfo_t *info, struct kernel_context *now,
                    uint64_t pc) {
    int number = info->si_signo;
    struct action action = context->actions[number];
    greg_t *registers = now->machine.gregs;
    if (!is_handler(action.handler)) {
        if (number == SIGTRAP && (!action.handler || info->si_code > 0))
            take_default_action(context, number, now);
        else if (!action.handler)
            send_to_self(number, info, context);
        return;
    }
    struct signal_frame frame = {action.restorer, *now, *info};
    frame.context.stack = alternate_stack(context, registers[REG_RSP]);
    frame.context.machine.gregs[REG_RIP] = pc;
    if (info->si_code > 0 && BIT(number) & FAULTS &&
        (uint64_t)info->si_addr == (uint64_t)registers[REG_RIP])
        frame.info.si_addr = (void *)pc;
    uint64_t top = registers[REG_RSP] - RED_ZONE;
    if (action.flags & SA_ONSTACK && !(frame.context.stack.ss_flags & (SS_DISABLE | SS_ONSTACK)))
        top = (uint64_t)frame.context.stack.ss_sp + frame.context.stack.ss_size;
    size_t size = size_of_vector_state((const void *)now->machine.fpregs);
    uint64_t vectors = (top - size) & -LINE_BYTES, at = ((vectors - sizeof frame) & -16) - 8;
    frame.context.machine.fpregs = size ? (void *)vectors : NULL;
    if ((size && !copy_out(vectors, now->machine.fpregs, size)) ||
        !copy_out(at, &frame, sizeof frame)) {
        take_default_action(context, SIGSEGV, now);
        return;
    }
    if (context->alternate_stack.ss_flags & AUTODISARM)
        context->alternate_stack = (stack_t){0};
    if (action.flags & SA_RESETHAND) {
        context->actions[number].handler = (uint64_t)SIG_DFL;
        install(number, &context->actions[number]);
    }
    now->mask |= action.mask | (action.flags & SA_NODEFER ? 0 : BIT(number));
    now->machine.fpregs = NULL; /* so that the handler starts with them cleared */
    registers[REG_RDI] = number;
    registers[REG_RSI] = at + offsetof(struct signal_frame, info);
    registers[REG_RDX] = at + offsetof(struct signal_frame, context);
    registers[REG_RAX] = 0;
    registers[REG_RSP] = at;
    registers[REG_EFL] &= ~(TRAP_FLAG | DIRECTION_FLAG);
    registers[REG_RIP] = code_for(context, action.handler);
}

static void stop_stepping(struct context *context, struct kernel_context *now) {
    now->machine.gregs[REG_EFL] &= ~TRAP_FLAG;
    now->mask = context->signal_mask;
    context->pending = 0;
}

static void deliver_fault(struct context *context, const siginfo_t *info,
                          struct kernel_context *now, const struct mark *mark) {
    static const uint8_t places[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX,
                                     REG_RSP, REG_RBP, REG_RSI, REG_RDI};
    greg_t *registers = now->machine.gregs;
    if (context->pending) {
        send_to_self(context->pending, &context->signal, context);
        stop_stepping(context, now);
    }
    if (mark && mark->borrowed != NO_REGISTER)
        registers[places[mark->borrowed]] = context->registers[mark->borrowed];
    if (mark && mark->kind == MARK_STORING)
        abandon_store(context, registers[REG_RDI]);
    deliver(context, info, now, mark ? mark->pc : (uint64_t)registers[REG_RIP]);
}

void on_signal(int number, siginfo_t *info, struct kernel_context *now) {
    struct context *context;
    __asm__("mov %%gs:%c1, %0" : "=r"(context) : "i"(AT_SELF));
    greg_t *registers = now->machine.gregs;
    const char *rip = (const char *)registers[REG_RIP];
    bool in_probe = rip >= __executable_start && rip < etext, in_cache = is_in_cache((uint64_t)rip);
    const struct mark *mark = in_cache ? mark_at((uint64_t)rip) : NULL;
    bool is_whole = mark ? mark->kind == MARK_WHOLE : !in_probe && !in_cache;
    bool is_step = number == SIGTRAP && info->si_code == TRAP_TRACE;
    if (is_step && !context->pending) { /* the program steps itself */
        if (is_whole)
            deliver_fault(context, info, now, mark);
        return;
    }
    if (!is_step && BIT(number) & FAULTS && info->si_code > 0) {
        if (in_probe || (in_cache && !mark))
            take_default_action(context, number, now);
        else
            deliver_fault(context, info, now, mark);
        return;
    }
    if (!is_step && context->pending) {
        /* Only a fault's number, sent by another process, is not blocked by now. */
        send_to_self(number, info, context);
        now->mask |= BIT(number) & ~BIT(SIGTRAP);
    } else if (!is_step) {
        context->signal = *info;
        context->signal_mask = now->mask;
        context->pending = number;
        now->mask = ~FAULTS;
    }
    if (is_whole) {
        stop_stepping(context, now);
        deliver(context, &context->signal, now, mark ? mark->pc : (uint64_t)rip);
        return;
    }
    if (rip >= call_check && rip <= call_instruction)
        registers[REG_RIP] = (greg_t)call_interrupted;
    /* The probe's own code runs freely, and steps again on its way out. */
    bool steps = in_cache || (rip >= crossing_start && rip < crossing_end);
    registers[REG_EFL] = (registers[REG_EFL] & ~TRAP_FLAG) | (steps ? TRAP_FLAG : 0);
}

long leave_handler(struct context *context) {
    struct kernel_context saved;
    if (!block_signals(context))
        return INTERRUPTED;
    if (!copy_in(&saved, context->registers[RSP], sizeof saved))
        refuse("the program returns from a signal handler with a damaged stack");
    change_alternate_stack(context, saved.stack, saved.machine.gregs[REG_RSP]);
    saved.stack = own_stack(context);
    saved.machine.gregs[REG_RIP] = code_for(context, saved.machine.gregs[REG_RIP]);
    restore_context(&saved);
}
