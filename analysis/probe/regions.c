/* The program's address space, followed through the system calls that change it. */
#include <fcntl.h>
#include <sys/shm.h>
#include <sys/stat.h>

#include "probe.h"

enum { MAX_REGIONS = 1 << 19, PROTECTIONS = PROT_READ | PROT_WRITE | PROT_EXEC };

uint8_t *pm_granules;
uint32_t regions_version; /* odd while the regions change */
bool has_pm;

/* From the highest address down, the order in which the kernel hands memory out. */
static struct region *regions;
static size_t count;

void start_regions(void) {
    regions = reserve(MAX_REGIONS * sizeof *regions, PROT_READ | PROT_WRITE, 0);
    has_pm = arena->all_is_pm;
}

static void count_change(void) { __atomic_fetch_add(&regions_version, 1, __ATOMIC_SEQ_CST); }

/* The index of the highest region that starts at or below the address. */
static size_t index_below(uint64_t address) {
    size_t low = 0;
    for (size_t high = count; low < high;) {
        size_t middle = (low + high) / 2;
        if (regions[middle].start > address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

struct region *region_at(uint64_t address) {
    size_t index = index_below(address);
    return index < count && address < regions[index].end ? &regions[index] : NULL;
}

static void splice_regions(size_t index, size_t removed, size_t added) {
    if (count + added > MAX_REGIONS)
        refuse("the program has too many mappings");
    memmove(&regions[index + added], &regions[index + removed],
            (count - index - removed) * sizeof *regions);
    count += added - removed;
}

static void split_at(uint64_t address) {
    struct region *upper = region_at(address);
    if (!upper || upper->start == address)
        return;
    splice_regions(upper - regions, 0, 1);
    upper[0].start = upper[1].end = address;
}

static void join_at(uint64_t address) {
    struct region *upper = region_at(address), *lower = region_at(address - 1);
    if (!upper || !lower || upper == lower || upper->file != lower->file ||
        upper->protection != lower->protection || upper->is_shared || lower->is_shared ||
        (upper->file && upper->origin != lower->origin))
        return;
    upper->start = lower->start;
    upper->is_translated |= lower->is_translated;
    upper->mapping = upper->is_pm = 0;
    splice_regions(lower - regions, 1, 0);
}

/* Splits regions at both ends, drops their translations, and returns the index of the highest. */
static size_t isolate(uint64_t start, uint64_t end, size_t *inside) {
    split_at(start);
    split_at(end);
    size_t first = index_below(end - 1), index = first;
    for (; index < count && regions[index].start >= start; index++) {
        struct region *region = &regions[index];
        if (region->is_translated)
            forget_translations(region->start, region->end);
        if (region->is_translated && region->file && region->file->identity.inode)
            forget_paths();
        region->is_translated = false;
    }
    *inside = index - first;
    return first;
}

static void remove_regions(uint64_t start, uint64_t end) {
    size_t inside;
    if (start >= end)
        return;
    count_change();
    size_t first = isolate(start, end, &inside);
    splice_regions(first, inside, 0);
    count_change();
}

void add_region(struct region region) {
    size_t inside;
    if (region.start >= region.end)
        return;
    count_change();
    size_t first = isolate(region.start, region.end, &inside);
    splice_regions(first, inside, 1);
    regions[first] = region;
    join_at(region.start);
    join_at(region.end);
    count_change();
}

static struct file *new_file(struct identity identity, const char *path) {
    struct file *file = allocate(sizeof *file + strlen(path) + 1);
    file->identity = identity;
    append_text(file->path, path);
    return file;
}

const struct file *name_memory(const char *name) { return new_file((struct identity){0}, name); }

/* A loader maps a file's first page wherever there is room, and the rest at fixed places. */
static const struct file *mapped_file(int descriptor, const struct region *region, bool is_fixed) {
    static struct table latest;
    struct stat status;
    char path[MAX_PATH];
    if (KERNEL(SYS_fstat, descriptor, &status))
        return NULL;
    descriptor_path(path, 0, descriptor);
    uint64_t key = (fold(status.st_dev, GOLDEN_RATIO) ^ status.st_ino << 1) | 1;
    struct file **known = (struct file **)table_place(&latest, key);
    bool is_first_page = region->origin == region->start && !is_fixed && !region->is_shared;
    if (!*known || (is_first_page && (*known)->base != region->start) ||
        memcmp((*known)->path, path, strlen(path) + 1)) {
        *known = new_file((struct identity){status.st_dev, status.st_ino}, path);
        (*known)->base = region->origin;
        (*known)->has_path = true;
    }
    return *known;
}

static void mark_granules(const struct region *region) {
    /* A store that starts just below PM may reach into it. */
    uint64_t granule = (region->start - PAGE_BYTES) >> GRANULE_SHIFT;
    for (; pm_granules && granule <= (region->end - 1) >> GRANULE_SHIFT; granule++)
        pm_granules[granule % GRANULES] = has_pm = true;
}

/* Asks bento for the region's place in the trace. `descriptor` is its file's, or negative. */
static void name_region(struct context *context, struct region *region, int descriptor) {
    const struct file *file = region->file;
    bool may_be_pool = arena->records_stores && region->is_shared && file && file->has_path;
    int opened = may_be_pool && descriptor < 0 ? KERNEL(SYS_open, file->path, O_RDONLY) : -1;
    if (may_be_pool && (descriptor >= 0 || opened >= 0))
        send_descriptor(context, descriptor < 0 ? opened : descriptor);
    if (opened >= 0)
        KERNEL(SYS_close, opened);
    uint64_t *words = context->memory->words;
    words[0] = region->start;
    words[1] = region->end;
    words[2] = region->protection;
    words[3] = region->is_shared;
    words[4] = file && file->identity.inode ? region->start - region->origin : 0;
    words[5] = file ? file->identity.device : 0;
    words[6] = file ? file->identity.inode : 0;
    words[7] = may_be_pool && (descriptor >= 0 || opened >= 0);
    append_text(context->memory->text, file ? file->path : "");
    request(context, NEED_REGION);
    count_change();
    region->mapping = words[0];
    region->is_pm = words[1];
    if (region->is_pm)
        mark_granules(region);
    count_change();
}

/* A pool's first contents must be read before the program can store to it. */
static void name_if_pool(struct context *context, struct region *region, int descriptor) {
    int uses = arena->records_loads ? PROT_READ | PROT_WRITE : PROT_WRITE;
    if (region->is_shared && region->protection & uses && !region->is_pm)
        name_region(context, region, descriptor);
    else if (region->is_pm)
        mark_granules(region);
}

static uint64_t end_of(uint64_t start, uint64_t size) {
    return (start + size + PAGE_BYTES - 1) & -PAGE_BYTES;
}

/* The probe reads code in order to translate it. */
static void keep_code_readable(struct call *call) {
    if (call->arguments[2] & PROT_EXEC)
        call->arguments[2] |= PROT_READ;
}

long map_memory(struct context *context, struct call call) {
    keep_code_readable(&call);
    const uint64_t *arguments = call.arguments, flags = arguments[3];
    long start = call_for_program(&call);
    if (is_error(start))
        return start;
    struct region region = {.start = start,
                            .end = end_of(start, arguments[1]),
                            .origin = start - arguments[5],
                            .protection = arguments[2] & PROTECTIONS,
                            .is_shared = flags & MAP_SHARED};
    if (!(flags & MAP_ANONYMOUS))
        region.file = mapped_file(arguments[4], &region, flags & MAP_FIXED);
    else if (region.is_shared)
        region.file = new_file((struct identity){context->ring->pid, start}, "/dev/zero");
    add_region(region);
    if (!(flags & MAP_ANONYMOUS))
        name_if_pool(context, region_at(start), arguments[4]);
    return start;
}

static void protect(struct context *context, uint64_t start, uint64_t end, uint64_t protection) {
    size_t inside;
    if (protection & PROT_GROWSDOWN && region_at(start))
        start = region_at(start)->start;
    if (start >= end)
        return;
    count_change();
    size_t first = isolate(start, end, &inside);
    for (size_t i = first; i < first + inside; i++) {
        regions[i].protection = protection & PROTECTIONS;
        regions[i].mapping = regions[i].is_pm ? regions[i].mapping : 0;
    }
    count_change();
    for (size_t i = first; i < first + inside; i++)
        name_if_pool(context, &regions[i], -1);
    count_change();
    join_at(start);
    join_at(end);
    count_change();
}

static void remap(struct context *context, const uint64_t *arguments, uint64_t start) {
    const struct region *old = region_at(arguments[0]);
    if (!old)
        return;
    struct region moved = {.start = start,
                           .end = end_of(start, arguments[2]),
                           .file = old->file,
                           .origin = old->origin + start - arguments[0],
                           .protection = old->protection,
                           .is_shared = old->is_shared};
    if (!(arguments[3] & MREMAP_DONTUNMAP))
        remove_regions(arguments[0], end_of(arguments[0], arguments[1]));
    add_region(moved);
    name_if_pool(context, region_at(start), -1);
}

static void move_break(uint64_t address) {
    static const struct file *heap;
    static uint64_t end;
    uint64_t old = heap ? end : address & -PAGE_BYTES;
    heap = heap ? heap : name_memory("[heap]");
    end = end_of(address, 0);
    remove_regions(end, old);
    add_region((struct region){old, end, heap, .protection = PROT_READ | PROT_WRITE});
}

static void attach_segment(const uint64_t *arguments, uint64_t start) {
    struct shmid_ds segment;
    if (KERNEL(SYS_shmctl, arguments[0], IPC_STAT, &segment))
        return;
    int protection = PROT_READ | (arguments[2] & SHM_RDONLY ? 0 : PROT_WRITE) |
                     (arguments[2] & SHM_EXEC ? PROT_EXEC : 0);
    const struct file *file = new_file((struct identity){0, arguments[0] + 1}, "/SYSV");
    add_region((struct region){start, end_of(start, segment.shm_segsz), file, start,
                               .protection = protection, .is_shared = true});
}

static void follow(struct context *context, const struct call *call, uint64_t result) {
    const uint64_t *arguments = call->arguments, start = arguments[0];
    if (call->number == SYS_munmap)
        remove_regions(start, end_of(start, arguments[1]));
    else if (call->number == SYS_mremap)
        remap(context, arguments, result);
    else if (call->number == SYS_brk)
        move_break(result);
    else if (call->number == SYS_shmat)
        attach_segment(arguments, result);
    else if (call->number == SYS_shmdt)
        remove_regions(start, region_at(start) ? region_at(start)->end : start);
    else
        protect(context, start, end_of(start, arguments[1]), arguments[2]);
}

long change_memory(struct context *context, const struct call *asked) {
    struct call call = *asked;
    if (call.number == SYS_mprotect || call.number == SYS_pkey_mprotect)
        keep_code_readable(&call);
    lock_probe();
    long result = call.number == SYS_mmap ? map_memory(context, call) : call_for_program(&call);
    if (call.number != SYS_mmap && !is_error(result))
        follow(context, &call, result);
    unlock_probe();
    return result;
}

bool is_new_page(uint64_t key) {
    static struct table kept;
    lock_probe();
    void **place = table_place(&kept, key), *before = *place;
    *place = &kept;
    unlock_probe();
    return !before;
}

/* After a fork: private memory has a mapping for each process. */
void forget_private_mappings(void) {
    count_change();
    for (size_t i = 0; i < count; i++)
        if (!regions[i].is_shared && regions[i].mapping)
            regions[i].mapping = 0;
    count_change();
}

/* The lock is avoided, since taking it would wait for the thread's flushes. */
const struct region *look_up_region(struct context *context, uint64_t address, bool is_named) {
    struct region found;
    uint32_t version;
    for (unsigned attempts = 1;; back_off(attempts++)) {
        version = __atomic_load_n(&regions_version, __ATOMIC_ACQUIRE);
        const struct region *region = region_at(address);
        found = region ? *region : (struct region){0};
        __atomic_thread_fence(__ATOMIC_ACQUIRE);
        if (version % 2 || version != __atomic_load_n(&regions_version, __ATOMIC_RELAXED))
            continue;
        if (!region)
            return NULL;
        if (found.mapping || !is_named)
            break;
        lock_probe();
        struct region *unnamed = region_at(address);
        if (unnamed && !unnamed->mapping)
            name_region(context, unnamed, -1);
        unlock_probe();
    }
    if (context->regions_version != version) {
        memset(context->cached, 0, sizeof context->cached);
        context->stack_start = context->stack_end = 0;
        context->regions_version = version;
    }
    struct region *copy = &context->cached[context->next_cached++ % CACHED_REGIONS];
    *copy = found;
    return copy;
}

uint64_t next_pm(struct context *context, uint64_t start, uint64_t end) {
    while (start < end) {
        uint64_t next = (start | ((1 << GRANULE_SHIFT) - 1)) + 1;
        if (arena->all_is_pm || pm_granules[(start >> GRANULE_SHIFT) % GRANULES]) {
            const struct region *region = region_of(context, start, arena->all_is_pm);
            if (region && region->is_pm)
                return start;
            next = region ? region->end : (start | (PAGE_BYTES - 1)) + 1;
        }
        /* What lies beyond a hole is never reached. */
        if (next < start || (end - start > 1 << 30 && !region_of(context, start, false)))
            break;
        start = next;
    }
    return end;
}
