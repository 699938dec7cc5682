// AVX-512 on a processor with only AVX2, for the tests: SIMDe, and the few conversions that its older releases lack.
#pragma once

#include <immintrin.h>
#include <string.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

template <class Whole, class Half>
static inline Whole joined(Half low, Half high) {
    const Half both[2] = {low, high};
    Whole whole;
    memcpy(&whole, both, sizeof whole);
    return whole;
}

template <class Half, class Whole>
static inline Half half_of(Whole whole, int which) {
    Half both[2];
    memcpy(both, &whole, sizeof both);
    return both[which];
}

#define BY_HALVES(To, From, convert, a) joined<To>(convert(half_of<From>(a, 0)), convert(half_of<From>(a, 1)))
#define TO_HALVES(a) _mm256_cvtps_ph(a, 0)
#define LOW_BYTES(a) _mm256_extract_epi64(_mm256_permutevar8x32_epi32(                             \
    _mm256_shuffle_epi8(a, _mm256_set1_epi32(0x0C080400)), _mm256_setr_epi32(0, 4, 0, 0, 0, 0, 0, 0)), 0)

#undef _mm512_shuffle_f32x4
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepi32_ps
#define _mm512_shuffle_f32x4 simde_mm512_shuffle_f32x4
#define _mm512_cvtph_ps(a) BY_HALVES(__m512, __m128i, _mm256_cvtph_ps, a)
#define _mm512_cvtps_ph(a, rounding) BY_HALVES(__m256i, __m256, TO_HALVES, a)
#define _mm512_cvtepu16_epi32(a) BY_HALVES(__m512i, __m128i, _mm256_cvtepu16_epi32, a)
#define _mm512_cvtepu8_epi32(a) joined<__m512i>(_mm256_cvtepu8_epi32(a), _mm256_cvtepu8_epi32(_mm_srli_si128(a, 8)))
#define _mm512_cvtepi32_epi8(a) BY_HALVES(__m128i, __m256i, LOW_BYTES, a)
#define _mm512_cvtepi32_ps(a) BY_HALVES(__m512, __m256i, _mm256_cvtepi32_ps, a)
