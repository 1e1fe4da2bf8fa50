#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

int persist(void);

int main(int argc, char **argv) {
    const char *mode = argc > 1 ? argv[1] : "";
    int byte = persist();
    if (strcmp(mode, "introspect") == 0)
        printf("%d\n", byte);
    if (strcmp(mode, "read") == 0 && getchar() != 'y')
        return 3;
    if (strcmp(mode, "create") == 0 && mkdir("pool", 0700) != 0) {
        perror("pool");
        return 4;
    }
    return 0;
}
