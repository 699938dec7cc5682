// Each block format, as a recipe for one kernel. The layouts are those of quant/decode.py.
//
//     weight = (code - CENTRE - ZERO) * multiple * scale + offset
//
// A block is cut into spans, each with one `scale` and `offset`. In a superblock the scale is the same for all, and
// each run (a span, or half of one) has an integer `multiple` of it. Codes are unsigned. CENTRE and ZERO differ in when
// they are taken off: ZERO at the end, for nothing; CENTRE at the start of each run, which costs an addition and halves
// the range that the run's sum needs. Less both, no code is larger than MAX_CODE.

// The rows of a brick that one vector covers. Places are given as bytes into the file's block.
struct Lanes {
    const Byte* brick;
    Size first;

    INLINE Ints word(Size at) const { return load_ints(brick + at * GROUP + first * WORD); }
    INLINE Ints pair(Size at) const { return load_shorts(brick + at * GROUP + first * 2); }
    INLINE Vec half(Size at) const { return load_halves(brick + at * GROUP + first * 2); }

    // COUNT bits of each byte of a word, from bit `from` on.
    template <int COUNT>
    INLINE Ints bits(Size at, int from) const {
        return word(at) >> from & splat_int(0x01010101u * ((1 << COUNT) - 1));
    }
};

struct Defaults {
    static constexpr int VALUES = 32, SPAN = 32, RUN = 32, CENTRE = 0, ZERO = 0;
    static constexpr bool OFFSETS = false, SUPERBLOCK = false;
    static constexpr int WHOLE_BYTES_AT = 0;       // if codes have all 8 bits: where they begin
    static constexpr int PAIRS_AT = 0, PAIRS = 1;  // the 16-bit fields; the rest are words

    static std::uint32_t stored(int, std::uint32_t word) { return word; }  // a last say on each word, at load
    static INLINE Vec scale(Lanes rows, unsigned) { return rows.half(0); }
};

// `codes` gives word j of a span: its values 4 j to 4 j + 3.
struct Q4_0 : Defaults {
    static constexpr int BYTES = 18, ZERO = 8, MAX_CODE = 8;
    static INLINE Ints codes(Lanes rows, unsigned, int j) { return rows.bits<4>(2 + j % 4 * WORD, j & 4); }
};

template <int FLOATS>
struct Q5 : Defaults {
    static constexpr int PAIRS = FLOATS, FIFTHS = 2 * FLOATS, BYTES = FIFTHS + 20, CENTRE = 16, MAX_CODE = 16;

    // The file has the fifth bits in order. We want word j's in bit j of each byte: a transposition of 8 by 4.
    static std::uint32_t stored(int at, std::uint32_t word) {
        if (at != FIFTHS) return word;
        std::uint32_t moved = 0;
        for (int i = 0; i < WORD; ++i) {
            std::uint32_t bits = word >> i & 0x11111111;
            bits = (bits | bits >> 3) & 0x03030303, bits = (bits | bits >> 6) & 0x000F000F;
            moved |= ((bits | bits >> 12) & 0xFF) << 8 * i;
        }
        return moved;
    }
    static INLINE Ints codes(Lanes rows, unsigned, int j) {
        const Ints fifths = j < 4 ? rows.word(FIFTHS) << (4 - j) : rows.word(FIFTHS) >> (j - 4);
        return rows.bits<4>(FIFTHS + 4 + j % 4 * WORD, j & 4) | (fifths & splat_int(0x10101010));
    }
};

using Q5_0 = Q5<1>;

struct Q5_1 : Q5<2> {
    static constexpr bool OFFSETS = true;
    static INLINE Vec offset(Lanes rows, unsigned) { return mul_add(rows.half(0), splat(CENTRE), rows.half(2)); }
};

struct Q8_0 : Defaults {
    static constexpr int BYTES = 34, ZERO = 128, MAX_CODE = 128, WHOLE_BYTES_AT = 2;
    static std::uint32_t stored(int, std::uint32_t word) { return word ^ 0x80808080; }
    static INLINE Ints codes(Lanes rows, unsigned, int j) { return rows.word(2 + j * WORD); }
};

template <int BITS>
struct WithMins : Defaults {
    static constexpr int VALUES = 256, BYTES = 16 + 32 * BITS, PAIRS = 2;
    static constexpr bool OFFSETS = true;

    static INLINE Ints codes(Lanes rows, unsigned span, int j) {
        const Ints low = rows.bits<4>(BYTES - 128 + span / 2 * Size(32) + j * WORD, span % 2 * 4);
        return BITS == 4 ? low : low | rows.bits<1>(16 + j * WORD, span) << 4;
    }
    // A multiple of d if `which` is 0, or of m if it is 1.
    static INLINE Ints six_bits(Lanes rows, unsigned span, int which) {
        const Ints own = rows.word(4 + 4 * which) >> span % 4 * 8, rest = rows.word(12) >> span % 4 * 8;
        return span < 4 ? own & splat_int(63) : (rest >> 4 * which & splat_int(15)) | (own >> 2 & splat_int(48));
    }
    static INLINE Ints minimum(Lanes rows, unsigned span) { return six_bits(rows, span, 1); }
    static INLINE Vec offset_scale(Lanes rows) { return splat(0) - rows.half(2); }
    static INLINE Vec offset(Lanes rows, unsigned span) { return to_float(minimum(rows, span)) * offset_scale(rows); }
};

struct Q4_K : WithMins<4> {
    static constexpr int MAX_CODE = 15, MAX_MULTIPLE = 63;
    static constexpr bool SUPERBLOCK = SUPERBLOCKS;
    static INLINE Ints multiple(Lanes rows, unsigned span, int) { return six_bits(rows, span, 0); }
    static INLINE Vec scale(Lanes rows, unsigned span) {
        return SUPERBLOCK ? rows.half(0) : to_float(multiple(rows, span, 0)) * rows.half(0);
    }
};

// Read span by span: a run's sum fits in an int16 only if it is centred, and the centre is then part of the offset.
struct Q5_K : WithMins<5> {
    static constexpr int CENTRE = 16, MAX_CODE = 16;
    static INLINE Vec scale(Lanes rows, unsigned span) { return to_float(six_bits(rows, span, 0)) * rows.half(0); }
    static INLINE Vec offset(Lanes rows, unsigned span) {
        return scale(rows, span) * splat(CENTRE) + WithMins::offset(rows, span);
    }
};

struct Q6_K : Defaults {
    static constexpr int VALUES = 256, RUN = 16, BYTES = 210, PAIRS_AT = 208, CENTRE = 32;
    static constexpr int MAX_CODE = 32, MAX_MULTIPLE = 128;
    static constexpr bool SUPERBLOCK = SUPERBLOCKS;

    static INLINE Ints codes(Lanes rows, unsigned span, int j) {
        const Size half = span / 4;
        return rows.bits<4>(64 * half + span % 2 * 32 + j * WORD, span % 4 / 2 * 4) |
               rows.bits<2>(128 + 32 * half + j * WORD, span % 4 * 2) << 4;
    }
    static INLINE Ints multiple(Lanes rows, unsigned span, int run) {
        const Ints byte = rows.word(192 + span / 2 * WORD) >> (span % 2 * 16 + run * 8) & splat_int(255);
        return (byte ^ splat_int(128)) + splat_int(-128);
    }
    static INLINE Vec scale(Lanes rows, unsigned) { return rows.half(208); }
};

struct IQ4 : Defaults {
    static constexpr int ZERO = 128, MAX_CODE = 127;
    static constexpr Byte CODES[16] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};
};

struct IQ4_NL : IQ4 {
    static constexpr int BYTES = 18;
    static INLINE Ints codes(Lanes rows, unsigned, int j) { return look_up(CODES, Q4_0::codes(rows, 0, j)); }
};

struct Odd : Defaults {
    static constexpr int CENTRE = 15, MAX_CODE = 15;
    static constexpr Byte CODES[16] = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
};

template <class Table>
struct XS : Table {
    static constexpr int VALUES = 256, BYTES = 136, PAIRS = 2;

    static INLINE Ints codes(Lanes rows, unsigned span, int j) {
        return look_up(Table::CODES, rows.bits<4>(8 + span * Size(16) + j % 4 * WORD, j & 4));
    }
    static INLINE Vec scale(Lanes rows, unsigned span) {
        const Ints low = rows.word(4) >> 4 * span & splat_int(15), high = rows.pair(2) >> 2 * span & splat_int(3);
        return to_float((low | high << 4) + splat_int(-32)) * rows.half(0);
    }
};

using IQ4_XS = XS<IQ4>;
using Odd4 = XS<Odd>;

// Twice an FP4 number is an integer from -12 to 12.
struct FP4 : Defaults {
    static constexpr int MAX_CODE = 12;
    static constexpr Byte CODES[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
};

struct MXFP4 : FP4 {
    static constexpr int BYTES = 17, CENTRE = 12, PAIRS = 0;  // an odd first byte is a field of its own

    static INLINE Ints codes(Lanes rows, unsigned, int j) {
        return look_up(CODES, rows.bits<4>(1 + j % 4 * WORD, j & 4));
    }
    static INLINE Vec scale(Lanes rows, unsigned) {
        return as_float(load_bytes(rows.brick + rows.first) << 23) * splat(0.5f);
    }
};

struct NVFP4 : FP4 {
    static constexpr int SPAN = 16, RUN = 16, BYTES = 18, ZERO = 12;

    static INLINE Ints codes(Lanes rows, unsigned span, int j) {
        return look_up(CODES, rows.bits<4>(2 + j * WORD, 4 * span));
    }
    static INLINE Vec scale(Lanes rows, unsigned span) { return from_fp8(rows.pair(0) >> 8 * span) * splat(0.5f); }
};

template <int BITS>
struct Affine : Defaults {
    static constexpr int VALUES = 64, BYTES = 4 + 8 * BITS, PAIRS = 2, WHOLE_BYTES_AT = BITS == 8 ? 4 : 0;
    static constexpr int MAX_CODE = (1 << BITS) - 1;
    static constexpr bool OFFSETS = true;

    static INLINE Ints codes(Lanes rows, unsigned span, int j) {
        return BITS == 8 ? rows.word(4 + 32 * span + j * WORD) : rows.bits<4>(4 + j * WORD, 4 * span);
    }
    static INLINE Vec offset(Lanes rows, unsigned) { return rows.half(2); }
};

// What a code, less CENTRE and ZERO, is multiplied by.
template <class Format>
INLINE Vec run_scale(Lanes rows, unsigned span, [[maybe_unused]] int run) {
    Vec scale = Format::scale(rows, span);
    if constexpr (Format::SUPERBLOCK || Format::RUN < Format::SPAN)
        scale = scale * to_float(Format::multiple(rows, span, run));
    return scale;
}

// What follows from a format, and from the instruction set.
template <class Format>
struct Shape {
    static constexpr int SPANS = Format::VALUES / Format::SPAN, RUNS = Format::SPAN / Format::RUN;
    static constexpr int WORDS = Format::SPAN / WORD, BRICK = GROUP * Format::BYTES;

    // With narrow sums two int16 share a run: for 4-bit codes each gets at most 16 * 15 * 127, and CENTRE keeps 5 and 6
    // bits in range too. Whole bytes leave no room, so each word's products are widened.
    static constexpr bool WHOLE_BYTES = Format::MAX_CODE >= 127, WIDEN_EACH = NARROW_SUMS && WHOLE_BYTES;

    // A span of two runs is zipped, two values at a time. A lane's lower sum is then one run's and its upper the other's,
    // so widening applies both multiples.
    static constexpr bool ZIPPED = RUNS > 1 && !Format::SUPERBLOCK;
    static_assert(!ZIPPED || NARROW_SUMS);

    // Where the dot product takes signed codes, whole bytes are moved down by this much.
    static constexpr int LOWERED = SIGNED_CODES && WHOLE_BYTES ? 128 : 0;
    static constexpr int ZERO = Format::OFFSETS ? 0 : Format::ZERO - LOWERED;
};
