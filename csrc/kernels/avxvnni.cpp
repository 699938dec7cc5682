// The primitives for x86 with 256-bit VNNI, as on Intel's laptops and desktops. avx2.cpp says what to beware of.
#include <immintrin.h>
#include <math.h>
#include <string.h>

#include "kernels/kernels.h"

#ifdef SFUMATO_EMULATED
#include <simde/x86/avx512.h>
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32(sum, a, b) _mm256_add_epi32(sum, _mm256_madd_epi16(a, b))
#endif

namespace sfumato {
namespace {

constexpr int REGISTERS = 16, ROWS_AT_ONCE = 5, GROUPS_AT_ONCE = 1;  // ten sums hide the dot product's latency
constexpr bool NARROW_SUMS = false, SIGNED_CODES = false, QUICK_SHORTS = true, SUPERBLOCKS = true;

#include "kernels/avx.inl"

INLINE Ints dot(Ints sum, Ints codes, Ints x) { return {_mm256_dpbusd_avx_epi32(sum.v, codes.v, x.v)}; }
INLINE Ints widened(Ints sum) { return sum; }
INLINE Ints dot_shorts(Ints sum, Ints a, Ints b) { return {_mm256_dpwssd_avx_epi32(sum.v, a.v, b.v)}; }

#include "kernels/table.inl"

}  // namespace

const Kernels AVXVNNI = table("avxvnni");

}  // namespace sfumato
