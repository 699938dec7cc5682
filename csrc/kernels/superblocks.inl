// The matmul's inner loop for Q4_K and Q6_K, whose scales are integers within 256 columns.
//
// Scaling a sum competes with the dot products for the multipliers. Here a lane of two int16 sums, a "fold", takes two
// multiplications where floats would take four, and the totals stay integers until the superblock ends.

template <class Format, int GROUPS, bool LONE>
struct SuperblockLoop {
    using S = Shape<Format>;
    using Input = RoundedSuperblock<Format>;
    static constexpr int WIDTH = GROUPS * VECTORS, STEPS = 1;  // the latter to a brick
    static constexpr int FOLDS = Input::FOLDS, RUN_WORDS = Format::RUN / WORD;
    static constexpr int TURNS = S::SPANS / 2, TURN_WORDS = 2 * S::WORDS;  // of the loop that is not unrolled

    Ints own[TURNS][TURN_WORDS][WIDTH], multiples[FOLDS][WIDTH], minimums[TURNS][WIDTH];
    const Bricks bricks;
    const Ahead ahead;

    INLINE SuperblockLoop(Bricks from, unsigned, Ahead coming) : bricks(from), ahead(coming) {
        for (int v = 0; v < WIDTH; ++v) {
            const Lanes rows = from[v];
            const auto multiple = [=](int run) ALWAYS { return Format::multiple(rows, run / S::RUNS, run % S::RUNS); };
            UNROLL for (int fold = 0; fold < FOLDS; ++fold)
                multiples[fold][v] = NARROW_SUMS ? pair(multiple(fold), multiple(fold))
                                                 : pair(multiple(2 * fold + 1), multiple(2 * fold));
            if constexpr (Format::OFFSETS) {
                UNROLL for (int i = 0; i < TURNS; ++i)
                    minimums[i][v] = pair(Format::minimum(rows, 2 * i), Format::minimum(rows, 2 * i + 1));
            }
        }
    }

    // Adds the superblock's share to the results of ROWS rows. The FIRST rows decode the codes for the rest.
    template <int ROWS, bool FIRST>
    INLINE void add(const Input* x, float (*results)[GROUPS * GROUP]) {
        Ints all_totals[ROWS][WIDTH], (*totals)[WIDTH] = all_totals;
        const auto keep_in_memory = [&]() ALWAYS {  // or GCC would spill the sums, which change far more often
            if constexpr (2 * ROWS * WIDTH + WIDTH >= REGISTERS) pin(totals);
        };
        UNROLL for (int i = 0; i < ROWS * WIDTH; ++i) totals[i / WIDTH][i % WIDTH] = splat_int(0);
        const Bricks from = bricks;
        const Ahead coming = ahead;
        ROLLED for (unsigned turn = 0; turn < TURNS; ++turn) {
            Ints sums[ROWS][WIDTH] = {};
            UNROLL for (int first = 0; first < TURN_WORDS; first += RUN_WORDS) {
                const int run = first / RUN_WORDS;
                const Size fold = Size(turn) * (FOLDS / TURNS) + (NARROW_SUMS ? run : run / 2);
                // Where sums are int32, the first run's moves to the high half, and the second's grows under it.
                const bool ends_fold = NARROW_SUMS || run % 2;
                UNROLL for (int i = 0; i < ROWS * WIDTH; ++i) {
                    const Word start = Format::CENTRE ? x[i / WIDTH].starts[fold] : NARROW_SUMS ? 0 : SHORT_BIAS;
                    Ints& sum = sums[i / WIDTH][i % WIDTH];
                    sum = NARROW_SUMS ? splat_int(start) : ends_fold ? (sum << 16) + splat_int(start) : splat_int(0);
                }
                const Size at = (Size(turn) * TURN_WORDS + first) * WORD;
                add_dots<RUN_WORDS, LONE, false>(sums, x, at, [&](int i, int v) ALWAYS {
                    const int j = first + i;
                    if constexpr (!FIRST) return own[turn][j][v];
                    if (v == 0) coming.fetch<GROUPS, S::BRICK / TURNS, TURN_WORDS>(turn, j);
                    const Ints codes = codes_of<Format, LONE>(from[v], 2 * turn + j / S::WORDS, j % S::WORDS);
                    if constexpr (ROWS == ROWS_AT_ONCE) own[turn][j][v] = codes;
                    return codes;
                });
                keep_in_memory();
                UNROLL for (int i = 0; i < ROWS * WIDTH * ends_fold; ++i) {
                    const int r = i / WIDTH, v = i % WIDTH;
                    const Ints by = times_shorts(multiples[fold][v], splat_int(x[r].multiples[fold]));
                    Ints total = dot_shorts(totals[r][v], sums[r][v] ^ splat_int(NARROW_SUMS ? 0 : SHORT_BIAS), by);
                    pin(total), totals[r][v] = total;
                }
            }
        }
        keep_in_memory();
        UNROLL for (int v = 0; v < WIDTH; ++v) {
            const Vec scale = Format::scale(from[v], 0);
            UNROLL for (int r = 0; r < ROWS; ++r) {
                float* const to = results[r] + v * LANES;
                Vec result = mul_add(to_float(totals[r][v]), scale * splat(x[r].scale), load(to));
                if constexpr (Format::OFFSETS) {
                    Ints offset = splat_int(0);
                    UNROLL for (int i = 0; i < TURNS; ++i)
                        offset = dot_shorts(offset, minimums[i][v], splat_int(x[r].sums[i]));
                    result = mul_add(to_float(offset), Format::offset_scale(from[v]) * splat(x[r].sum_scale), result);
                }
                store(to, result);
            }
        }
    }
};
