// An Intel Pin tool that logs flushes and fences as text, for bento/running/tracers/pin.py.
// It uses only Pin's own C library, and makes no system call itself.
#include <cstdio>
#include <string>

#include "pin.H"

namespace {

// As in analysis/recorder/events.h.
enum Kind { CLFLUSH, CLFLUSHOPT, CLWB, SFENCE, MFENCE, NON_TEMPORAL, OTHER };
enum { FLAG_NON_TEMPORAL = 2, LINE_WORDS = 8, MAX_FRAMES = 41 };

KNOB<std::string> log_name(KNOB_MODE_WRITEONCE, "pintool", "log", "bento", "where to write");
FILE *log_file;
bool maps_may_differ = true, has_streamed[PIN_MAX_THREADS];

void open_log() {
    log_file = fopen((log_name.Value() + "." + decstr(PIN_GetPid())).c_str(), "a");
    maps_may_differ = true;
}

void log_maps() {
    FILE *maps = fopen("/proc/self/maps", "r");
    fputs("maps\n", log_file);
    for (char line[8192]; maps && fgets(line, sizeof line, maps);)
        fprintf(log_file, "map %s", line);
    if (maps)
        fclose(maps);
    maps_may_differ = false;
}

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

VOID on_stream(THREADID thread) { has_streamed[thread] = true; }

VOID on_site(THREADID thread, UINT32 kind, ADDRINT address, const CONTEXT *context) {
    UINT64 words[LINE_WORDS] = {}, hash = 0;
    // A flush that is about to fault must do so in the program, not in the tool.
    if (kind <= CLWB && !PIN_SafeCopy(words, reinterpret_cast<VOID *>(address & -64), sizeof words))
        return;
    for (UINT64 word : words)
        hash = (hash ^ word ^ hash >> 29) * 0x9e3779b97f4a7c15;
    bool follows_stream = kind > CLWB && has_streamed[thread];
    has_streamed[thread] &= kind <= CLWB;
    void *frames[MAX_FRAMES];
    PIN_LockClient();
    int count = PIN_Backtrace(context, frames, MAX_FRAMES);
    if (maps_may_differ)
        log_maps();
    fprintf(log_file, "event %x %x %x %lx %lx", PIN_GetTid(), kind,
            follows_stream ? FLAG_NON_TEMPORAL : 0, address, hash);
    for (int i = 0; i < count; i++)
        fprintf(log_file, " %lx", reinterpret_cast<ADDRINT>(frames[i]));
    fputc('\n', log_file);
    fflush(log_file); // so that a crash loses nothing
    PIN_UnlockClient();
}

VOID instrument(INS instruction, VOID *) {
    Kind kind = kind_of(instruction);
    if (kind == NON_TEMPORAL)
        INS_InsertCall(instruction, IPOINT_BEFORE, AFUNPTR(on_stream), IARG_THREAD_ID, IARG_END);
    if (kind >= NON_TEMPORAL)
        return;
    IARGLIST address = IARGLIST_Alloc();
    if (kind <= CLWB)
        IARGLIST_AddArguments(address, IARG_MEMORYOP_EA, 0, IARG_END);
    else
        IARGLIST_AddArguments(address, IARG_ADDRINT, ADDRINT(0), IARG_END);
    INS_InsertCall(instruction, IPOINT_BEFORE, AFUNPTR(on_site), IARG_THREAD_ID, IARG_UINT32,
                   UINT32(kind), IARG_IARGLIST, address, IARG_CONST_CONTEXT, IARG_END);
    IARGLIST_Free(address);
}

VOID after_syscall(THREADID, CONTEXT *, SYSCALL_STANDARD, VOID *) { maps_may_differ = true; }

VOID in_child(THREADID, const CONTEXT *, VOID *) { open_log(); }

} // namespace

int main(int argc, char **argv) {
    if (PIN_Init(argc, argv))
        return 2;
    open_log();
    INS_AddInstrumentFunction(instrument, nullptr);
    PIN_AddSyscallExitFunction(after_syscall, nullptr);
    PIN_AddForkFunction(FPOINT_AFTER_IN_CHILD, in_child, nullptr);
    PIN_StartProgram();
}
