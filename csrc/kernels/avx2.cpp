// The primitives for x86 with AVX2, FMA and F16C. portable.cpp says what each means.
//
// Only this file is compiled with those instructions. It must use no inline function that another file also uses,
// the standard library's included, or the linker could hand this copy to a processor that cannot run it.
#include <immintrin.h>
#include <math.h>
#include <string.h>

#include "kernels/kernels.h"

namespace sfumato {
namespace {

constexpr int REGISTERS = 16, ROWS_AT_ONCE = 4, GROUPS_AT_ONCE = 1;
constexpr bool NARROW_SUMS = true, SIGNED_CODES = false, QUICK_SHORTS = true;
constexpr bool SUPERBLOCKS = false;  // their longer loops gain nothing here, and cost a tenth on Zen 3

#include "kernels/avx.inl"

INLINE Ints dot(Ints sum, Ints codes, Ints x) { return {_mm256_add_epi16(sum.v, _mm256_maddubs_epi16(codes.v, x.v))}; }
INLINE Ints widened(Ints sum) { return {_mm256_madd_epi16(sum.v, _mm256_set1_epi16(1))}; }
INLINE Ints dot_shorts(Ints sum, Ints a, Ints b) { return sum + Ints{_mm256_madd_epi16(a.v, b.v)}; }

#include "kernels/table.inl"

}  // namespace

const Kernels AVX2 = table("avx2");

}  // namespace sfumato
