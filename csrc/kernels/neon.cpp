// The primitives for 64-bit Arm with dot products. portable.cpp says what each means, and avx2.cpp what to beware of.
#include <arm_neon.h>
#include <math.h>
#include <string.h>

#include "kernels/kernels.h"

namespace sfumato {
namespace {

#include "kernels/neon.inl"
#include "kernels/table.inl"

}  // namespace

const Kernels NEON = table("neon");

}  // namespace sfumato
