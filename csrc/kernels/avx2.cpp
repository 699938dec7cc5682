// The kernels for x86 with AVX2, FMA and F16C.
//
// Only this file is compiled with those instructions. It must use no inline function that another file also uses,
// the standard library's included, or the linker could hand this copy to a processor that cannot run it.
#include <immintrin.h>
#include <math.h>
#include <string.h>

#include "kernels/kernels.h"

namespace sfumato {
namespace {

constexpr Size LANES = 8, VECTORS = GROUP / LANES;

struct Vec {
    __m256 v;
};

inline Vec splat(float x) { return {_mm256_set1_ps(x)}; }
inline Vec load(const float* p) { return {_mm256_loadu_ps(p)}; }
inline void store(float* p, Vec a) { _mm256_storeu_ps(p, a.v); }
inline Vec operator+(Vec a, Vec b) { return {_mm256_add_ps(a.v, b.v)}; }
inline Vec operator-(Vec a, Vec b) { return {_mm256_sub_ps(a.v, b.v)}; }
inline Vec operator*(Vec a, Vec b) { return {_mm256_mul_ps(a.v, b.v)}; }
inline Vec operator/(Vec a, Vec b) { return {_mm256_div_ps(a.v, b.v)}; }
inline Vec mul_add(Vec a, Vec b, Vec c) { return {_mm256_fmadd_ps(a.v, b.v, c.v)}; }
inline Vec larger(Vec a, Vec b) { return {_mm256_max_ps(a.v, b.v)}; }
inline Vec smaller(Vec a, Vec b) { return {_mm256_min_ps(a.v, b.v)}; }
inline Vec magnitude(Vec a) { return {_mm256_andnot_ps(_mm256_set1_ps(-0.0f), a.v)}; }
inline Vec swap_pairs(Vec a) { return {_mm256_permute_ps(a.v, 0xB1)}; }
inline Vec zero_if_less(Vec x, Vec a, Vec b) { return {_mm256_andnot_ps(_mm256_cmp_ps(a.v, b.v, _CMP_LT_OQ), x.v)}; }
inline Vec shift_to_exponent(Vec a) { return {_mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(a.v), 23))}; }

inline float sum(Vec a) {
    __m128 half = _mm_add_ps(_mm256_castps256_ps128(a.v), _mm256_extractf128_ps(a.v, 1));
    half = _mm_add_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_add_ss(half, _mm_movehdup_ps(half)));
}

inline float largest(Vec a) {
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(a.v), _mm256_extractf128_ps(a.v, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_max_ss(half, _mm_movehdup_ps(half)));
}

inline void add_sums(Vec a, Vec b, Vec c, Vec d, float* out) {
    const __m256 ab = _mm256_add_ps(_mm256_unpacklo_ps(a.v, b.v), _mm256_unpackhi_ps(a.v, b.v));
    const __m256 cd = _mm256_add_ps(_mm256_unpacklo_ps(c.v, d.v), _mm256_unpackhi_ps(c.v, d.v));
    const __m256 all = _mm256_add_ps(_mm256_shuffle_ps(ab, cd, 0x44), _mm256_shuffle_ps(ab, cd, 0xEE));
    const __m128 sums = _mm_add_ps(_mm256_castps256_ps128(all), _mm256_extractf128_ps(all, 1));
    _mm_storeu_ps(out, _mm_add_ps(_mm_loadu_ps(out), sums));
}

inline void prefetch(const void* p) { _mm_prefetch(static_cast<const char*>(p), _MM_HINT_T0); }

inline Vec load_halves(const std::uint8_t* p) {
    return {_mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p)))};
}

inline int read_word(const void* p) {
    int word;
    memcpy(&word, p, sizeof word);
    return word;
}

inline Vec load_words(const std::uint8_t* first, const std::uint8_t* second, int shift, int mask) {
    const __m128i bytes = _mm_insert_epi32(_mm_cvtsi32_si128(read_word(first)), read_word(second), 1);
    const __m256i codes = _mm256_srli_epi32(_mm256_cvtepu8_epi32(bytes), shift);
    return {_mm256_cvtepi32_ps(_mm256_and_si256(codes, _mm256_set1_epi32(mask)))};
}

inline void store_codes(std::int8_t* out, const Vec (&x)[BLOCK / LANES]) {
    const __m256i low = _mm256_packs_epi32(_mm256_cvtps_epi32(x[0].v), _mm256_cvtps_epi32(x[1].v));
    const __m256i high = _mm256_packs_epi32(_mm256_cvtps_epi32(x[2].v), _mm256_cvtps_epi32(x[3].v));
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);  // packing works within each half
    const __m256i codes = _mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), order);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out), codes);
}

// Hides a value from the optimiser. GCC would otherwise take all the products before any sum, or load all the codes
// before the loop over rows, and either way run out of registers.
#if defined(__GNUC__)
inline void pin(__m256i& sum) { asm volatile("" : "+x"(sum)); }
inline void pin(const __m256i*& address) { asm volatile("" : "+r"(address)); }
#else
template <class T>
inline void pin(T&) {}
#endif

template <class Format>
class Brick {
public:
    explicit Brick(const std::uint8_t* codes) : stored_(reinterpret_cast<const __m256i*>(codes)) {
        if constexpr (Format::BITS == 4) {
            const __m256i nibble = _mm256_set1_epi8(15);
            UNROLL for (int i = 0; i < COUNT / 2; ++i) {
                const __m256i both = _mm256_loadu_si256(stored_ + i);
                unpacked_[i] = _mm256_and_si256(both, nibble);
                unpacked_[i + COUNT / 2] = _mm256_and_si256(_mm256_srli_epi16(both, 4), nibble);
            }
        }
    }

    // With 4 bits a block's sum is at most 16 * 15 * 127 in each int16, so it is widened once, at the end. With 8
    // every pair of products is widened, and `round_blocks` has seen to it that a pair cannot saturate.
    template <int ROWS>
    void dots(const Rounded* x, Vec (&out)[ROWS][VECTORS]) const {
        constexpr bool NARROW = Format::BITS == 4;
        const auto widen = [](__m256i a) { return _mm256_madd_epi16(a, _mm256_set1_epi16(1)); };
        const __m256i* words = NARROW ? unpacked_ : stored_;
        pin(words);
        __m256i sums[ROWS][VECTORS];
        UNROLL for (int j = 0; j < BLOCK / WORD; ++j) {
            __m256i codes[VECTORS];
            UNROLL for (int v = 0; v < VECTORS; ++v) codes[v] = _mm256_loadu_si256(words + j * VECTORS + v);
            UNROLL for (int r = 0; r < ROWS; ++r) {
                const __m256i word = _mm256_set1_epi32(read_word(x[r].codes + WORD * j));
                UNROLL for (int v = 0; v < VECTORS; ++v) {
                    const __m256i pairs = _mm256_maddubs_epi16(codes[v], word);
                    __m256i& sum = sums[r][v];
                    if constexpr (NARROW) {
                        sum = j ? _mm256_add_epi16(sum, pairs) : pairs;
                    } else {
                        sum = j ? _mm256_add_epi32(sum, widen(pairs)) : widen(pairs);
                    }
                    pin(sum);
                }
            }
        }
        UNROLL for (int r = 0; r < ROWS; ++r) {
            UNROLL for (int v = 0; v < VECTORS; ++v)
                out[r][v] = {_mm256_cvtepi32_ps(NARROW ? widen(sums[r][v]) : sums[r][v])};
        }
    }

private:
    static constexpr int COUNT = BLOCK / WORD * VECTORS;
    const __m256i* stored_;
    __m256i unpacked_[COUNT];
};

#include "kernels/table.inl"

}  // namespace

const Kernels AVX2 = table("avx2");

}  // namespace sfumato
