// The primitives that Arm's instruction sets share.

constexpr Size LANES = 4;
constexpr int REGISTERS = 32, ROWS_AT_ONCE = 4, GROUPS_AT_ONCE = 1;
constexpr bool NARROW_SUMS = false, SIGNED_CODES = true, QUICK_SHORTS = false, SUPERBLOCKS = true;

struct Vec {
    float32x4_t v;
};

INLINE Vec splat(float x) { return {vdupq_n_f32(x)}; }
INLINE Vec load(const float* p) { return {vld1q_f32(p)}; }
INLINE void store(float* p, Vec a) { vst1q_f32(p, a.v); }
INLINE Vec operator+(Vec a, Vec b) { return {vaddq_f32(a.v, b.v)}; }
INLINE Vec operator-(Vec a, Vec b) { return {vsubq_f32(a.v, b.v)}; }
INLINE Vec operator*(Vec a, Vec b) { return {vmulq_f32(a.v, b.v)}; }
INLINE Vec operator/(Vec a, Vec b) { return {vdivq_f32(a.v, b.v)}; }
INLINE Vec mul_add(Vec a, Vec b, Vec c) { return {vfmaq_f32(c.v, a.v, b.v)}; }
INLINE Vec larger(Vec a, Vec b) { return {vmaxq_f32(a.v, b.v)}; }
INLINE Vec smaller(Vec a, Vec b) { return {vminq_f32(a.v, b.v)}; }
INLINE Vec swap_pairs(Vec a) { return {vrev64q_f32(a.v)}; }
INLINE Vec zero_if_less(Vec x, Vec a, Vec b) { return {vbslq_f32(vcltq_f32(a.v, b.v), vdupq_n_f32(0), x.v)}; }
INLINE float sum(Vec a) { return vaddvq_f32(a.v); }
INLINE float largest(Vec a) { return vmaxvq_f32(a.v); }

INLINE void add_sums(Vec a, Vec b, Vec c, Vec d, float* out) {
    store(out, load(out) + Vec{vpaddq_f32(vpaddq_f32(a.v, b.v), vpaddq_f32(c.v, d.v))});
}

INLINE uint8x8_t load_64(const void* p) { return vld1_u8(static_cast<const Byte*>(p)); }
INLINE Vec load_halves(const Byte* p) { return {vcvt_f32_f16(vreinterpret_f16_u8(load_64(p)))}; }
INLINE void store_halves(void* p, Vec a) { vst1_u8(static_cast<Byte*>(p), vreinterpret_u8_f16(vcvt_f16_f32(a.v))); }

struct Ints {
    uint32x4_t v;
};

INLINE Ints splat_int(std::uint32_t x) { return {vdupq_n_u32(x)}; }
INLINE Ints load_ints(const void* p) { return {vreinterpretq_u32_u8(vld1q_u8(static_cast<const Byte*>(p)))}; }
INLINE Ints load_shorts(const void* p) { return {vmovl_u16(vreinterpret_u16_u8(load_64(p)))}; }
INLINE void store_ints(void* p, Ints a) { vst1q_u8(static_cast<Byte*>(p), vreinterpretq_u8_u32(a.v)); }
INLINE Ints operator+(Ints a, Ints b) { return {vaddq_u32(a.v, b.v)}; }
INLINE Ints operator&(Ints a, Ints b) { return {vandq_u32(a.v, b.v)}; }
INLINE Ints operator|(Ints a, Ints b) { return {vorrq_u32(a.v, b.v)}; }
INLINE Ints operator^(Ints a, Ints b) { return {veorq_u32(a.v, b.v)}; }
INLINE Ints operator<<(Ints a, int bits) { return {vshlq_u32(a.v, vdupq_n_s32(bits))}; }
INLINE Ints operator>>(Ints a, int bits) { return a << -bits; }
INLINE Vec to_float(Ints a) { return {vcvtq_f32_s32(vreinterpretq_s32_u32(a.v))}; }
INLINE Vec as_float(Ints a) { return {vreinterpretq_f32_u32(a.v)}; }
INLINE Ints as_ints(Vec a) { return {vreinterpretq_u32_f32(a.v)}; }

INLINE Ints load_bytes(const void* p) {
    std::uint32_t four;
    memcpy(&four, p, sizeof four);
    return {vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(four))))};
}

INLINE void store_bytes(void* p, Ints a) {
    const uint16x4_t shorts = vmovn_u32(a.v);
    const std::uint32_t four = vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(shorts, shorts))), 0);
    memcpy(p, &four, sizeof four);
}

INLINE Ints look_up(const Byte* table, Ints a) {
    return {vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table), vreinterpretq_u8_u32(a.v)))};
}

INLINE Ints dot(Ints sum, Ints codes, Ints x) {
    const int32x4_t more =
        vdotq_s32(vreinterpretq_s32_u32(sum.v), vreinterpretq_s8_u32(codes.v), vreinterpretq_s8_u32(x.v));
    return {vreinterpretq_u32_s32(more)};
}
INLINE Ints widened(Ints sum) { return sum; }
INLINE int16x8_t shorts(Ints a) { return vreinterpretq_s16_u32(a.v); }
INLINE Ints dot_shorts(Ints sum, Ints a, Ints b) {
    const int32x4_t low = vmull_s16(vget_low_s16(shorts(a)), vget_low_s16(shorts(b)));
    return sum + Ints{vreinterpretq_u32_s32(vpaddq_s32(low, vmull_high_s16(shorts(a), shorts(b))))};
}
INLINE int sum(Ints a) { return int(vaddvq_u32(a.v)); }
INLINE Ints times_shorts(Ints a, Ints b) { return {vreinterpretq_u32_s16(vmulq_s16(shorts(a), shorts(b)))}; }
INLINE Ints pair(Ints low, Ints high) { return {vsliq_n_u32(low.v, high.v, 16)}; }

#if defined(__GNUC__)
INLINE void pin(Ints& a) { asm volatile("" : "+w"(a.v)); }
#else
INLINE void pin(Ints&) {}
#endif
