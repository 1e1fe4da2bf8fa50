/* With -fsplit-stack or -mfunction-return=thunk-inline, a leaf holds a call and still keeps its
 * locals below rsp. Prints "ok". */
#include <stdio.h>

char pool[256];

long with_labels(char *a, char *b, int step) {
    static void *next[] = {&&set, &&keep};
    goto *next[step];
set:
    *a = *b = 1;
keep:;
    long result = 42;
    __builtin_ia32_clflush(a);
    __builtin_ia32_clflush(b);
    return result;
}

long with_a_full_red_zone(char *a, char *b) {
    long locals[11], sum = 0;
    for (int i = 0; i < 11; i++)
        locals[i] = i;
    __builtin_ia32_mfence();
    __builtin_ia32_clflush(a);
    __builtin_ia32_clflush(b);
    __builtin_ia32_mfence();
    for (int i = 0; i < 11; i++)
        sum += locals[i];
    return sum;
}

int main(void) {
    long sum = with_labels(pool, pool + 128, 0) + with_a_full_red_zone(pool, pool + 128);
    puts(sum == 42 + 55 ? "ok" : "wrong");
}
