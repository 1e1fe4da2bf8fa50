/* Turns an engine's records into the trace's events: files get their mappings here. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "recorder.h"
#include "syscall_table.h"
#include "table.h"

struct known_file {
    struct identity identity;
    char *path;
    uint32_t mapping; /* zero for what is no file on a disk */
    uint32_t pool;    /* the mapping of its stores, if it is PM */
    uint32_t pools_version;
};

uint32_t pools_version = 1;
static struct clocks { uint64_t ticks, nanoseconds; } at_start;

static struct clocks read_clocks(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (struct clocks){__builtin_ia32_rdtsc(), now.tv_sec * 1000000000ull + now.tv_nsec};
}

/* The command's own clock may be pinned, so engines count the processor's ticks. */
static uint64_t nanoseconds_in(uint64_t ticks) {
    struct clocks now = read_clocks();
    double rate = (double)(now.nanoseconds - at_start.nanoseconds) / (now.ticks - at_start.ticks);
    return (int64_t)ticks < 0 ? 0 : ticks * rate;
}

static struct identity identity_of(int descriptor) {
    struct stat status;
    return fstat(descriptor, &status) ? (struct identity){0}
                                      : (struct identity){status.st_dev, status.st_ino};
}

void start_notes(struct surroundings *surroundings) {
    at_start = read_clocks();
    surroundings->has_client = settings.has_client;
    surroundings->client_output = settings.client_output;
    fcntl(settings.client_output, F_SETFD, FD_CLOEXEC);
    struct identity none = {UINT64_MAX, 0};
    surroundings->errors = identity_of(STDERR_FILENO);
    surroundings->input = settings.has_client ? none : identity_of(STDIN_FILENO);
    surroundings->output = settings.has_client ? none : identity_of(STDOUT_FILENO);
}

static const uint64_t *ask_file(struct identity identity, bool is_new, const char *path) {
    struct {
        uint64_t words[3];
        char path[2 * MAX_PATH];
    } question;
    memcpy(question.words, WORDS(identity.device, identity.inode, is_new));
    memcpy(question.path, path, strlen(path));
    return ask(ASK_FILE, &question, sizeof question.words + strlen(path)).words;
}

static const struct known_file *know(const struct file_note *note, bool is_new) {
    static struct table files;
    uint64_t key = fold(note->file.device + 1, GOLDEN_RATIO) ^ note->file.inode;
    struct known_file *file;
    while ((file = table_obtain(&files, key, sizeof *file))->path &&
           !is_same(file->identity, note->file))
        key += GOLDEN_RATIO;
    if (!file->path || (!note->keeps_path && strcmp(file->path, note->text))) {
        free(file->path);
        *file = (struct known_file){note->file,
                                    .path = strcpy(allocate(strlen(note->text) + 1), note->text)};
    }
    if (is_new || file->pools_version != pools_version) {
        const uint64_t *found = ask_file(note->file, is_new, file->path);
        file->mapping = found[0], file->pool = found[1], file->pools_version = pools_version;
    }
    return file;
}

static void record_write(struct thread *thread, struct event event, const struct known_file *file,
                         const void *data) {
    if (file->pool) {
        event.kind = EVENT_STORE, event.flags = FLAG_KERNEL, event.mapping = file->pool;
        record_with_data(thread, event, data);
    } else if (file->mapping) {
        record_payload(data, event.size);
        record(thread, event);
    }
}

static void read_back(struct thread *thread, struct event event, const struct known_file *file,
                      const char *link, uint64_t size) {
    static char piece[MAX_STORE];
    int descriptor = open(link, O_RDONLY);
    if (descriptor < 0) /* /proc is closed for a process that has changed its user */
        descriptor = open(file->path, O_RDONLY | O_NONBLOCK);
    for (ssize_t got; size; event.offset += got, size -= got) {
        if ((got = pread(descriptor, piece, size < MAX_STORE ? size : MAX_STORE, event.offset)) <=
            0)
            break;
        event.size = got;
        record_write(thread, event, file, piece);
    }
    close(descriptor);
    if (size)
        record(thread, (struct event){EVENT_FILE_UNDESCRIBED, 0, event.site, event.mapping, 0,
                                      SYS_copy_file_range});
}

static void sync_pool(struct thread *thread, struct event event, uint32_t pool, uint64_t size) {
    event.kind = EVENT_MSYNC, event.flags = 0, event.mapping = pool;
    for (; size; event.offset += event.size, size -= event.size) {
        event.size = size < LONGEST_RANGE ? size : LONGEST_RANGE;
        record(thread, event);
    }
}

static void sync_all(struct thread *thread, struct event event) {
    record(thread, event);
    /* A mapping and a length for each pool on that file's file system. */
    struct answer pools = ask(ASK_POOLS, WORDS(event.mapping));
    for (size_t i = 0; i < pools.count; i += 2)
        sync_pool(thread, event, pools.words[i], pools.words[i + 1]);
}

static void take_note(struct thread *thread, struct event event, const struct file_note *note) {
    uint8_t kind = event.kind;
    bool is_new = kind == EVENT_FILE_CREATE || kind == EVENT_FOLDER_CREATE ||
                  kind == EVENT_NODE_CREATE || kind == EVENT_FILE_SYMLINK;
    const struct known_file *file = know(note, is_new);
    const char *rest = note->text + strlen(note->text) + 1;
    event.mapping = file->mapping;
    if (note->read_back)
        return read_back(thread, event, file, rest, note->read_back);
    if (kind == EVENT_FILE_WRITE)
        return record_write(thread, event, file, rest);
    if (kind == EVENT_FILE_SYNC && file->pool)
        sync_pool(thread, event, file->pool, event.size ? event.size : note->length);
    if (!file->mapping)
        return;
    if (kind == EVENT_FILE_RENAME || kind == EVENT_FILE_LINK || kind == EVENT_FILE_EXCHANGE ||
        kind == EVENT_FILE_SYMLINK)
        event.offset = ask_file((struct identity){0}, false, rest)[0];
    kind == EVENT_SYNC_ALL ? sync_all(thread, event) : record(thread, event);
}

static void tell_content(const struct record *content) {
    uint64_t head[] = {content->mapping, content->offset};
    tell_header(TELL_CONTENT, sizeof head + content->size);
    tell_part(head, sizeof head);
    tell_part(content + 1, content->size);
}

static void tell_withheld(uint64_t number) {
    static bool told[SYSCALLS + 1];
    bool *is_told = &told[describe_syscall(number) - syscall_table];
    if (!*is_told)
        tell(TELL_WITHHELD, WORDS(number));
    *is_told = true;
}

void take_record(struct thread *thread, const struct record *next, uint32_t site) {
    static uint64_t input_bytes, output_bytes;
    struct event event = {next->kind, next->flags, site, next->mapping, next->size, next->offset};
    if (event.kind <= EVENT_CLWB)
        return record_hashed_flush(thread, event, *(const uint64_t *)(next + 1));
    switch (event.kind) {
    case EVENT_STORE:
        return record_with_data(thread, event, next + 1);
    case EVENT_INPUT:
        event.offset = input_bytes += event.size;
        break;
    case EVENT_OUTPUT:
        event.offset = output_bytes += event.size;
        break;
    case EVENT_SEND:
        record_payload(next + 1, event.size);
        break;
    case EVENT_SYNC_TIME:
        event.offset = nanoseconds_in(event.offset);
        break;
    case EVENT_FILE_CREATE ... EVENT_SYNC_ALL:
        if (next->words * 8 > sizeof *next)
            return take_note(thread, event, (const void *)(next + 1));
        if (event.kind == EVENT_SYNC_ALL)
            return sync_all(thread, event);
        break;
    case RECORD_CONTENT:
        return tell_content(next);
    case RECORD_LOSS:
        return record_loss(event.offset);
    case RECORD_THREAD:
        return (void)announce_thread(thread);
    case RECORD_WITHHELD:
        return tell_withheld(event.offset);
    }
    record(thread, event);
}
