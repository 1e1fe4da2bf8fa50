/* The ways to append to a log that Intel's write-ahead logging study compares, and pmruntime's. */
#include "measure.h"

#include <fcntl.h>
#include <libpmem.h>
#include <libpmemblk.h>
#include <libpmemlog.h>
#include <libpmemobj.h>
#include <unistd.h>

static int file;
static PMEMblkpool *blocks;
static PMEMlogpool *pmdk_log;
static PMEMobjpool *objects;
static pmr_log *runtime_log;

static struct watermarked {
    _Alignas(256) uint64_t watermark;
    _Alignas(256) char entries[];
} * watermarked;

static void append_to_file(const void *entry, size_t length, size_t index) {
    require(pwrite(file, entry, length, index * length) == (ssize_t)length, "write");
    require(fdatasync(file) == 0, "fdatasync");
}

static append_function *open_empty(const char *path, size_t length, size_t count) {
    (void)length, (void)count;
    require((file = open(path, O_CREAT | O_EXCL | O_WRONLY, 0600)) >= 0, path);
    return append_to_file;
}

static append_function *open_fallocated(const char *path, size_t length, size_t count) {
    open_empty(path, length, count);
    require((errno = posix_fallocate(file, 0, length * count)) == 0 && fsync(file) == 0, path);
    return append_to_file;
}

static append_function *open_prefilled(const char *path, size_t length, size_t count) {
    static const char block[4096] = {1};
    open_empty(path, length, count);
    for (size_t filled = 0; filled < length * count; filled += sizeof block)
        require(write(file, block, sizeof block) == sizeof block, path);
    require(fsync(file) == 0, path);
    return append_to_file;
}

static void append_block(const void *entry, size_t length, size_t index) {
    (void)length;
    require(pmemblk_write(blocks, entry, index) == 0, "pmemblk_write");
}

static append_function *open_pmemblk(const char *path, size_t length, size_t count) {
    /* Each block takes whole sectors and a map entry, and there are 256 spare ones. */
    size_t size = PMEMBLK_MIN_POOL + (count + 256) * (length + PMEMBLK_MIN_BLK + 8);
    require((blocks = pmemblk_create(path, length, size, 0600)), path);
    return append_block;
}

static void append_pmemlog(const void *entry, size_t length, size_t index) {
    (void)index;
    require(pmemlog_append(pmdk_log, entry, length) == 0, "pmemlog_append");
}

static append_function *open_pmemlog(const char *path, size_t length, size_t count) {
    require((pmdk_log = pmemlog_create(path, PMEMLOG_MIN_POOL + length * count, 0600)), path);
    return append_pmemlog;
}

static void append_pmem(const void *entry, size_t length, size_t index) {
    pmem_memcpy(watermarked->entries + index * length, entry, length, PMEM_F_MEM_NONTEMPORAL);
    watermarked->watermark = (index + 1) * length;
    pmem_persist(&watermarked->watermark, sizeof watermarked->watermark);
}

static append_function *open_pmem(const char *path, size_t length, size_t count) {
    size_t size = sizeof *watermarked + length * count;
    watermarked = pmem_map_file(path, size, PMEM_FILE_CREATE | PMEM_FILE_EXCL, 0600, NULL, NULL);
    require(watermarked, path);
    pmem_memset_persist(watermarked, 0, size);
    return append_pmem;
}

static void append_pmemobj(const void *entry, size_t length, size_t index) {
    pmemobj_memcpy(objects, watermarked->entries + index * length, entry, length,
                   PMEMOBJ_F_MEM_NONTEMPORAL);
    watermarked->watermark = (index + 1) * length;
    pmemobj_persist(objects, &watermarked->watermark, sizeof watermarked->watermark);
}

static append_function *open_pmemobj(const char *path, size_t length, size_t count) {
    const size_t alignment = _Alignof(struct watermarked);
    size_t size = sizeof *watermarked + length * count + alignment;
    require((objects = pmemobj_create(path, "wal", 2 * PMEMOBJ_MIN_POOL + size, 0600)), path);
    char *root = pmemobj_direct(pmemobj_root(objects, size));
    require(root, "pmemobj_root");
    watermarked = (struct watermarked *)(root + -(uintptr_t)root % alignment);
    return append_pmemobj;
}

static void append_runtime(const void *entry, size_t length, size_t index) {
    (void)index;
    check(pmr_log_append(runtime_log, entry, length));
}

static append_function *open_runtime(char *method, const char *path, size_t length, size_t count) {
    const char *kind = strsep(&method, "-");
    pmr_log_config config = log_named(kind, method ? method : "padded");
    size_t size = pmr_log_region_size(&config, count, length);
    pmr_pool *pool = new_pool(path, size);
    /* As with the prefilled file, a first write would otherwise also update the file's extents. */
    if (!pmr_pool_is_pm(pool))
        check(pmr_pool_persist(pool, memset(pmr_pool_data(pool), 0, size), size));
    check(pmr_log_create(pool, 0, size, &config, &runtime_log));
    return append_runtime;
}

append_function *open_appender(char *method, const char *path, size_t length, size_t count) {
    static const struct {
        const char *name;
        append_function *(*open)(const char *path, size_t length, size_t count);
    } methods[] = {
        {"empty", open_empty},         {"fallocated", open_fallocated},
        {"prefilled", open_prefilled}, {"libpmemblk", open_pmemblk},
        {"libpmemlog", open_pmemlog},  {"libpmem", open_pmem},
        {"libpmemobj", open_pmemobj},
    };
    for (size_t index = 0; index < sizeof methods / sizeof *methods; index++)
        if (strcmp(method, methods[index].name) == 0)
            return methods[index].open(path, length, count);
    return open_runtime(method, path, length, count);
}
