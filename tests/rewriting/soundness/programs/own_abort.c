/* NAME is that of a library function which never returns, but this one does. Prints "ok". */
int puts(const char *);

struct transaction {
    long aborted, value;
};

static __attribute__((noinline)) void NAME(struct transaction *t) { t->aborted++; }

static __attribute__((noinline)) void put(struct transaction *t, long value) {
    if (value & 1)
        NAME(t);
    t->value = value;
    __builtin_ia32_clflush(t);
}

int main(int argc, __attribute__((unused)) char **argv) {
    static struct transaction t;
    for (long i = 0; i < 9 + argc; i++)
        put(&t, i);
    puts(t.aborted == 5 && t.value == 9 ? "ok" : "wrong");
}
