#include <pmruntime.h>

#include <iostream>

int main(int, char **argv) {
    pmr_pool *pool = nullptr;
    pmr_log *log = nullptr;
    if (pmr_pool_create(argv[1], "consumer", 4096, 0, &pool) != PMR_OK ||
        pmr_log_create(pool, 0, 4096, nullptr, &log) != PMR_OK)
        return 1;
    std::cout << pmr_status_name(pmr_log_append(log, "entry", 5)) << '\n';
    pmr_log_close(log);
    return pmr_pool_close(pool);
}
