// The primitives for 64-bit Arm with int8 matrix instructions. avx2.cpp says what to beware of.
#include <arm_neon.h>
#include <math.h>
#include <string.h>

#include "kernels/kernels.h"

#define MATRIX_DOTS

namespace sfumato {
namespace {

#include "kernels/neon.inl"

// Two words of four rows, as eight bytes of the first two rows or of the last two.
INLINE Ints zip_words(Ints a, Ints b, bool last) { return {last ? vzip2q_u32(a.v, b.v) : vzip1q_u32(a.v, b.v)}; }

// The first halves of two vectors, or the last.
INLINE Ints zip_halves(Ints a, Ints b, bool last) {
    const uint64x2_t left = vreinterpretq_u64_u32(a.v), right = vreinterpretq_u64_u32(b.v);
    return {vreinterpretq_u32_u64(last ? vzip2q_u64(left, right) : vzip1q_u64(left, right))};
}

// Adds the products of two rows of activations and two of codes, eight bytes each: a row of activations to each half.
INLINE Ints matrix_dot(Ints sums, Ints codes, Ints x) {
    const int32x4_t more =
        vmmlaq_s32(vreinterpretq_s32_u32(sums.v), vreinterpretq_s8_u32(x.v), vreinterpretq_s8_u32(codes.v));
    return {vreinterpretq_u32_s32(more)};
}

#include "kernels/table.inl"

}  // namespace

const Kernels I8MM = table("i8mm");

}  // namespace sfumato
