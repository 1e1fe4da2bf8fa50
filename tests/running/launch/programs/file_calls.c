/* file_calls build|run FOLDER FIRST COUNT: makes a random tree for each seed, or makes random file
 * calls in it and prints all that they return, and then the tree. */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/xattr.h>
#include <unistd.h>

enum { CALLS = 24, SLOTS = 4, FIRST_SLOT = 20, OLD = 1000000 };

static const char *top;
static char root[512];
static unsigned long state;
static bool hides_cause;

static unsigned pick(unsigned count) {
    state = state * 6364136223846793005 + 1442695040888963407;
    return (state >> 33) % count;
}

static const char *any_name(void) { return (const char *[]){"_a", "_b", "_c", "_d"}[pick(4)]; }

/* Unless `is_entry`, it leads only to what this program has made, even above the root. */
static void any_path(char *path, bool is_entry) {
    unsigned start = pick(16);
    if (start < 3)
        sprintf(path, "%s/", root);
    else if (start == 3)
        sprintf(path, "/proc/self/fd/%d/", FIRST_SLOT + pick(SLOTS));
    else
        strcpy(path, start == 4 ? "../" : start == 5 ? "./" : "");
    if (start == 3 && !is_entry && pick(2)) {
        path[strlen(path) - 1] = 0;
        return;
    }
    for (unsigned depth = (unsigned[]){0, 0, 0, 0, 1, 1, 1, 2}[pick(8)]; depth; depth--)
        strcat(strcat(path, any_name()), pick(16) ? "/" : "/../");
    unsigned end = pick(32);
    strcat(path, end == 0 && is_entry ? ".." : any_name());
    strcat(path, end == 1 ? "/" : end == 2 ? "/." : "");
}

static const char *shown(const char *path) {
    return strncmp(path, top, strlen(top)) ? path : path + strlen(top);
}

static void any_target(char *path) {
    do
        any_path(path, false);
    while (!strncmp(path, "/proc", 5));
}

static void build(const char *folder, int depth, char *last_file) {
    char path[1024], target[1024];
    for (char letter = 'a'; letter <= 'd'; letter++) {
        sprintf(path, "%s/_%c", folder, letter);
        unsigned kind = pick(10);
        if (kind < 4 - depth * 2u) {
            mkdir(path, 0755);
            build(path, depth + 1, last_file);
        } else if (kind < 6) {
            int file = creat(strcpy(last_file, path), 0644);
            dprintf(file, "text %u", pick(1000));
            close(file);
        } else if (kind == 6) {
            any_target(target);
            (void)!symlink(target, path);
        } else if (kind == 7) {
            (void)!link(last_file, path);
        }
    }
}

static bool say(const char *call, long result) {
    printf(" %s=%s", call, result >= 0 ? "ok" : hides_cause ? "failed" : strerrorname_np(errno));
    return result >= 0;
}

static void say_status(const char *call, int result, const struct stat *status) {
    if (!say(call, result))
        return;
    printf(" mode %o time %ld", status->st_mode,
           status->st_mtime < OLD && !S_ISDIR(status->st_mode) ? status->st_mtime : 0);
    if (!S_ISDIR(status->st_mode))
        printf(" size %ld names %ld", status->st_size, status->st_nlink);
}

static void say_text(const char *call, long size, char *text) {
    if (!say(call, size))
        return;
    for (long i = 0; i < size; i++)
        text[i] = text[i] ? text[i] : '0';
    text[size] = 0;
    printf(" '%s'", shown(text));
}

static void list(int folder, const char *path, bool whole) {
    struct dirent **entries;
    struct stat status;
    int count = scandirat(folder, path, &entries, NULL, alphasort);
    if (!say("list", count))
        return;
    for (int i = 0; i < count; free(entries[i++])) {
        char child[2048], text[1024];
        if (*entries[i]->d_name != '_')
            continue;
        printf("%s%s:%d", whole ? "\n  " : " ", entries[i]->d_name, entries[i]->d_type);
        if (!whole)
            continue;
        sprintf(child, "%s/%s", path, entries[i]->d_name);
        say_status("lstat", lstat(child, &status), &status);
        if (S_ISDIR(status.st_mode)) {
            list(AT_FDCWD, child, true);
        } else if (S_ISLNK(status.st_mode)) {
            say_text("readlink", readlink(child, text, 1000), text);
        } else {
            int file = open(child, O_RDONLY);
            say_text("read", read(file, text, 1000), text);
            close(file);
        }
    }
    free(entries);
}

static void keep(int file, int slot) {
    if (say("open", file)) {
        dup2(file, slot);
        close(file);
    }
}

static void one_call(void) {
    static const int OPENINGS[] = {O_RDONLY,
                                   O_RDONLY,
                                   O_RDONLY,
                                   O_RDONLY | O_DIRECTORY,
                                   O_RDONLY | O_NOFOLLOW,
                                   O_RDWR,
                                   O_WRONLY | O_APPEND,
                                   O_RDWR | O_CREAT,
                                   O_RDONLY | O_CREAT,
                                   O_WRONLY | O_CREAT | O_TRUNC,
                                   O_RDWR | O_CREAT | O_EXCL,
                                   O_RDONLY | O_TRUNC,
                                   O_RDWR | O_TMPFILE};
    char path[1024], other[1024], text[1024], *mapped;
    struct stat status;
    unsigned call = pick(40), number = pick(OLD - 1) + 1;
    int slot = FIRST_SLOT + pick(SLOTS), flags = OPENINGS[pick(sizeof OPENINGS / sizeof(int))];
    int at = pick(4) ? AT_FDCWD : FIRST_SLOT + (int)pick(SLOTS);
    int other_at = pick(6) ? AT_FDCWD : FIRST_SLOT + (int)pick(SLOTS);
    mode_t mode = 0700 | (number & 077);
    const struct timespec times[2] = {{number, 0}, {number, 0}};
    any_path(path, call >= 8 && call < 20 && call != 18);
    any_path(other, true);
    printf("\n%d %s, %d %s, slot %d, flags %o:", at, shown(path), other_at, shown(other), slot,
           flags);
    /* Of two faults in a rename, kernels differ in which they name. */
    hides_cause =
        call >= 8 && call <= 12 && (strrchr(path, 0)[-1] == '/' || strrchr(other, 0)[-1] == '/');
    switch (call) {
    case 0 ... 6:
        keep(openat(at, path, flags, mode), slot);
        break;
    case 7:
        say("chdir", chdir(path));
        break;
    case 8 ... 10:
        say("rename", renameat(at, path, other_at, other));
        break;
    case 11:
        say("exchange", renameat2(at, path, other_at, other, RENAME_EXCHANGE));
        break;
    case 12:
        say("move", renameat2(at, path, other_at, other, RENAME_NOREPLACE));
        break;
    case 13:
        say("mkdir", mkdirat(at, path, mode));
        break;
    case 14:
        say("rmdir", unlinkat(at, path, AT_REMOVEDIR));
        break;
    case 15 ... 16:
        say("unlink", unlinkat(at, path, 0));
        break;
    case 17:
        say("link", linkat(at, path, other_at, other, 0));
        break;
    case 18:
        say("link-following", linkat(at, path, other_at, other, AT_SYMLINK_FOLLOW));
        break;
    case 19:
        any_target(text);
        printf(" to %s", shown(text));
        say("symlink", symlinkat(text, at, path));
        break;
    case 20:
        say_status("stat", fstatat(at, path, &status, number & 1 ? AT_EMPTY_PATH : 0), &status);
        break;
    case 21:
        say("access", faccessat(at, path, X_OK, 0));
        break;
    case 22:
        list(at, path, false);
        break;
    case 23:
        say("truncate", truncate(path, number % 12));
        break;
    case 24:
        say("chmod", fchmodat(at, path, mode, 0));
        break;
    case 25:
        say("utimensat", utimensat(at, path, times, 0));
        break;
    case 26:
        say("setxattr", setxattr(path, "user.x", "abc", 1 + number % 3, 0));
        break;
    case 27:
        say_text("getxattr", getxattr(path, "user.x", text, 9), text);
        break;
    case 28:
        say("fchdir", fchdir(slot));
        break;
    case 29:
        say("fchmod", fchmod(slot, mode));
        break;
    case 30:
        say("futimens", futimens(slot, times));
        break;
    case 31 ... 32:
        say("write", write(slot, "written", 1 + number % 7));
        break;
    case 33:
        say_text("read", read(slot, text, 3), text);
        break;
    case 34:
        say("dup", dup2(slot, FIRST_SLOT + number % SLOTS));
        break;
    case 35:
        say_status("fstat", fstat(slot, &status), &status);
        break;
    case 36:
        say_text("getcwd", getcwd(text, 1000) ? (long)strlen(text) : -1, text);
        break;
    case 37:
        say("fsetxattr", fsetxattr(slot, "user.x", "def", 3, 0));
        break;
    case 38:
        say("setflags", ioctl(slot, FS_IOC_SETFLAGS, &(int){FS_NODUMP_FL | FS_EXTENT_FL}) * 0);
        break;
    default:
        mapped = mmap(NULL, 1, PROT_READ | (number & 1 ? PROT_WRITE : 0), MAP_SHARED, slot, 0);
        if (say("mmap", mapped == MAP_FAILED ? -1 : 0) && number & 1 && !fstat(slot, &status) &&
            status.st_size) {
            *mapped = 'M';
            futimens(slot, times);
        }
        munmap(mapped, 1);
    }
}

static void run(void) {
    char text[1024];
    struct stat status;
    say("chdir", chdir(root));
    for (int slot = FIRST_SLOT; slot < FIRST_SLOT + SLOTS; slot++)
        keep(open(any_name(), O_RDONLY), slot);
    for (int i = 0; i < CALLS; i++)
        one_call();
    for (int slot = FIRST_SLOT; slot < FIRST_SLOT + SLOTS; close(slot++)) {
        printf("\nslot %d:", slot);
        say_status("fstat", fstat(slot, &status), &status);
        say_text("pread", pread(slot, text, 1000, 0), text);
    }
    list(AT_FDCWD, root, true);
}

int main(int argc, char **argv) {
    if (argc != 5)
        return 2;
    top = argv[2];
    for (long seed = atol(argv[3]); seed < atol(argv[3]) + atol(argv[4]); seed++) {
        char last_file[1024] = "";
        bool builds = !strcmp(argv[1], "build");
        state = (2 * seed + builds) * 0x9e3779b97f4a7c15;
        sprintf(root, "%s/%ld", top, seed);
        if (builds)
            mkdir(root, 0755);
        strcat(root, "/root");
        if (builds) {
            mkdir(root, 0755);
            build(root, 0, last_file);
        } else {
            printf("\n\nseed %ld", seed);
            run();
        }
    }
}
