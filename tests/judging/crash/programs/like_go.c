/* Built with frame pointers and no unwind tables, as Go builds, and with a library like Go's. */
#include <fcntl.h>
#include <sys/syscall.h>

static long call(long number, long first, long second, long third);
static long wrapper(long number, long first, long second, long third);

int main(void) {
    long file = wrapper(SYS_open, (long)"value", O_WRONLY, 0);
    return wrapper(SYS_write, file, (long)"S", 1) != 1; /* write */
}

#line 1 "/usr/lib/go/src/syscall/syscall_linux.go"
static long wrapper(long number, long first, long second, long third) {
    return call(number, first, second, third);
}

static long call(long number, long first, long second, long third) {
    __asm__ volatile("syscall" : "+a"(number) : "D"(first), "S"(second), "d"(third) : "rcx", "r11");
    return number;
}
