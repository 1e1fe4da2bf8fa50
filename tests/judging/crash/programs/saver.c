/* saver FILE STEPS [TEXT]: keeps one value in a file. With TEXT it saves that and exits. Otherwise
 * it reads "set TEXT" and "get". STEPS has a letter for each of these:
 *   t  write a temporary file, and rename it      a  append, and take the last line as the value
 *   f  fsync the file     d  fsync its folder     2  fsync the file once more
 *   m  store through a mapping, and msync for f   c  with a, ignore zeros
 *   r  leave out f for every 30th value
 * It answers a "set" at its end, unless one of these says what it prints instead:
 *   1  ok, before all else     k  ok, before f    e  the line, before all else
 *   p  a note before f, for the value b alone     b  a note, before all else
 *   n  a note before f         >  a prompt at its end */
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { LONGEST = 4096 };

static const char *path, *steps;

static int has(char step) { return strchr(steps, step) != NULL; }

static void say(int is_due, const char *text) {
    if (is_due)
        fputs(text, stdout), fflush(stdout);
}

static void store(const char *line) {
    int file = open(path, O_RDWR);
    char *page = mmap(NULL, LONGEST, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    page[0] = line[0]; /* store */
    say(has('k'), "ok\n");
    if (has('f'))
        msync(page, LONGEST, MS_SYNC);
    munmap(page, LONGEST);
    close(file);
}

static void save(const char *line) {
    int flags = O_WRONLY | O_CREAT | (has('a') ? O_APPEND : O_TRUNC);
    int file = open(has('t') ? "tmp" : path, flags, 0644); /* open */
    if (write(file, line, strlen(line)) < 0)               /* write */
        err(1, "write");
    say(has('k') || (has('p') && line[0] == 'b'), "ok\n");
    say(has('n'), "wrote 2 bytes\n");
    static int saves;
    if (has('f') && !(has('r') && ++saves % 30 == 0))
        fsync(file); /* fsync */
    if (has('2'))
        fsync(file); /* again */
    close(file);
    if (has('r') && saves % 30 == 0)
        link("tmp", "old"), unlink("old");
    if (has('t'))
        rename("tmp", path); /* rename */
    if (has('d')) {
        int folder = open(".", O_RDONLY);
        fsync(folder); /* folder */
        close(folder);
    }
}

static void show(void) {
    char line[LONGEST], value[LONGEST] = "";
    FILE *file = fopen(path, "r");
    size_t length = 0;
    for (int each; file && (each = getc(file)) != EOF;) {
        if (each || !has('c')) {
            line[length++] = each, line[length] = 0;
            strcpy(value, line);
        }
        length *= each != '\n';
    }
    printf("[%.*s]\n", (int)strcspn(value, "\n"), value);
    if (file)
        fclose(file);
}

int main(int count, char **words) {
    path = words[1], steps = words[2];
    if (count > 3)
        return save(words[3]), 0;
    for (char line[LONGEST]; fgets(line, sizeof line, stdin); fflush(stdout)) {
        if (line[0] == 's') {
            say(has('1') || has('e'), has('e') ? line : "ok\n");
            say(has('b'), "saving...\n");
            has('m') ? store(line + 4) : save(line + 4);
            say(!strpbrk(steps, "1kepbn"), "ok\n");
            say(has('>'), "> ");
        } else {
            show();
        }
    }
    return 0;
}
