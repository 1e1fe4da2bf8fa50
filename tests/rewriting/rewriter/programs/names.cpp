#include <emmintrin.h>

namespace store {
void commit(char *line) {
    *line += 1;
    _mm_clflush(line);
}
void erase(char *line) {
    *line -= 1;
    _mm_clflush(line);
}
} // namespace store

int main() {}
