/* Instructions, the breakpoints on them, and the call paths that reach them. */
#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "observer.h"

enum { INT3 = 0xcc, MAX_LIFTED = 256 };

struct instruction *instruction_at(struct task *task, uint64_t address) {
    struct instruction *found = table_obtain(&task->process->instructions, address, sizeof *found);
    if (!found->is.length || (found->is.traits & MAY_CHANGE && !found->planted)) {
        struct answer answer =
            ask(ASK_INSTRUCTION, WORDS(task->thread.pid, task->thread.tid, address));
        size_t described = sizeof found->is / sizeof *answer.words;
        memcpy(&found->is, answer.words, sizeof found->is);
        found->exit_count = answer.count - described;
        memcpy(found->exits, answer.words + described, found->exit_count * sizeof *found->exits);
    }
    return found;
}

void set_planted(struct process *process, struct instruction *instruction, bool planted) {
    uint8_t byte = planted ? INT3 : instruction->is.first_byte;
    if (instruction->planted == planted)
        return;
    instruction->planted = planted;
    /* Nothing is written, and no error given, once the process has ended. */
    if (pwrite(process->memory, &byte, 1, instruction->is.address) < 0 && process->memory >= 0)
        fail(FAILED_PTRACE, errno);
}

void plant_breakpoints(struct task *task, uint64_t start, uint64_t end) {
    struct answer answer =
        ask(ASK_BREAKPOINTS, WORDS(task->thread.pid, task->thread.tid, start, end));
    const struct description *all = (const struct description *)answer.words;
    for (size_t i = 0; i < answer.count * sizeof *answer.words / sizeof *all; i++) {
        struct instruction *instruction =
            table_obtain(&task->process->instructions, all[i].address, sizeof *instruction);
        *instruction = (struct instruction){.is = all[i]};
        set_planted(task->process, instruction, true);
    }
}

void forget_code(struct process *process, uint64_t start, uint64_t end) {
    for (size_t i = 0; i < process->instructions.capacity; i++) {
        struct table_entry entry = process->instructions.entries[i];
        if (entry.value && start <= entry.key && entry.key < end)
            memset(entry.value, 0, sizeof(struct instruction));
    }
}

static struct {
    struct process *process;
    struct instruction *instructions[MAX_LIFTED];
    size_t count;
} lifted;

void lift_until_restored(struct process *process, struct instruction *instruction) {
    if (lifted.count == MAX_LIFTED)
        restore_lifted();
    lifted.process = process;
    lifted.instructions[lifted.count++] = instruction;
    set_planted(process, instruction, false);
}

void restore_lifted(void) {
    while (lifted.count)
        set_planted(lifted.process, lifted.instructions[--lifted.count], true);
}

uint64_t register_value(const struct user_regs_struct *registers, uint64_t number) {
    uint64_t value = 0;
    if (number)
        memcpy(&value, (const char *)registers + (number - 1) * sizeof value, sizeof value);
    return value;
}

uint64_t operand_address(const struct user_regs_struct *registers, const struct description *is) {
    uint64_t address = register_value(registers, is->base) +
                       register_value(registers, is->index) * is->scale + is->displacement;
    if (is->traits & SHORT_ADDRESS)
        address = (uint32_t)address;
    return address + register_value(registers, is->segment);
}

/* The page of the stack that was read last, for one call path. */
static struct {
    const struct task *task;
    uint64_t start;
    uint8_t bytes[PAGE_BYTES];
} stack;

static uint64_t read_stack(uint64_t address) {
    uint64_t word = 0, page = address & -PAGE_BYTES;
    if (address % sizeof word)
        return read_memory(stack.task, address, &word, sizeof word) ? word : 0;
    if (page != stack.start && !read_memory(stack.task, page, stack.bytes, PAGE_BYTES))
        return 0;
    stack.start = page;
    memcpy(&word, stack.bytes + (address - page), sizeof word);
    return word;
}

uint32_t site_at(struct task *task, const struct user_regs_struct *registers) {
    static struct path paths[PATH_SLOTS];
    struct frame frame = {registers->rip, registers->rsp, registers->rbp};
    uint32_t slot = PATH_ROOT + task->process->space.layout, site = 0;
    stack.task = task;
    stack.start = 1;
    do {
        slot = obtain_path(paths, &task->thread, slot, frame.pc);
        if (slot == PATH_SLOTS)
            break;
        site = paths[slot].site;
    } while (unwind(&paths[slot], &frame, read_stack));
    return site;
}
