#include <emmintrin.h>

namespace store {
void commit(char *line) {
    _mm_clflush(line);
    *line = 1;
}
void erase(char *line) {
    _mm_clflush(line);
    *line = 0;
}
} // namespace store

int main() {}
