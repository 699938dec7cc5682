// Asks the processor which instruction sets it has, so that one build serves old and new machines, and the
// system for huge pages.
#include "machine.h"

#if defined(SFUMATO_X86) && defined(_MSC_VER)
#include <intrin.h>
#elif defined(SFUMATO_X86)
#include <cpuid.h>
#elif defined(SFUMATO_ARM) && defined(__linux__)
#include <sys/auxv.h>
#endif

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace sfumato {
namespace {

#if defined(SFUMATO_X86)

bool all(std::uint64_t have, std::uint64_t wanted) { return (have & wanted) == wanted; }

struct Leaf {
    unsigned a = 0, b = 0, c = 0, d = 0;
};

#ifdef _MSC_VER
Leaf ask(int leaf, int subleaf = 0) {
    int r[4];
    __cpuidex(r, leaf, subleaf);
    return {unsigned(r[0]), unsigned(r[1]), unsigned(r[2]), unsigned(r[3])};
}
std::uint64_t saved_registers() { return _xgetbv(0); }
#else
Leaf ask(int leaf, int subleaf = 0) {
    Leaf r;
    __cpuid_count(leaf, subleaf, r.a, r.b, r.c, r.d);
    return r;
}
std::uint64_t saved_registers() {
    unsigned low, high;
    asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}
#endif

// The operating system has to save the wider registers, too.
std::vector<const Kernels*> detect() {
    constexpr unsigned FMA = 1u << 12, OSXSAVE = 1u << 27, F16C = 1u << 29;
    constexpr unsigned HAS_AVX2 = 1u << 5;
    if (ask(0).a < 7 || !all(ask(1).c, FMA | OSXSAVE | F16C)) return {};
    const Leaf features = ask(7);
    if (!all(features.b, HAS_AVX2) || !all(saved_registers(), 0x06)) return {};
    std::vector<const Kernels*> found;
#ifdef SFUMATO_EMULATED
    found = {&AVX2, &AVX512, &AVXVNNI};
#else
    constexpr unsigned AVX512_F = 1u << 16, AVX512_BW = 1u << 30, VNNI = 1u << 11;
    if (all(features.b, AVX512_F | AVX512_BW) && all(features.c, VNNI) && all(saved_registers(), 0xE0))
        found.push_back(&AVX512);
#ifdef SFUMATO_AVXVNNI
    constexpr unsigned AVX_VNNI = 1u << 4;
    if (features.a >= 1 && all(ask(7, 1).a, AVX_VNNI)) found.push_back(&AVXVNNI);
#endif
    found.push_back(&AVX2);
#endif
    return found;
}

#elif defined(SFUMATO_ARM) && defined(__linux__)

std::vector<const Kernels*> detect() {
    constexpr unsigned long DOT_PRODUCTS = 1 << 20;
    if (!(getauxval(AT_HWCAP) & DOT_PRODUCTS)) return {};
#ifdef SFUMATO_I8MM
    constexpr unsigned long MATRICES = 1 << 13;
    if (getauxval(AT_HWCAP2) & MATRICES) return {&I8MM, &NEON};
#endif
    return {&NEON};
}

#elif defined(SFUMATO_ARM) && defined(__APPLE__)

std::vector<const Kernels*> detect() { return {&NEON}; }  // every Arm Mac has dot products

#else

std::vector<const Kernels*> detect() { return {}; }

#endif

}  // namespace

void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
    constexpr std::uintptr_t PAGE = 2 << 20;
    const std::uintptr_t first = (reinterpret_cast<std::uintptr_t>(memory) + PAGE - 1) / PAGE * PAGE;
    madvise(reinterpret_cast<void*>(first), (bytes - PAGE) / PAGE * PAGE, MADV_HUGEPAGE);
#endif
}

const std::vector<const Kernels*>& instruction_sets() {
    static const std::vector<const Kernels*> sets = [] {
        std::vector<const Kernels*> found = detect();
        found.push_back(&PORTABLE);
        return found;
    }();
    return sets;
}

}  // namespace sfumato
