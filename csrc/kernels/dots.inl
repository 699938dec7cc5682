// The dot products of a tile: some rows of activations, each with some vectors of codes.

// Word j of a span, as `add_dots` wants it. A LONE row has no use for matrix instructions.
template <class Format, bool LONE>
INLINE Ints codes_of(Lanes rows, unsigned span, int j) {
    const auto word = [=](int i) ALWAYS {
        const Ints codes = Format::codes(rows, span, i);
        return Shape<Format>::LOWERED ? codes ^ splat_int(0x80808080) : codes;
    };
#ifdef MATRIX_DOTS
    if constexpr (!LONE) return zip_words(word(j & ~1), word(j | 1), j % 2);
#endif
    return word(j);
}

// Adds WORDS words to each sum: codes(j, v) with the activations from byte `at` on. With WIDEN, the sums are int32 even
// where `dot`'s are not.
template <int WORDS, bool LONE, bool WIDEN, int ROWS, int WIDTH, class Input, class Codes>
INLINE void add_dots(Ints (&sums)[ROWS][WIDTH], const Input* x, Size at, Codes codes) {
#ifdef MATRIX_DOTS
    if constexpr (!LONE) {
        constexpr int PAIRS = (ROWS + 1) / 2;
        const auto second = [](int p) { return 2 * p + (2 * p + 1 < ROWS); };  // an odd row is its own partner
        Ints tiles[PAIRS][WIDTH][2];
        UNROLL for (int i = 0; i < PAIRS * WIDTH * 2; ++i) {
            const int p = i / 2 / WIDTH, v = i / 2 % WIDTH;
            tiles[p][v][i % 2] = zip_halves(sums[2 * p][v], sums[second(p)][v], i % 2);
        }
        UNROLL for (int j = 0; j < WORDS; j += 2) {
            Ints rows[PAIRS];
            const auto words = [=](int r) ALWAYS { return load_ints(x[r].codes + at + j / 4 * 4 * WORD); };
            UNROLL for (int p = 0; p < PAIRS; ++p) rows[p] = zip_halves(words(2 * p), words(second(p)), j / 2 % 2);
            UNROLL for (int i = 0; i < WIDTH * 2; ++i) {
                const Ints some = codes(j + i % 2, i / 2);
                UNROLL for (int p = 0; p < PAIRS; ++p)
                    pin(tiles[p][i / 2][i % 2] = matrix_dot(tiles[p][i / 2][i % 2], some, rows[p]));
            }
        }
        UNROLL for (int i = 0; i < ROWS * WIDTH; ++i) {
            const int r = i / WIDTH, v = i % WIDTH;
            sums[r][v] = zip_halves(tiles[r / 2][v][0], tiles[r / 2][v][1], r % 2);
        }
        return;
    }
#endif
    UNROLL for (int j = 0; j < WORDS; ++j) {
        Ints some[WIDTH];
        UNROLL for (int v = 0; v < WIDTH; ++v) pin(some[v] = codes(j, v));
        UNROLL for (int r = 0; r < ROWS; ++r) {
            const Ints word = splat_int(read_word(x[r].codes + at + j * WORD));
            UNROLL for (int v = 0; v < WIDTH; ++v) {
                Ints& sum = sums[r][v];
                pin(sum = WIDEN ? sum + widened(dot(splat_int(0), some[v], word)) : dot(sum, some[v], word));
            }
        }
    }
}
