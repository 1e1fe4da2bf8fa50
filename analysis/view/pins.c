/* Making runs repeat: the same randomness, clocks and process ids in each.
 * A command that would notice a pin is stopped, and bento runs it again without that one. */
#include <dlfcn.h>
#include <elf.h>
#include <linux/futex.h>
#include <sys/auxv.h>
#include <sys/time.h>
#include <time.h>

#include "view.h"

enum { BILLION = 1000000000, TICK_NANOSECONDS = 100000, MAX_WAITS = 256, BLOCK_WORDS = 512 };

bool is_pinned(enum pin pin) { return view.pins & pin && caller.tid != view.tracer; }

/* SplitMix64, by Steele, Lea and Flood. */
static void fill(uint64_t *state, uint64_t *words, size_t count) {
    for (size_t i = 0; i < count; i++) {
        uint64_t word = *state += 0x9e3779b97f4a7c15;
        word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9;
        word = (word ^ word >> 27) * 0x94d049bb133111eb;
        words[i] = word ^ word >> 31;
    }
}

static uint64_t randomness;

static long write_randomness(uint64_t address, size_t size) {
    uint64_t words[BLOCK_WORDS];
    for (size_t done = 0, part; done < size; done += part) {
        part = size - done < sizeof words ? size - done : sizeof words;
        fill(&randomness, words, (part + 7) / 8);
        if (write_memory(address + done, words, part))
            return -EFAULT;
    }
    return size;
}

long handle_getrandom(void) {
    return is_pinned(PIN_RANDOM)
               ? write_randomness(caller.call.arguments[0], caller.call.arguments[1])
               : RUN_IN_KERNEL;
}

struct stream {
    uint64_t state;
    int pipe;
};

static bool feed_block(struct stream *stream) {
    uint64_t words[BLOCK_WORDS];
    fill(&stream->state, words, BLOCK_WORDS);
    return write(stream->pipe, words, sizeof words) > 0;
}

static void *feed(void *stream) {
    while (feed_block(stream))
        continue;
    close(((struct stream *)stream)->pipe);
    free(stream);
    return NULL;
}

int open_pinned_randomness(void) {
    int ends[2];
    if (pipe(ends))
        return -1;
    struct stream *stream = resize(NULL, sizeof *stream);
    stream->pipe = ends[1];
    fill(&randomness, &stream->state, 1);
    /* Full from the start, so that a read is not cut short. */
    for (int room = fcntl(ends[1], F_GETPIPE_SZ); room > 0; room -= 8 * BLOCK_WORDS)
        feed_block(stream);
    start_thread(feed, stream);
    return ends[0];
}

/* The vDSO reads the clock with no system call. It is the same code in every process. */
static void bypass_vdso(uint64_t base) {
    static const struct {
        const char *name;
        unsigned char number;
    } functions[] = {{"__vdso_clock_gettime", SYS_clock_gettime},
                     {"__vdso_gettimeofday", SYS_gettimeofday},
                     {"__vdso_time", SYS_time}};
    void *own = dlopen("linux-vdso.so.1", RTLD_LAZY | RTLD_NOLOAD);
    for (size_t i = 0; i < COUNT(functions); i++) {
        /* mov eax, number; syscall; ret */
        const unsigned char code[] = {0xb8, functions[i].number, 0, 0, 0, 0x0f, 0x05, 0xc3};
        uint64_t function = own ? (uint64_t)dlsym(own, functions[i].name) : 0;
        if (!function ||
            write_memory(base + function - getauxval(AT_SYSINFO_EHDR), code, sizeof code))
            abandon_pin("time");
    }
}

/* Every C library sets its thread pointer before it takes its stack canary from AT_RANDOM. */
long handle_program_start(void) {
    static pid_t pinned_pids;
    if (caller_pid() == view.tracer || caller_pid() != caller.tid)
        return RUN_IN_KERNEL;
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/auxv", caller_pid());
    int file = open(path, O_RDONLY);
    for (Elf64_auxv_t entry; read(file, &entry, sizeof entry) == sizeof entry;) {
        if (entry.a_type == AT_RANDOM && is_pinned(PIN_RANDOM))
            write_randomness(entry.a_un.a_val, 16);
        if (entry.a_type == AT_SYSINFO_EHDR && is_pinned(PIN_TIME))
            bypass_vdso(entry.a_un.a_val);
    }
    close(file);
    struct process *process = record_process(caller_pid());
    if (!process->pinned_pid)
        process->pinned_pid = FIRST_PINNED_PID + pinned_pids++;
    return RUN_IN_KERNEL;
}

/* A forked child keeps its real id, which its parent knows it by. */
long handle_getpid(void) {
    const struct process *process = find_process(caller_pid());
    return process && process->pinned_pid ? process->pinned_pid : RUN_IN_KERNEL;
}

long handle_use_of_pid(void) {
    if (caller.call.number == SYS_fcntl && caller.call.arguments[1] != F_SETOWN)
        return RUN_IN_KERNEL;
    abandon_pin("pid");
}

/* The pinned clock moves by a tick at each reading, and by each wait that has run its course. */
static int64_t elapsed;
static struct wait {
    pid_t tid;
    int64_t real_end, pinned_end;
} waits[MAX_WAITS];

static int64_t real_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * BILLION + now.tv_nsec;
}

/* The caller's own wait is over, whether or not it ran its course. */
static void settle_waits(void) {
    int64_t now = real_now();
    for (struct wait *wait = waits; wait < waits + MAX_WAITS; wait++) {
        bool has_run = wait->tid && now >= wait->real_end;
        if (has_run && wait->pinned_end > elapsed)
            elapsed = wait->pinned_end;
        if (has_run || wait->tid == caller.tid)
            wait->tid = 0;
    }
}

long handle_clock(void) {
    const uint64_t *arguments = caller.call.arguments;
    clockid_t clock =
        caller.call.number == SYS_clock_gettime ? (clockid_t)arguments[0] : CLOCK_REALTIME;
    if (!is_pinned(PIN_TIME) || clock < 0 || clock > CLOCK_TAI)
        return RUN_IN_KERNEL;
    settle_waits();
    int64_t now = elapsed += TICK_NANOSECONDS;
    if (clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE ||
        clock == CLOCK_REALTIME_ALARM || clock == CLOCK_TAI)
        now += view.real_time;
    else if (clock != CLOCK_PROCESS_CPUTIME_ID && clock != CLOCK_THREAD_CPUTIME_ID)
        now += view.monotonic_time;
    struct timespec fine = {now / BILLION, now % BILLION};
    struct timeval coarse = {fine.tv_sec, fine.tv_nsec / 1000};
    if (caller.call.number == SYS_clock_gettime)
        return write_memory(arguments[1], &fine, sizeof fine);
    if (caller.call.number == SYS_time)
        return arguments[0] && write_memory(arguments[0], &fine.tv_sec, sizeof fine.tv_sec)
                   ? -EFAULT
                   : fine.tv_sec;
    if (arguments[1] && write_memory(arguments[1], &(struct timezone){0}, sizeof(struct timezone)))
        return -EFAULT;
    return arguments[0] ? write_memory(arguments[0], &coarse, sizeof coarse) : 0;
}

static int64_t read_duration(uint64_t address, int64_t unit) {
    int64_t parts[2];
    if (read_memory(address, parts, sizeof parts) || (uint64_t)parts[0] > INT_MAX ||
        (uint64_t)parts[1] > BILLION)
        return 0;
    return parts[0] * BILLION + parts[1] * unit;
}

/* A deadline is by the pinned clock, but the kernel would hold it against the real one. */
static int64_t duration_of_wait(const uint64_t *arguments) {
    int operation = arguments[1] & FUTEX_CMD_MASK;
    switch (caller.call.number) {
    case SYS_nanosleep:
        return read_duration(arguments[0], 1);
    case SYS_clock_nanosleep:
        if (arguments[1] & TIMER_ABSTIME)
            abandon_pin("time");
        return read_duration(arguments[2], 1);
    case SYS_futex:
        if (operation == FUTEX_WAIT_BITSET || operation == FUTEX_LOCK_PI ||
            operation == FUTEX_WAIT_REQUEUE_PI)
            abandon_pin("time");
        return operation == FUTEX_WAIT ? read_duration(arguments[3], 1) : 0;
    }
    if (HAS_ARGUMENT(MILLISECONDS))
        return (int)ARGUMENT(MILLISECONDS) * 1000000L;
    return read_duration(ARGUMENT(TIMEOUT), caller.call.number == SYS_select ? 1000 : 1);
}

long handle_wait(void) {
    int64_t duration = is_pinned(PIN_TIME) ? duration_of_wait(caller.call.arguments) : 0;
    if (!duration)
        return RUN_IN_KERNEL;
    settle_waits();
    for (struct wait *wait = waits; wait < waits + MAX_WAITS; wait++)
        if (!wait->tid) {
            *wait = (struct wait){caller.tid, real_now() + duration, elapsed + duration};
            return RUN_IN_KERNEL;
        }
    abandon_pin("time");
}

long handle_timer(void) {
    if (is_pinned(PIN_TIME))
        abandon_pin("time");
    return RUN_IN_KERNEL;
}
