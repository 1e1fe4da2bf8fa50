// An Intel Pin tool. It only finds the instructions; the probe engine's code records them.
#include "pin.H"

#include "probe.h"

namespace {

// As in events.h and arena.h, which are C.
enum Kind { CLFLUSH, CLFLUSHOPT, CLWB, SFENCE, MFENCE, NON_TEMPORAL = 16, OTHER };

KNOB<INT32> arena(KNOB_MODE_WRITEONCE, "pintool", "arena", "-1", "the id of bento's shared memory");

Kind kind_of(INS instruction) {
    switch (INS_Opcode(instruction)) {
    case XED_ICLASS_CLFLUSH:
        return CLFLUSH;
    case XED_ICLASS_CLFLUSHOPT:
        return CLFLUSHOPT;
    case XED_ICLASS_CLWB:
        return CLWB;
    case XED_ICLASS_SFENCE:
        return SFENCE;
    case XED_ICLASS_MFENCE:
        return MFENCE;
    }
    bool bypasses =
        xed_decoded_inst_get_attribute(INS_XedDec(instruction), XED_ATTRIBUTE_NONTEMPORAL);
    return bypasses && INS_IsMemoryWrite(instruction) ? NON_TEMPORAL : OTHER;
}

VOID on_instruction(UINT32 kind, ADDRINT address, ADDRINT pc, ADDRINT sp, ADDRINT bp) {
    char byte;
    // A flush that is about to fault must do so in the program, not in the tool.
    if (kind > CLWB || PIN_SafeCopy(&byte, reinterpret_cast<VOID *>(address), 1) == 1)
        probe_instruction(kind, address, pc, sp, bp);
}

VOID instrument(INS instruction, VOID *) {
    Kind kind = kind_of(instruction);
    if (kind == OTHER)
        return;
    IARGLIST address = IARGLIST_Alloc();
    if (kind <= CLWB)
        IARGLIST_AddArguments(address, IARG_MEMORYOP_EA, 0, IARG_END);
    else
        IARGLIST_AddArguments(address, IARG_ADDRINT, ADDRINT(0), IARG_END);
    INS_InsertCall(instruction, IPOINT_BEFORE, AFUNPTR(on_instruction), IARG_UINT32, UINT32(kind),
                   IARG_IARGLIST, address, IARG_INST_PTR, IARG_REG_VALUE, REG_STACK_PTR,
                   IARG_REG_VALUE, REG_GBP, IARG_END);
    IARGLIST_Free(address);
}

VOID before_syscall(THREADID, CONTEXT *context, SYSCALL_STANDARD standard, VOID *) {
    uint64_t arguments[4];
    for (UINT32 i = 0; i < 4; i++)
        arguments[i] = PIN_GetSyscallArgument(context, standard, i);
    probe_syscall(PIN_GetSyscallNumber(context, standard), arguments);
}

VOID after_syscall(THREADID, CONTEXT *, SYSCALL_STANDARD, VOID *) { probe_after_syscall(); }

} // namespace

int main(int argc, char **argv) {
    if (PIN_Init(argc, argv))
        return 2;
    probe_arena_id = arena.Value();
    INS_AddInstrumentFunction(instrument, nullptr);
    PIN_AddSyscallEntryFunction(before_syscall, nullptr);
    PIN_AddSyscallExitFunction(after_syscall, nullptr);
    PIN_StartProgram();
}
