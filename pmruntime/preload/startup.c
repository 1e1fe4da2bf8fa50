/* Reading the settings when a program starts, and saving before it ends. */
#include "preload.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/single_threaded.h>
#include <sysexits.h>
#include <unistd.h>

enum { SMALLEST_WINDOW = 16 << 10, BAD_SETTINGS = 2, FEWEST_SYNCS_JUDGED = 3 };
static const size_t LARGEST_WINDOW = (size_t)1 << 50;

struct process *process;
static pid_t first_pid;

/* Returns 0 unless the text is a number with an optional K, M, G or T. */
static size_t parse_size(const char *text) {
    static const char suffixes[] = "KMGT";
    char *end;
    size_t size = strtoull(text, &end, 10);
    const char *suffix = *end ? strchr(suffixes, toupper((unsigned char)*end)) : NULL;
    int shift = suffix ? 10 * (suffix - suffixes + 1) : 0;
    if (!isdigit((unsigned char)*text) || end[suffix != NULL] || size > LARGEST_WINDOW >> shift)
        return 0;
    return size << shift;
}

static _Noreturn void refuse(const char *reason, const char *detail) {
    say("%s%s", reason, detail);
    NEXT(_exit)(BAD_SETTINGS);
    __builtin_unreachable();
}

bool is_in_borrowed_memory(void) { return process && process->pid && process->pid != getpid(); }

int prepare_to_leave(void) {
    if (!process || !process->member || is_in_borrowed_memory())
        return 0;
    struct section section;
    lock_process(&section);
    process->leaving = gettid();
    pthread_mutex_unlock(&process->lock);
    save_member(process->member);
    leave_section(&section);
    return process->member->untold_error;
}

void cancel_leaving(void) {
    if (process && process->leaving == gettid()) {
        process->leaving = 0;
        pmri_announce(&family->progress);
    }
}

void judge_syncs(void) {
    size_t syncs = family->syncs, waited = smaller(family->waited_syncs, syncs);
    bool is_futile = syncs >= FEWEST_SYNCS_JUDGED && 10 * waited >= 9 * syncs && !family->notice;
    if ((family->matched && !is_futile) || atomic_exchange(&family->judged, true))
        return;
    if (!family->matched)
        say("no file that was synced or mapped matched, so nothing had a window");
    else
        say("the window saved almost no sync: %zu of %zu still waited for the disk. A file's first "
            "sync is real, and removing a file or syncing another completes the deferred ones, as "
            "with a rollback journal",
            waited, syncs);
}

static int final_status(int status) {
    int error = prepare_to_leave();
    if (error)
        show_failure();
    if (process && getpid() == first_pid && is_last_of_family())
        judge_syncs();
    return error && status == 0 ? EX_IOERR : status;
}

static void at_exit(int status, void *unused) {
    (void)unused;
    int final = final_status(status);
    if (final != status) {
        fflush(NULL);
        NEXT(_exit)(final);
    }
}

static void on_quick_exit(void) {
    if (final_status(0))
        NEXT(_exit)(EX_IOERR);
}

EXPORT void _exit(int status) {
    NEXT(_exit)(final_status(status));
    __builtin_unreachable();
}

EXPORT void _Exit(int status) { _exit(status); }

/* glibc's own ends the parent without passing through the wrapper above. */
EXPORT int daemon(int keep_folder, int keep_streams) {
    int error = prepare_to_leave();
    int result = error ? fail_with(error) : NEXT(daemon)(keep_folder, keep_streams);
    cancel_leaving();
    return result;
}

/* The pages that the parent had opened are not counted for the child. */
static void in_child(void) {
    if (process) {
        process->pid = getpid();
        process->survived_notice = family->has_survivor;
    }
    protect_pools();
}

EXPORT pid_t _Fork(void) {
    pid_t child = NEXT(_Fork)();
    if (child == 0)
        in_child();
    if (child == 0 && !__libc_single_threaded)
        assume_handler();
    return child;
}

static void start(void) {
    resolve_next_functions();
    const char *size = getenv("BENTO_WINDOW_SIZE"), *files = getenv("BENTO_WINDOW_FILES");
    if (!size || !files)
        refuse("set both BENTO_WINDOW_SIZE and BENTO_WINDOW_FILES", "");
    size_t window = parse_size(size);
    if (window < SMALLEST_WINDOW)
        refuse("BENTO_WINDOW_SIZE must be a size of at least 16K, such as 64M, and not ", size);
    if (!read_patterns(files))
        refuse("BENTO_WINDOW_FILES holds no pattern", "");
    if (access("/proc/thread-self/fd", F_OK) != 0)
        refuse("/proc must be mounted", "");
    struct process *state =
        NEXT(mmap)(NULL, sizeof *state, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (state == MAP_FAILED || madvise(state, sizeof *state, MADV_WIPEONFORK) != 0)
        refuse("cannot keep state apart from a child's: ", strerror(errno));
    int error = find_family(window);
    if (error) {
        say("%s keeps its real syncs, and its mappings have no window, since it cannot share "
            "memory with the command: %s",
            program_invocation_short_name, strerror(error));
        return;
    }
    first_pid = state->pid = getpid();
    state->survived_notice = family->has_survivor;
    pmri_mask_signal(SIG_UNBLOCK, SIGSEGV);
    process = state;
    for (const int *each = (int[]){SIGPWR, SIGTERM, SIGINT, SIGHUP, SIGQUIT, 0}; *each; each++)
        take_signal(*each);
    pthread_atfork(NULL, NULL, in_child);
    on_exit(at_exit, NULL);
    at_quick_exit(on_quick_exit);
}

/* Another library's constructor may map a pool before this one has run. */
__attribute__((constructor)) void start_library(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    int error = errno;
    pthread_once(&once, start);
    errno = error;
}
