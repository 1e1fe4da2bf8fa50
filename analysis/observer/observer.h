/* The ptrace engine. Only one task at a time runs outside the kernel. That makes the order of
 * events the true one, and makes it safe to lift a breakpoint or a page's write protection. */
#ifndef BENTO_OBSERVER_H
#define BENTO_OBSERVER_H

#include <sys/user.h>

#include "recorder.h"
#include "table.h"
#include "watched.h"

/* As bento/running/tracers/instructions.py describes it. */
enum trait {
    IS_FLUSH = 1 << 0,
    IS_FENCE = 1 << 1,
    IS_NON_TEMPORAL = 1 << 2,
    IS_LOCKED = 1 << 3,
    IS_REPEATED = 1 << 4,
    IS_SYSCALL = 1 << 5,
    WRITES = 1 << 6,
    WRITES_SOME = 1 << 7, /* which bytes is found by comparison */
    SHORT_ADDRESS = 1 << 8,
    COPIES_CONSTANT = 1 << 9,
    COPIES_REGISTER = 1 << 10,
    COPIES_VECTOR = 1 << 11,
    MAY_CHANGE = 1 << 12,
    STARTS_PROGRAM = 1 << 13,
    STARTS_CALL = 1 << 14,
    ENDS_CALL = 1 << 15,
};

/* Registers are numbered by their place in user_regs_struct, plus one; zero is none. */
struct description {
    uint64_t address, length, first_byte, traits, kind;
    uint64_t segment, base, index, scale, displacement, size, source, alignment;
};

enum { MAX_EXITS = 8, MAX_UNFLUSHED = 1024 };

struct instruction {
    struct description is; /* all zero if not decoded yet */
    bool planted;
    /* Where to stop next, if the code from here on need not be stepped. */
    size_t exit_count;
    uint64_t exits[MAX_EXITS];
};

/* PM that the program may write to, and that is kept read-only so that its stores fault. */
struct guard {
    uint64_t start, end, protection;
};

struct action {
    struct {
        uint64_t handler, flags, restorer, mask;
    } installed;
    bool may_be_lost;
};

struct process {
    struct space space;
    struct table instructions;
    struct guard *guards;
    size_t guard_count;
    uint64_t syscall_instruction;
    struct action on_fault, on_trap;
    int memory, users;
    bool is_open; /* its guards are lifted, for the kernel to write */
    bool started; /* its entry point has been reached */
};

enum task_state { TASK_UNCLAIMED, TASK_READY, TASK_AWAY, TASK_GONE };

struct task {
    struct thread thread;
    struct process *process; /* NULL until the parent has reported the task */
    struct task *next;
    enum task_state state;
    int stop; /* a wait status that has not been handled yet, or zero */
    int signal;
    struct user_regs_struct registers;
    bool registers_changed;

    bool in_syscall;
    struct watched watched;
    enum { CALL_MADE, CALL_WITHHELD, CALL_PUT_OFF } fate; /* put off until PM is open */
    bool holds_others, needs_open_pm;
    struct kept *kept; /* PM that the call may change, and what it held before */

    uint64_t stack_top;
    /* The reasons to step. Only `unfenced` is one below DETAIL_ORDER. */
    bool unfenced, seeking_store, after_clflush;
    size_t unflushed_count;
    uint64_t unflushed[MAX_UNFLUSHED]; /* lines of PM */
    unsigned steps, visible_stores;
    uint64_t call_stack; /* rsp after the return from a followed call, or zero */
};

/* tasks.c */
extern volatile sig_atomic_t slice_over;
void start_tasks(void);
struct task *next_ready_task(void);
bool is_open_pm_needed(const struct process *process);
bool others_are_ready(const struct task *task);
int command_status(void);
void claim_child(struct task *parent);
void replace_process(struct task *task);
void resume(struct task *task, int request);
/* Waits for the stop, and reads the registers. False if the task has ended instead. */
bool await_stop(struct task *task, bool preemptible);
bool load_registers(struct task *task);
/* Runs to the next trap. Returns zero, or the signal that came instead, or -1 if it ended. */
int run_to_trap(struct task *task, int request);

/* memory.c */
struct process *create_process(pid_t tid, const struct process *parent);
void release_process(struct process *process);
bool read_memory(const struct task *task, uint64_t address, void *buffer, size_t size);
const struct guard *guard_at(const struct process *process, uint64_t address);
void add_guard(struct process *process, struct guard guard);
void remove_guards(struct process *process, uint64_t start, uint64_t end);
/* Has the task make a call that must succeed. Its registers and signals stay as they were. */
void inject_syscall(struct task *task, uint64_t number, const uint64_t arguments[4]);
void guard_pools(struct task *task);
void set_pm_open(struct task *task, bool is_open);
/* Has no effect while PM is open. */
void set_writable(struct task *task, uint64_t start, uint64_t end, bool writable);

/* code.c */
struct instruction *instruction_at(struct task *task, uint64_t address);
void set_planted(struct process *process, struct instruction *instruction, bool planted);
void plant_breakpoints(struct task *task, uint64_t start, uint64_t end);
void forget_code(struct process *process, uint64_t start, uint64_t end);
void lift_until_restored(struct process *process, struct instruction *instruction);
void restore_lifted(void);
uint64_t register_value(const struct user_regs_struct *registers, uint64_t number);
uint64_t operand_address(const struct user_regs_struct *registers, const struct description *is);
uint32_t site_at(struct task *task, const struct user_regs_struct *registers);

/* stores.c */
/* For the pool that the task has just mapped at `address`. */
void open_pool_file(struct task *task, uint64_t address, int descriptor);
bool emulate_store(struct task *task, const struct description *is, uint64_t address);
void keep_initial_content(struct task *task, uint64_t start, uint64_t end);
bool record_stores(struct task *task, struct event event, uint64_t start, uint64_t end);
bool record_changes(struct task *task, struct event event, uint64_t start, const uint8_t *before,
                    size_t size);

/* watch.c */
bool steps_always(const struct task *task);
bool must_step(const struct task *task);
void count_step(struct task *task);
void watch_flush(struct task *task, uint64_t address, bool is_weak);
void watch_fence(struct task *task);
void watch_pm_store(struct task *task, uint64_t start, uint64_t end, bool bypasses_cache);
void watch_visible_store(struct task *task);

/* execute.c */
void run_stretch(struct task *task, const struct instruction *start);
void execute(struct task *task, struct instruction *instruction);

/* signals.c */
void note_action(struct task *task, uint64_t signal, uint64_t address);
void note_own_trap(struct process *process, int signal);
/* For the signal that the task is about to receive. */
void restore_action(struct task *task);

/* watching.c */
/* Ends the comparison of what was kept for the task's call. */
void compare_kept(struct task *task, bool records);

/* syscalls.c */
uint32_t site_of_call(struct task *task);
/* Returns whether other tasks have to wait until the call is over. */
bool enter_syscall(struct task *task);
void leave_syscall(struct task *task);

#endif
