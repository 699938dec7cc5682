// The primitives for x86 with AVX-512 and VNNI. portable.cpp says what each means, and avx2.cpp what to beware of.
#ifdef SFUMATO_EMULATED
#include "checks/avx512_emulated.h"
#else
#include <immintrin.h>
#endif
#include <math.h>
#include <string.h>

#include "kernels/kernels.h"

namespace sfumato {
namespace {

constexpr Size LANES = 16;
constexpr int REGISTERS = 32, ROWS_AT_ONCE = 6, GROUPS_AT_ONCE = 2;
constexpr bool NARROW_SUMS = false, SIGNED_CODES = false, QUICK_SHORTS = true, SUPERBLOCKS = true;

struct Vec {
    __m512 v;
};

INLINE Vec splat(float x) { return {_mm512_set1_ps(x)}; }
INLINE Vec load(const float* p) { return {_mm512_loadu_ps(p)}; }
INLINE void store(float* p, Vec a) { _mm512_storeu_ps(p, a.v); }
INLINE Vec operator+(Vec a, Vec b) { return {_mm512_add_ps(a.v, b.v)}; }
INLINE Vec operator-(Vec a, Vec b) { return {_mm512_sub_ps(a.v, b.v)}; }
INLINE Vec operator*(Vec a, Vec b) { return {_mm512_mul_ps(a.v, b.v)}; }
INLINE Vec operator/(Vec a, Vec b) { return {_mm512_div_ps(a.v, b.v)}; }
INLINE Vec mul_add(Vec a, Vec b, Vec c) { return {_mm512_fmadd_ps(a.v, b.v, c.v)}; }
INLINE Vec larger(Vec a, Vec b) { return {_mm512_max_ps(a.v, b.v)}; }
INLINE Vec smaller(Vec a, Vec b) { return {_mm512_min_ps(a.v, b.v)}; }
INLINE Vec swap_pairs(Vec a) { return {_mm512_shuffle_ps(a.v, a.v, 0xB1)}; }
INLINE Vec zero_if_less(Vec x, Vec a, Vec b) {
    return {_mm512_mask_mov_ps(x.v, _mm512_cmp_ps_mask(a.v, b.v, _CMP_LT_OQ), _mm512_setzero_ps())};
}

// The four quarters, folded into one.
template <class Fold>
INLINE __m128 quarters(Vec a, Fold fold) {
    a = fold(a, Vec{_mm512_shuffle_f32x4(a.v, a.v, 0x4E)});
    return _mm512_castps512_ps128(fold(a, Vec{_mm512_shuffle_f32x4(a.v, a.v, 0xB1)}).v);
}

template <class Fold>
INLINE float across(Vec a, Fold fold) {
    a = fold(a, Vec{_mm512_shuffle_ps(a.v, a.v, 0x4E)});
    return _mm_cvtss_f32(quarters(fold(a, swap_pairs(a)), fold));
}

constexpr auto PLUS = [](Vec a, Vec b) { return a + b; };

INLINE float sum(Vec a) { return across(a, PLUS); }
INLINE float largest(Vec a) { return across(a, [](Vec a, Vec b) { return larger(a, b); }); }

INLINE void add_sums(Vec a, Vec b, Vec c, Vec d, float* out) {
    const __m512 ab = _mm512_add_ps(_mm512_unpacklo_ps(a.v, b.v), _mm512_unpackhi_ps(a.v, b.v));
    const __m512 cd = _mm512_add_ps(_mm512_unpacklo_ps(c.v, d.v), _mm512_unpackhi_ps(c.v, d.v));
    const Vec all{_mm512_add_ps(_mm512_shuffle_ps(ab, cd, 0x44), _mm512_shuffle_ps(ab, cd, 0xEE))};
    _mm_storeu_ps(out, _mm_add_ps(_mm_loadu_ps(out), quarters(all, PLUS)));
}

INLINE __m128i load_128(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }
INLINE __m256i load_256(const void* p) { return _mm256_loadu_si256(static_cast<const __m256i*>(p)); }
INLINE Vec load_halves(const Byte* p) { return {_mm512_cvtph_ps(load_256(p))}; }
INLINE void store_halves(void* p, Vec a) { _mm256_storeu_si256(static_cast<__m256i*>(p), _mm512_cvtps_ph(a.v, 0)); }

struct Ints {
    __m512i v;
};

INLINE Ints splat_int(std::uint32_t x) { return {_mm512_set1_epi32(x)}; }
INLINE Ints load_ints(const void* p) { return {_mm512_loadu_si512(p)}; }
INLINE Ints load_shorts(const void* p) { return {_mm512_cvtepu16_epi32(load_256(p))}; }
INLINE Ints load_bytes(const void* p) { return {_mm512_cvtepu8_epi32(load_128(p))}; }
INLINE void store_ints(void* p, Ints a) { _mm512_storeu_si512(p, a.v); }
INLINE void store_bytes(void* p, Ints a) { _mm_storeu_si128(static_cast<__m128i*>(p), _mm512_cvtepi32_epi8(a.v)); }
INLINE Ints operator+(Ints a, Ints b) { return {_mm512_add_epi32(a.v, b.v)}; }
INLINE Ints operator&(Ints a, Ints b) { return {_mm512_and_si512(a.v, b.v)}; }
INLINE Ints operator|(Ints a, Ints b) { return {_mm512_or_si512(a.v, b.v)}; }
INLINE Ints operator^(Ints a, Ints b) { return {_mm512_xor_si512(a.v, b.v)}; }
INLINE Ints operator<<(Ints a, int bits) { return {_mm512_slli_epi32(a.v, bits)}; }
INLINE Ints operator>>(Ints a, int bits) { return {_mm512_srli_epi32(a.v, bits)}; }
INLINE Vec to_float(Ints a) { return {_mm512_cvtepi32_ps(a.v)}; }
INLINE Vec as_float(Ints a) { return {_mm512_castsi512_ps(a.v)}; }
INLINE Ints as_ints(Vec a) { return {_mm512_castps_si512(a.v)}; }

INLINE Ints look_up(const Byte* table, Ints a) {
    return {_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_128(table)), a.v)};
}

INLINE Ints dot(Ints sum, Ints codes, Ints x) { return {_mm512_dpbusd_epi32(sum.v, codes.v, x.v)}; }
INLINE Ints widened(Ints sum) { return sum; }
INLINE Ints dot_shorts(Ints sum, Ints a, Ints b) { return {_mm512_dpwssd_epi32(sum.v, a.v, b.v)}; }
INLINE int sum(Ints a) {
    const auto plus = [](Vec a, Vec b) { return as_float(as_ints(a) + as_ints(b)); };
    return _mm_cvtsi128_si32(_mm_castps_si128(_mm_set_ss(across(as_float(a), plus))));
}
INLINE Ints times_shorts(Ints a, Ints b) { return {_mm512_mullo_epi16(a.v, b.v)}; }
INLINE Ints pair(Ints low, Ints high) { return {_mm512_mask_blend_epi16(0xAAAAAAAA, low.v, (high << 16).v)}; }

#if defined(__GNUC__) && !defined(SFUMATO_EMULATED)
INLINE void pin(Ints& a) { asm volatile("" : "+v"(a.v)); }
#else
INLINE void pin(Ints&) {}
#endif

#include "kernels/table.inl"

}  // namespace

const Kernels AVX512 = table("avx512");

}  // namespace sfumato
