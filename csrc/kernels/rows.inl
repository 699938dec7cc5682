// Work along one row: norms, activation functions and the pieces of a softmax. NaN passes through all of them.

// e^x = power * (1 + rest). Kept apart so that e^x - 1 is accurate near zero too.
struct Exponential {
    Vec power, rest;
};

// For |x| < 87.
inline Exponential exponential(Vec x) {
    const Vec biased = mul_add(x, splat(1.44269504f), splat(ROUNDER + 127));  // ends in the exponent's bits
    const Vec n = biased - splat(ROUNDER + 127);
    // ln 2 in two parts, the first short enough for its product with n to be exact.
    const Vec r = mul_add(n, splat(-3.19461849e-5f), mul_add(n, splat(-0.693115234375f), x));
    Vec series = splat(1.0f / 5040);  // Taylor's; |r| < 0.35, so the next term is below float32's precision
    series = mul_add(series, r, splat(1.0f / 720));
    series = mul_add(series, r, splat(1.0f / 120));
    series = mul_add(series, r, splat(1.0f / 24));
    series = mul_add(series, r, splat(1.0f / 6));
    series = mul_add(series, r, splat(1.0f / 2));
    return {as_float(as_ints(biased) << 23), mul_add(series, r * r, r)};
}

inline Vec tanh_of(Vec x) {
    const Exponential e = exponential(smaller(splat(20), larger(splat(-20), x + x)));
    const Vec less_one = mul_add(e.power, e.rest, e.power - splat(1));
    return less_one / (less_one + splat(2));
}

// Calls `step(start, length)` for each vector of a row. Whole vectors get a loop of their own, free of tests.
template <class Step>
inline void sweep(Size count, Step step) {
    Size i = 0;
    for (; i + LANES <= count; i += LANES) step(i, LANES);
    if (i < count) step(i, count - i);
}

void add(const float* x, float factor, Size count, float* out) {
    sweep(count, [=](Size i, Size n) {
        store_some(out + i, n, mul_add(load_some(x + i, n), splat(factor), load_some(out + i, n)));
    });
}

void norm(const float* x, const float* gain, float eps, Size count, float* out) {
    Vec squares = splat(0);
    sweep(count, [&](Size i, Size n) {
        const Vec value = load_some(x + i, n);
        squares = squares + value * value;
    });
    const Vec factor = splat(1 / sqrtf(sum(squares) / float(count) + eps));
    sweep(count, [=](Size i, Size n) {
        const Vec unit = load_some(x + i, n) * factor;
        store_some(out + i, n, gain ? unit * load_some(gain + i, n) : unit);
    });
}

void gate(Activation activation, float* gate, const float* up, Size count) {
    if (activation == Activation::SILU)
        return sweep(count, [=](Size i, Size n) {
            const Vec x = load_some(gate + i, n);
            const Exponential e = exponential(smaller(splat(60), larger(splat(-60), splat(0) - x)));
            store_some(gate + i, n, x / mul_add(e.power, e.rest, e.power + splat(1)) * load_some(up + i, n));
        });
    sweep(count, [=](Size i, Size n) {
        const Vec x = load_some(gate + i, n), half = x * splat(0.5f);
        const Vec inner = x * mul_add(x * x, splat(0.797884561f * 0.044715f), splat(0.797884561f));
        store_some(gate + i, n, mul_add(half, tanh_of(inner), half) * load_some(up + i, n));
    });
}

void rope(float* x, const float* cos, const float* sin, float scale, Size half) {
    sweep(half, [=](Size i, Size n) {
        const Vec low = load_some(x + i, n), high = load_some(x + half + i, n);
        const Vec c = load_some(cos + i, n), s = load_some(sin + i, n);
        store_some(x + i, n, mul_add(low, c, splat(0) - high * s) * splat(scale));
        store_some(x + half + i, n, mul_add(high, c, low * s) * splat(scale));
    });
}

void temper(float* x, float cap, float temperature, Size count) {
    if (cap == 0)
        return sweep(count, [=](Size i, Size n) { store_some(x + i, n, load_some(x + i, n) / splat(temperature)); });
    const Vec before = splat(1 / cap), after = splat(cap / temperature);
    sweep(count, [=](Size i, Size n) { store_some(x + i, n, tanh_of(load_some(x + i, n) * before) * after); });
}

float highest(const float* x, Size count) {
    Vec top = splat(x[0]), poison = splat(0);
    sweep(count, [&](Size i, Size n) {
        const Vec value = load_some(x + i, n, x[0]);
        top = larger(top, value);
        poison = poison + value * splat(0);
    });
    return largest(top) + sum(poison);
}

constexpr float FLOOR = -60;  // e to less counts as zero, so that later matmuls meet no slow subnormal numbers

// e^d, for d up to 0.
INLINE Vec weight_of(Vec d) {
    const Exponential e = exponential(larger(splat(FLOOR), d));
    return zero_if_less(mul_add(e.power, e.rest, e.power), d, splat(FLOOR));
}

Mass exponentiate(float* x, float top, Size count) {
    Vec total = splat(0), moment = splat(0);
    sweep(count, [&](Size i, Size n) {
        const Vec d = load_some(x + i, n, -INFINITY) - splat(top), weight = weight_of(d);
        store_some(x + i, n, weight);
        total = total + weight;
        moment = mul_add(weight, larger(splat(FLOOR), d), moment);
    });
    return {sum(total), sum(moment)};
}
