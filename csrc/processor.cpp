// Asks the processor which instruction sets it has, so that one build serves old and new machines.
#include "machine.h"

#if defined(SFUMATO_AVX2) && defined(_MSC_VER)
#include <intrin.h>
#elif defined(SFUMATO_AVX2)
#include <cpuid.h>
#endif

namespace sfumato {

#ifdef SFUMATO_AVX2
static bool has_avx2() {
    constexpr unsigned F16C = 1u << 29;
#ifdef _MSC_VER
    constexpr unsigned FMA = 1u << 12, OSXSAVE = 1u << 27, NEEDED = FMA | OSXSAVE | F16C;
    int highest[4], basic[4], extended[4];
    __cpuid(highest, 0), __cpuid(basic, 1), __cpuidex(extended, 7, 0);
    return highest[0] >= 7 && (basic[2] & NEEDED) == NEEDED && (extended[1] & 1 << 5) && (_xgetbv(0) & 6) == 6;
#else
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __get_cpuid(1, &a, &b, &c, &d) &&
           (c & F16C);
#endif
}
#endif

const std::vector<const Kernels*>& instruction_sets() {
    static const std::vector<const Kernels*> sets = [] {
        std::vector<const Kernels*> found;
#ifdef SFUMATO_AVX2
        if (has_avx2()) found.push_back(&AVX2);
#endif
        found.push_back(&PORTABLE);
        return found;
    }();
    return sets;
}

}  // namespace sfumato
