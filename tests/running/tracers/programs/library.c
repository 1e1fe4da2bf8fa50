#include "pm.h"

void library_persist(volatile void *address) {
    CLFLUSH(address);
    SFENCE();
}
