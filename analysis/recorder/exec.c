#include "exec.h"

#include <elf.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "arena.h"
#include "kernel.h"
#include "text.h"

enum { HEAD_BYTES = 256, MAX_SCRIPTS = 5 };

static bool is_blank(char character) { return character == ' ' || character == '\t'; }

/* Splits a script's first line as the kernel does, and puts its words before the arguments. */
static const char *take_interpreter(char head[HEAD_BYTES], struct exec *exec) {
    char *end = head + 2, *name = head + 2;
    while (*end && *end != '\n')
        end++;
    while (is_blank(end[-1]))
        end--;
    *end = 0;
    while (is_blank(*name))
        name++;
    char *argument = name;
    while (*argument && !is_blank(*argument))
        argument++;
    while (is_blank(*argument))
        *argument++ = 0;
    exec->arguments[0] = (char *)exec->path;
    if (*argument)
        *--exec->arguments = argument;
    *--exec->arguments = name;
    return name;
}

static long open_program(const struct exec *exec) {
    char link[32];
    const char *path = exec->path;
    int no_follow = exec->flags & AT_SYMLINK_NOFOLLOW;
    if (!*path && exec->flags & AT_EMPTY_PATH)
        append_number(append_text(link, "/proc/self/fd/"), exec->folder), path = link;
    struct stat status;
    long error = KERNEL(SYS_newfstatat, exec->folder, path, &status, no_follow);
    if (error || !S_ISREG(status.st_mode))
        return error ? error : S_ISLNK(status.st_mode) ? -ELOOP : -EACCES;
    if ((error = KERNEL(SYS_faccessat, exec->folder, path, X_OK)))
        return error;
    bool changes_user = status.st_mode & S_ISUID && status.st_uid != KERNEL(SYS_geteuid);
    bool changes_group = status.st_mode & S_ISGID && status.st_gid != KERNEL(SYS_getegid);
    long file =
        changes_user || changes_group ? -1 : KERNEL(SYS_openat, exec->folder, path, O_RDONLY);
    /* Above the standard streams, which the program may have closed. */
    long moved = is_error(file) ? file : KERNEL(SYS_fcntl, file, F_DUPFD, 3);
    if (!is_error(file))
        KERNEL(SYS_close, file);
    return is_error(moved) ? EXEC_NOT_FOLLOWED : moved;
}

/* The kernel would find this out before it gave up the caller. */
static long check_interpreter(int file, const Elf64_Ehdr *header) {
    for (size_t i = 0; i < header->e_phnum; i++) {
        Elf64_Phdr segment = {0};
        char path[MAX_PATH] = "";
        KERNEL(SYS_pread64, file, &segment, sizeof segment, header->e_phoff + i * sizeof segment);
        if (segment.p_type == PT_INTERP && segment.p_filesz < sizeof path) {
            KERNEL(SYS_pread64, file, path, segment.p_filesz, segment.p_offset);
            return KERNEL(SYS_access, path, X_OK);
        }
    }
    return 0;
}

static long start_probe_on(int file, const struct exec *exec, const char *name) {
    char variable[MAX_PATH + 64], *end = append_text(variable, PROBE_VARIABLE);
    const uint64_t numbers[] = {exec->kept_base, exec->ring, file};
    for (size_t i = 0; i < 3; i++)
        end = append_text(append_number(end, numbers[i]), ",");
    append_text(end, name);
    char **last = exec->environment;
    while (*last)
        last++;
    last[0] = variable, last[1] = NULL;
    return KERNEL(SYS_execveat, exec->kept_base + KEPT_PROBE, "", exec->arguments,
                  exec->environment, AT_EMPTY_PATH);
}

long exec_under_probe(struct exec exec) {
    const char *name = exec.path;
    _Alignas(Elf64_Ehdr) char heads[MAX_SCRIPTS + 1][HEAD_BYTES + 1 + 7];
    for (int depth = 0; depth <= MAX_SCRIPTS; depth++) {
        long file = open_program(&exec);
        if (file <= EXEC_NOT_FOLLOWED)
            return file;
        char *head = memset(heads[depth], 0, sizeof *heads);
        const Elf64_Ehdr *header = (const void *)head;
        KERNEL(SYS_pread64, file, head, HEAD_BYTES, 0);
        long result = EXEC_NOT_FOLLOWED;
        if (!memcmp(head, ELFMAG "\2\1", SELFMAG + 2) && header->e_machine == EM_X86_64 &&
            (header->e_type == ET_EXEC || header->e_type == ET_DYN)) {
            result = check_interpreter(file, header);
            result = result ? result : start_probe_on(file, &exec, name);
        }
        KERNEL(SYS_close, file);
        if (memcmp(head, "#!", 2) || !*exec.path || (exec.folder != AT_FDCWD && *exec.path != '/'))
            return result;
        exec.path = take_interpreter(head, &exec);
        exec.folder = AT_FDCWD, exec.flags = 0;
        if (!*exec.path)
            return -ENOEXEC;
    }
    return -ELOOP;
}
