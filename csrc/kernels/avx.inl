// The primitives that AVX2 and AVX-VNNI share: all but the integer dot products.

constexpr Size LANES = 8;

struct Vec {
    __m256 v;
};

INLINE Vec splat(float x) { return {_mm256_set1_ps(x)}; }
INLINE Vec load(const float* p) { return {_mm256_loadu_ps(p)}; }
INLINE void store(float* p, Vec a) { _mm256_storeu_ps(p, a.v); }
INLINE Vec operator+(Vec a, Vec b) { return {_mm256_add_ps(a.v, b.v)}; }
INLINE Vec operator-(Vec a, Vec b) { return {_mm256_sub_ps(a.v, b.v)}; }
INLINE Vec operator*(Vec a, Vec b) { return {_mm256_mul_ps(a.v, b.v)}; }
INLINE Vec operator/(Vec a, Vec b) { return {_mm256_div_ps(a.v, b.v)}; }
INLINE Vec mul_add(Vec a, Vec b, Vec c) { return {_mm256_fmadd_ps(a.v, b.v, c.v)}; }
INLINE Vec larger(Vec a, Vec b) { return {_mm256_max_ps(a.v, b.v)}; }
INLINE Vec smaller(Vec a, Vec b) { return {_mm256_min_ps(a.v, b.v)}; }
INLINE Vec swap_pairs(Vec a) { return {_mm256_permute_ps(a.v, 0xB1)}; }
INLINE Vec zero_if_less(Vec x, Vec a, Vec b) { return {_mm256_andnot_ps(_mm256_cmp_ps(a.v, b.v, _CMP_LT_OQ), x.v)}; }

INLINE float sum(Vec a) {
    __m128 half = _mm_add_ps(_mm256_castps256_ps128(a.v), _mm256_extractf128_ps(a.v, 1));
    half = _mm_add_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_add_ss(half, _mm_movehdup_ps(half)));
}

INLINE float largest(Vec a) {
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(a.v), _mm256_extractf128_ps(a.v, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_max_ss(half, _mm_movehdup_ps(half)));
}

INLINE void add_sums(Vec a, Vec b, Vec c, Vec d, float* out) {
    const __m256 ab = _mm256_add_ps(_mm256_unpacklo_ps(a.v, b.v), _mm256_unpackhi_ps(a.v, b.v));
    const __m256 cd = _mm256_add_ps(_mm256_unpacklo_ps(c.v, d.v), _mm256_unpackhi_ps(c.v, d.v));
    const __m256 all = _mm256_add_ps(_mm256_shuffle_ps(ab, cd, 0x44), _mm256_shuffle_ps(ab, cd, 0xEE));
    const __m128 sums = _mm_add_ps(_mm256_castps256_ps128(all), _mm256_extractf128_ps(all, 1));
    _mm_storeu_ps(out, _mm_add_ps(_mm_loadu_ps(out), sums));
}

INLINE __m128i load_128(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }
INLINE Vec load_halves(const Byte* p) { return {_mm256_cvtph_ps(load_128(p))}; }
INLINE void store_halves(void* p, Vec a) { _mm_storeu_si128(static_cast<__m128i*>(p), _mm256_cvtps_ph(a.v, 0)); }

struct Ints {
    __m256i v;
};

INLINE Ints splat_int(std::uint32_t x) { return {_mm256_set1_epi32(x)}; }
INLINE Ints load_ints(const void* p) { return {_mm256_loadu_si256(static_cast<const __m256i*>(p))}; }
INLINE Ints load_shorts(const void* p) { return {_mm256_cvtepu16_epi32(load_128(p))}; }
INLINE Ints load_bytes(const void* p) {
    return {_mm256_cvtepu8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(p)))};
}
INLINE void store_ints(void* p, Ints a) { _mm256_storeu_si256(static_cast<__m256i*>(p), a.v); }
INLINE Ints operator+(Ints a, Ints b) { return {_mm256_add_epi32(a.v, b.v)}; }
INLINE Ints operator&(Ints a, Ints b) { return {_mm256_and_si256(a.v, b.v)}; }
INLINE Ints operator|(Ints a, Ints b) { return {_mm256_or_si256(a.v, b.v)}; }
INLINE Ints operator^(Ints a, Ints b) { return {_mm256_xor_si256(a.v, b.v)}; }
INLINE Ints operator<<(Ints a, int bits) { return {_mm256_slli_epi32(a.v, bits)}; }
INLINE Ints operator>>(Ints a, int bits) { return {_mm256_srli_epi32(a.v, bits)}; }
INLINE Vec to_float(Ints a) { return {_mm256_cvtepi32_ps(a.v)}; }
INLINE Vec as_float(Ints a) { return {_mm256_castsi256_ps(a.v)}; }
INLINE Ints as_ints(Vec a) { return {_mm256_castps_si256(a.v)}; }

INLINE void store_bytes(void* p, Ints a) {
    const __m256i low = _mm256_shuffle_epi8(a.v, _mm256_set1_epi32(0x0C080400));
    const __m128i both = _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
    _mm_storel_epi64(static_cast<__m128i*>(p), both);
}

INLINE Ints look_up(const Byte* table, Ints a) {
    return {_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_128(table)), a.v)};
}

INLINE int sum(Ints a) {
    __m128i half = _mm_add_epi32(_mm256_castsi256_si128(a.v), _mm256_extracti128_si256(a.v, 1));
    half = _mm_add_epi32(half, _mm_shuffle_epi32(half, 0x4E));
    return _mm_cvtsi128_si32(_mm_add_epi32(half, _mm_shuffle_epi32(half, 0xB1)));
}
INLINE Ints times_shorts(Ints a, Ints b) { return {_mm256_mullo_epi16(a.v, b.v)}; }
INLINE Ints pair(Ints low, Ints high) { return {_mm256_blend_epi16(low.v, (high << 16).v, 0xAA)}; }

#if defined(__GNUC__)
INLINE void pin(Ints& sum) { asm volatile("" : "+x"(sum.v)); }
#else
INLINE void pin(Ints&) {}
#endif
