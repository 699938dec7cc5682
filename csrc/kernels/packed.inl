// Matmuls of packed weights and int8 activations, for every format and instruction set.
//
// Each step of the weights, a span or a superblock, meets all the rows before the next is fetched. So weights are read
// in the order they lie in and are decoded once, and any number of rows is done without padding, which matters for
// experts: each has its own. The loop over steps is not unrolled: it would outgrow the cache of decoded instructions.

template <class Format, int GROUPS = 1, bool LONE = true>
using Loop =
    std::conditional_t<Format::SUPERBLOCK, SuperblockLoop<Format, GROUPS, LONE>, SpanLoop<Format, GROUPS, LONE>>;

// As many rows at a time as the registers hold, then the rest; or only the FIRST such tile. The step stays in L1.
template <int ROWS, bool FIRST, class Step, class Results>
INLINE void add_rows(Step* step, const typename Step::Input* x, Size rows, Results results) {
    for (; rows >= ROWS; rows -= ROWS, x += ROWS, results += ROWS) {
        pin(step);
        step->template add<ROWS, FIRST>(x, results);
        if (FIRST || ROWS < ROWS_AT_ONCE) return;
    }
    if constexpr (ROWS > 1 + FIRST) add_rows<ROWS - 1, FIRST>(step, x, rows, results);
}

// For up to MOST rows. A lone row, as in decoding token by token, takes its codes straight from registers.
template <int MOST, class Format, int GROUPS>
void add_strip(Bricks strip, Size blocks, const Byte* rounded, Size rows, float (*results)[GROUPS * GROUP]) {
    using Step = Loop<Format, GROUPS, MOST == 1>;
    constexpr std::uint64_t BRICK = Shape<Format>::BRICK, STEPS = Step::STEPS;
    const auto* x = reinterpret_cast<const typename Step::Input*>(rounded);
    for (std::uint64_t i = 0; i < blocks * STEPS; ++i, x += rows) {
        // Where the scales end a brick, they are read before the rest of it.
        const Ahead ahead(strip.first, i * (BRICK / STEPS) + Format::PAIRS_AT * GROUP, blocks * BRICK, GROUPS);
        Step step({strip.first + i / STEPS * BRICK, strip.apart}, i % STEPS, ahead);
        if constexpr (MOST == 1) {
            step.template add<1, true>(x, results);
        } else if constexpr (MOST < ROWS_AT_ONCE) {
            add_rows<MOST, true>(&step, x, rows, results);
        } else {
            constexpr Size DONE = Format::SUPERBLOCK ? ROWS_AT_ONCE : 0;
            if constexpr (DONE > 0) add_rows<ROWS_AT_ONCE, true>(&step, x, rows, results);
            if (rows > DONE) add_rows<ROWS_AT_ONCE, false>(&step, x + DONE, rows - DONE, results + DONE);
        }
    }
}

template <int MOST, class Format, int GROUPS>
void multiply(const Byte* rounded, Size rows, Size blocks, const Byte* matrix, Size first, Size count, float* out,
              Size out_stride) {
    constexpr Size STRIP = GROUPS * GROUP;
    const Size group_bytes = blocks * Shape<Format>::BRICK;
    for (Size n = -(first % GROUP); n < count; n += STRIP) {
        alignas(64) float results[TILE][STRIP];
        memset(results, 0, rows * sizeof results[0]);
        const Size skipped = n < 0 ? -n : 0, kept = least(STRIP, count - n) - skipped;
        for (Size r = 0; r < rows; ++r)
            for (Size at = 0; at < kept; at += GROUP) prefetch(out + r * out_stride + n + skipped + at);
        // A last group that is alone is read twice.
        const Bricks strip{matrix + (first + n) / GROUP * group_bytes, count - n > GROUP ? group_bytes : 0};
        add_strip<MOST, Format, GROUPS>(strip, blocks, rounded, rows, results);
        for (Size r = 0; r < rows; ++r) {
            float* to = out + r * out_stride + n + skipped;
            if (kept == STRIP) {
                memcpy(to, results[r], sizeof results[r]);
            } else {
                memcpy(to, results[r] + skipped, kept * sizeof(float));
            }
        }
    }
}

template <class Format>
void matmul(const Byte* rounded, Size rows, Size blocks, const Byte* matrix, Size first, Size count, float* out,
            Size out_stride) {
    auto run = rows == 1 ? multiply<1, Format, 1> : multiply<TILE, Format, GROUPS_AT_ONCE>;
    // So few rows wait for memory, which is read faster as one stream than as two.
    if constexpr (GROUPS_AT_ONCE > 1)
        if (rows > 1 && rows <= 4) run = multiply<4, Format, 1>;
    run(rounded, rows, blocks, matrix, first, count, out, out_stride);
}
