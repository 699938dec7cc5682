// The matmul's inner loop for formats that have a floating-point scale for each span.

template <class Format, int GROUPS, bool LONE>
struct SpanLoop {
    using S = Shape<Format>;
    using Input = RoundedSpan<Format>;
    static constexpr int WIDTH = GROUPS * VECTORS, STEPS = S::SPANS;  // the latter to a brick
    static constexpr bool IN_PLACE = Format::WHOLE_BYTES_AT && !S::LOWERED;

    // One span of the bricks, decoded.
    Ints own[S::WORDS][WIDTH], multiples[WIDTH];
    Vec scales[WIDTH], offsets[WIDTH];
    const Byte* in_place[GROUPS];

    INLINE SpanLoop(Bricks bricks, unsigned span, Ahead ahead) {
        ahead.fetch<GROUPS, S::BRICK / STEPS>(0, 0);
        UNROLL for (int group = 0; group < GROUPS * IN_PLACE; ++group)
            in_place[group] = bricks[group * VECTORS].brick + (Format::WHOLE_BYTES_AT + span * Format::SPAN) * GROUP;
        const auto word = [=](int j, int v) ALWAYS { return codes_of<Format, LONE>(bricks[v], span, j); };
        UNROLL for (int i = 0; i < S::WORDS * WIDTH * !IN_PLACE; ++i) {
            const int j = i / WIDTH, v = i % WIDTH;
            if constexpr (S::ZIPPED) {
                const Ints a = word(j / 2, v), b = word(j / 2 + S::WORDS / 2, v);
                own[j][v] = j % 2 ? a >> 16 | (b & splat_int(0xFFFF0000)) : pair(a, b);
            } else {
                own[j][v] = word(j, v);
            }
        }
        UNROLL for (int v = 0; v < WIDTH; ++v) {
            if constexpr (S::ZIPPED)
                multiples[v] = pair(Format::multiple(bricks[v], span, 0), Format::multiple(bricks[v], span, 1));
            scales[v] = Format::scale(bricks[v], span);
            if constexpr (Format::OFFSETS) offsets[v] = Format::offset(bricks[v], span);
            if constexpr (Format::OFFSETS && S::LOWERED) offsets[v] = mul_add(scales[v], splat(S::LOWERED), offsets[v]);
        }
    }

    // Adds the span's share to the results of ROWS rows.
    template <int ROWS, bool>
    INLINE void add(const Input* x, float (*results)[GROUPS * GROUP]) const {
        Ints sums[ROWS][WIDTH];
        UNROLL for (int i = 0; i < ROWS * WIDTH; ++i)
            sums[i / WIDTH][i % WIDTH] = splat_int(Format::CENTRE ? x[i / WIDTH].start : 0);
        add_dots<S::WORDS, LONE, S::WIDEN_EACH>(sums, x, 0, [&](int j, int v) ALWAYS {
            return IN_PLACE ? load_ints(in_place[v / VECTORS] + (j * GROUP + v % VECTORS * LANES) * WORD) : own[j][v];
        });
        UNROLL for (int r = 0; r < ROWS; ++r) {
            const Vec scale = splat(x[r].scale), sum = splat(x[r].total);
            UNROLL for (int v = 0; v < WIDTH; ++v) {
                const Vec total = to_float(S::ZIPPED       ? dot_shorts(splat_int(0), sums[r][v], multiples[v])
                                           : S::WIDEN_EACH ? sums[r][v]
                                                           : widened(sums[r][v]));
                Vec result = load(results[r] + v * LANES);
                if constexpr (Format::OFFSETS) result = mul_add(offsets[v], sum, result);
                result = mul_add(S::ZERO ? mul_add(total, scale, sum) : total * scale, scales[v], result);
                store(results[r] + v * LANES, result);
            }
        }
    }
};
