/* Loads the program, as the kernel would have, and starts it. */
#include <elf.h>
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include "probe.h"

enum { MAX_SEGMENTS = 256 };

struct loaded {
    uint64_t bias, entry, headers, header_count;
    bool has_executable_stack;
    char interpreter[MAX_PATH];
};

static uint64_t round_up(uint64_t value, uint64_t step) { return (value + step - 1) & -step; }

static long map(struct context *context, uint64_t start, uint64_t size, uint64_t protection,
                uint64_t flags, int file, uint64_t offset) {
    struct call call = {SYS_mmap, {start, size, protection, flags | MAP_PRIVATE, file, offset}};
    long result = map_memory(context, call);
    if (is_error(result))
        refuse("there is no room for the program's segments");
    return result;
}

static void map_segment(struct context *context, int file, const Elf64_Phdr *load, uint64_t bias) {
    uint64_t start = (bias + load->p_vaddr) & -PAGE_BYTES,
             end = bias + load->p_vaddr + load->p_filesz;
    uint64_t zeroed = load->p_filesz ? round_up(end, PAGE_BYTES) : start;
    uint64_t top = round_up(bias + load->p_vaddr + load->p_memsz, PAGE_BYTES);
    int protection = (load->p_flags & PF_R ? PROT_READ : 0) |
                     (load->p_flags & PF_W ? PROT_WRITE : 0) |
                     (load->p_flags & PF_X ? PROT_EXEC : 0);
    if (load->p_filesz)
        map(context, start, end - start, protection, MAP_FIXED, file, load->p_offset & -PAGE_BYTES);
    if (load->p_memsz > load->p_filesz && load->p_filesz && protection & PROT_WRITE)
        memset((void *)end, 0, zeroed - end);
    if (top > zeroed)
        map(context, zeroed, top - zeroed, protection, MAP_FIXED | MAP_ANONYMOUS, -1, 0);
}

static void load(struct context *context, int file, struct loaded *loaded) {
    static Elf64_Phdr segments[MAX_SEGMENTS];
    Elf64_Ehdr header;
    if (KERNEL(SYS_pread64, file, &header, sizeof header, 0) != sizeof header ||
        header.e_phnum > MAX_SEGMENTS ||
        KERNEL(SYS_pread64, file, segments, header.e_phnum * sizeof *segments, header.e_phoff) !=
            (long)(header.e_phnum * sizeof *segments))
        refuse("the program's headers cannot be read");
    const Elf64_Phdr *end = segments + header.e_phnum;
    uint64_t low = -1, high = 0, alignment = PAGE_BYTES;
    for (const Elf64_Phdr *each = segments; each < end; each++)
        if (each->p_type == PT_LOAD) {
            low = each->p_vaddr < low ? each->p_vaddr & -PAGE_BYTES : low;
            high = each->p_vaddr + each->p_memsz > high ? each->p_vaddr + each->p_memsz : high;
            alignment = each->p_align > alignment ? each->p_align : alignment;
        }
    bool is_fixed = header.e_type == ET_EXEC;
    uint64_t size = round_up(high - low, PAGE_BYTES) + (is_fixed ? 0 : alignment);
    long room = KERNEL(SYS_mmap, is_fixed ? low : 0, size, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | (is_fixed ? MAP_FIXED_NOREPLACE : 0), -1);
    if (is_error(room))
        refuse("there is no room for the program's segments");
    *loaded = (struct loaded){.bias = is_fixed ? 0 : round_up(room, alignment) - low};
    loaded->entry = loaded->bias + header.e_entry;
    loaded->header_count = header.e_phnum;
    for (const Elf64_Phdr *each = segments; each < end; each++) {
        if (each->p_type == PT_LOAD)
            map_segment(context, file, each, loaded->bias);
        if (each->p_type == PT_LOAD && header.e_phoff - each->p_offset < each->p_filesz)
            loaded->headers = loaded->bias + each->p_vaddr + header.e_phoff - each->p_offset;
        if (each->p_type == PT_INTERP && each->p_filesz < MAX_PATH)
            KERNEL(SYS_pread64, file, loaded->interpreter, each->p_filesz, each->p_offset);
        loaded->has_executable_stack |= each->p_type == PT_GNU_STACK && each->p_flags & PF_X;
    }
    KERNEL(SYS_close, file);
}

static void add_stack(uint64_t top, bool is_executable) {
    struct rlimit limit;
    KERNEL(SYS_getrlimit, RLIMIT_STACK, &limit);
    uint64_t size = limit.rlim_cur < LARGEST_STACK ? limit.rlim_cur & -PAGE_BYTES : LARGEST_STACK;
    int protection = PROT_READ | PROT_WRITE | (is_executable ? PROT_EXEC : 0);
    if (is_executable)
        KERNEL(SYS_mprotect, top - PAGE_BYTES, PAGE_BYTES, protection | PROT_GROWSDOWN);
    add_region((struct region){top - size, top, name_memory("[stack]"), .protection = protection});
}

static void add_vdso(const Elf64_Ehdr *header) {
    const Elf64_Phdr *first = (const void *)((const char *)header + header->e_phoff);
    uint64_t start = (uint64_t)header;
    add_region((struct region){start, round_up(start + first->p_memsz, PAGE_BYTES),
                               name_memory("[vdso]"), .protection = PROT_READ | PROT_EXEC});
}

static uint64_t take_number(const char **text) {
    uint64_t number = 0;
    for (; **text != ','; ++*text)
        number = number * 10 + **text - '0';
    ++*text;
    return number;
}

static void take_name(const char *path) {
    const char *name = path;
    for (const char *at = path; *at; at++)
        name = *at == '/' ? at + 1 : name;
    KERNEL(SYS_prctl, PR_SET_NAME, name);
}

/* The stack holds the program's arguments and environment, with one more variable at its end. */
_Noreturn void start_probe(uint64_t *stack) {
    static struct loaded program, interpreter;
    char **variable = (char **)stack + stack[0] + 2;
    while (*variable && variable[1])
        variable++;
    if (!*variable || memcmp(*variable, PROBE_VARIABLE, sizeof PROBE_VARIABLE - 1)) {
        static const char message[] = "This program is a part of `bento trace`, which starts it.\n";
        KERNEL(SYS_write, 2, message, sizeof message - 1);
        KERNEL(SYS_exit_group, 2);
    }
    const char *text = *variable + sizeof PROBE_VARIABLE - 1;
    kept_base = take_number(&text);
    uint32_t ring = take_number(&text);
    int file = take_number(&text);
    arena = (void *)KERNEL(SYS_mmap, 0, sizeof *arena, PROT_READ | PROT_WRITE, MAP_SHARED,
                           kept_base + KEPT_ARENA);
    if (is_error((long)arena))
        KERNEL(SYS_exit_group, 2);
    KERNEL(SYS_madvise, arena, sizeof *arena, MADV_DONTDUMP);
    start_cache();
    surroundings = &arena->surroundings;
    start_regions();
    struct context *context = first_context(ring);
    take_name(text);
    descriptor_path(program_path, 0, file);
    load(context, file, &program);
    if (*program.interpreter) {
        if (is_error(file = KERNEL(SYS_open, program.interpreter, O_RDONLY)))
            refuse("the program's interpreter is missing");
        load(context, file, &interpreter);
    }
    start_low_tables();

    Elf64_auxv_t *vector = (void *)(variable + 2), *entry = vector;
    for (; entry->a_type; entry++) {
        uint64_t type = entry->a_type, *value = &entry->a_un.a_val;
        if (type == AT_SYSINFO_EHDR)
            add_vdso((const void *)*value);
        if (type == AT_EXECFN)
            add_stack(round_up(*value + 1, PAGE_BYTES), program.has_executable_stack);
        *value = type == AT_PHDR     ? program.headers
                 : type == AT_PHNUM  ? program.header_count
                 : type == AT_ENTRY  ? program.entry
                 : type == AT_BASE   ? interpreter.bias
                 : type == AT_EXECFN ? (uint64_t)text
                                     : *value;
    }
    memmove(variable, variable + 1, (char *)(entry + 1) - (char *)(variable + 1));
    start_signals(context);
    context->registers[RSP] = (uint64_t)stack;
    context->resume = code_for(context, *program.interpreter ? interpreter.entry : program.entry);
    resume_on_own_stack();
}
