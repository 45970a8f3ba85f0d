// See aligned_new.py. The standard delete[] calls free(), which takes this memory too.
#include <cstdlib>
#include <new>

void * operator new[](std::size_t size) {
    void * memory = nullptr;
    if (posix_memalign(&memory, 64, size ? size : 1) != 0) {
        throw std::bad_alloc();
    }
    return memory;
}
