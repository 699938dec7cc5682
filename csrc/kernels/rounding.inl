// Activations as int8, in the form that one format's matmul reads. Each run of 32 or 16 has its own scale, so one of
// Gemma's outliers coarsens only its neighbours.

struct RunSums {
    float all;   // of the codes
    Word start;  // that times -CENTRE, in the form of `dot`'s sum
};

template <class Format>
INLINE RunSums round_run(const float* x, float scale, std::int8_t* codes) {
    static constexpr float FIRST_PAIRS[16] = {1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 0, 0};
    const auto start = [](float sum) { return Word(sum == sum ? -Format::CENTRE * int(sum) : 0); };
    const Vec inverse = splat(scale > 1e-36f ? 1 / scale : 0);
    Vec sums = splat(0);
    UNROLL for (int i = 0; i < Format::RUN; i += LANES) {
        const Vec biased = mul_add(load(x + i), inverse, splat(ROUNDER));
        store_bytes(codes + i, as_ints(biased));
        sums = sums + (biased - splat(ROUNDER));
    }
    const float all = sum(sums), first = Format::CENTRE && NARROW_SUMS ? sum(sums * load(FIRST_PAIRS)) : 0;
    return {all, NARROW_SUMS ? pair(start(first), start(all - first)) : start(all)};
}

// The most that a run's magnitudes may add up to, less what rounding may add, if its sum is to fit an int16.
template <class Format>
constexpr float RUN_ROOM = 32767 / Format::MAX_CODE - Format::RUN;

template <class Format>
struct RoundedSpan {
    std::int8_t codes[Format::SPAN];
    float scale;
    float total;  // of the rounded values, for the weights' offset to multiply; or that times -ZERO
    Word start;

    INLINE void set(const float* x) {
        Vec reach = splat(0), poison = splat(0);
        UNROLL for (int i = 0; i < Format::SPAN; i += LANES) {
            const Vec value = load(x + i);
            reach = larger(reach, magnitude(value));
            // Two neighbouring products are added in an int16. If the sum of the two activations is in range too,
            // that is at most 255 * 128, whatever the weights are. It costs a third of a bit.
            if constexpr (Shape<Format>::WIDEN_EACH) reach = larger(reach, magnitude(value + swap_pairs(value)));
            poison = mul_add(value, splat(0), poison);  // NaN unless all are finite
        }
        scale = largest(reach) / 127 + sum(poison);
        if constexpr (Shape<Format>::ZIPPED) return set_zipped(x);
        const RunSums sums = round_run<Format>(x, scale, codes);
        total = sums.all * scale * (Format::OFFSETS ? 1 : -Shape<Format>::ZERO), start = sums.start;
    }

    INLINE void set_zipped(const float* x) {
        constexpr int RUN = Format::RUN;
        for (int run = 0; run < 2; ++run) {
            Vec sizes = splat(0);
            UNROLL for (int i = 0; i < RUN; i += LANES) sizes = sizes + magnitude(load(x + run * RUN + i));
            if (const float needed = sum(sizes) / RUN_ROOM<Format>; needed > scale) scale = needed;
        }
        std::int8_t runs[2][RUN];
        const Word a = round_run<Format>(x, scale, runs[0]).start, b = round_run<Format>(x + RUN, scale, runs[1]).start;
        total = 0, start = pair(a + (a >> 16), b + (b >> 16));
        UNROLL for (int i = 0; i < RUN; ++i) memcpy(codes + 2 * i, runs[i % 2] + i / 2 * 2, 2);
    }
};

// Like the weights', a run's scale is an integer multiple of the superblock's, so the matmul stays in integers for 256
// columns. The scales are large enough that, whatever the weights, a run's sum fits an int16 and the whole an int32.
template <class Format>
struct RoundedSuperblock {
    static constexpr int RUN = Format::RUN, RUNS = Format::VALUES / RUN, MAX_MULTIPLE = 255;
    static constexpr int FOLDS = NARROW_SUMS ? RUNS : RUNS / 2;  // the int16 sums of two runs fill a lane, or of one

    std::int8_t codes[Format::VALUES];
    Word multiples[FOLDS], starts[Format::CENTRE ? FOLDS : 1];
    Word sums[Format::OFFSETS ? RUNS / 2 : 1];  // of each run's rounded values, as int16 with `sum_scale`
    float scale, sum_scale;

    INLINE void set(const float* x) {
        constexpr float ROOM = INT32_MAX / (Format::MAX_CODE * Format::MAX_MULTIPLE) - Format::VALUES * MAX_MULTIPLE;
        float needs[RUNS], most = 0, all = 0;
        for (int run = 0; run < RUNS; ++run) {
            Vec reach = splat(0), sizes = splat(0);
            UNROLL for (int i = 0; i < RUN; i += LANES) {
                const Vec size = magnitude(load(x + run * RUN + i));
                reach = larger(reach, size), sizes = sizes + size;
            }
            const float size = sum(sizes);
            needs[run] = greatest(largest(reach) * (1.0f / 127), size * (1 / RUN_ROOM<Format>));
            most = greatest(most, needs[run]), all += size;
        }
        if (!(all < INFINITY && most > 1e-33f)) {
            memset(this, 0, sizeof *this);
            scale = all * 0;  // NaN unless all are finite
            return;
        }
        scale = most / least(Size(most / all * ROOM), MAX_MULTIPLE);

        Word own[RUNS], begin[RUNS];
        float totals[RUNS], reach = 1;
        for (int run = 0; run < RUNS; ++run) {
            own[run] = Word(needs[run] / scale + 0.999f);
            const RunSums rounded = round_run<Format>(x + run * RUN, scale * own[run], codes + run * RUN);
            begin[run] = rounded.start, totals[run] = rounded.all * own[run];
            reach = greatest(reach, greatest(totals[run], -totals[run]));
        }
        for (int fold = 0; fold < FOLDS; ++fold) {
            const int high = NARROW_SUMS ? fold : 2 * fold, low = high + !NARROW_SUMS;
            multiples[fold] = pair(own[low], own[high]);
            if (Format::CENTRE) starts[fold] = NARROW_SUMS ? begin[low] : (begin[high] << 16) + begin[low] + SHORT_BIAS;
        }
        const auto narrowed = [by = 32767 / reach](float total) {
            const float biased = total * by + ROUNDER;
            return read_word(&biased);
        };
        for (int i = 0; i < RUNS / 2 * Format::OFFSETS; ++i)
            sums[i] = pair(narrowed(totals[2 * i]), narrowed(totals[2 * i + 1]));
        sum_scale = reach / 32767 * scale;
    }
};

template <class Input>
void round_all(const float* x, Size count, Byte* to) {
    for (Size i = 0; i < count; ++i) reinterpret_cast<Input*>(to)[i].set(x + i * sizeof(Input::codes));
}

template <class Input>
void gather(const Byte* x, const Size* chosen, Size rows, Size spans, Byte* out) {
    for (Size r = 0; r < rows; ++r)
        for (Size s = 0; s < spans; ++s)
            memcpy(out + (s * rows + r) * sizeof(Input), x + (chosen[r] * spans + s) * sizeof(Input), sizeof(Input));
}
