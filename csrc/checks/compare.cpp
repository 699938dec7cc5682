// Compares each instruction set's kernels with the portable ones, which the Python tests compare with PyTorch.
// It needs no Python, so it can be cross-compiled and run under QEMU. Its argument names a set that must be there.
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>
#include <string>

#include "machine.h"

namespace {

using namespace sfumato;
using Floats = std::vector<float>;

std::mt19937 generator(0);
int failures = 0;

Floats normal(Size count, float spread = 1) {
    Floats values(count);
    for (float& value : values) value = std::normal_distribution<float>(0, spread)(generator);
    return values;
}

std::vector<const float*> rows_of(const Floats& values, Size width) {
    std::vector<const float*> rows;
    for (Size at = 0; at < Size(values.size()); at += width) rows.push_back(&values[at]);
    return rows;
}

// NaN must stand in the same places.
template <class Run>
void compare(const Kernels& kernels, const std::string& what, double tolerance, Run run) {
    const Floats ours = run(kernels), theirs = run(PORTABLE);
    double error = 0, size = 0;
    for (std::size_t i = 0; i < ours.size(); ++i) {
        if (std::isnan(ours[i]) && std::isnan(theirs[i])) continue;
        error += std::pow(double(ours[i]) - theirs[i], 2), size += std::pow(double(theirs[i]), 2);
    }
    if (size > 0 && error <= tolerance * tolerance * size) return;
    std::printf("%s: %s is off by %g\n", kernels.name, what.c_str(), std::sqrt(error / size));
    ++failures;
}

// Random bytes, drawn again until their values are of an ordinary size.
std::vector<Byte> random_blocks(const FormatKernels& format, Size count) {
    std::vector<Byte> blocks(count * format.bytes), brick(GROUP * format.bytes);
    Floats values(format.values);
    const Size lane = 0;
    for (Byte* block = blocks.data(); block < blocks.data() + blocks.size();) {
        std::generate_n(block, format.bytes, [] { return Byte(generator()); });
        if (format.widen) {
            format.widen(block, 1, values.data());
        } else {
            format.interleave(block, 1, 1, brick.data());
            format.decode(brick.data(), 1, &lane, 1, values.data());
        }
        const float squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0f);
        if (squares > 1 && squares < 1e4f) block += format.bytes;
    }
    return blocks;
}

void check_format(const Kernels& kernels, int index) {
    const FormatKernels& sizes = PORTABLE.formats[index];
    const Size blocks = sizes.widen ? 85 : 3, width = blocks * sizes.values, outputs = 2 * GROUP - 3;
    const std::vector<Byte> stored = random_blocks(sizes, outputs * blocks);
    if (sizes.widen) {
        const Floats x = normal(FEW_ROWS * width);
        for (Size rows : {Size(1), FEW_ROWS - 1})
            compare(kernels, sizes.name + (" x " + std::to_string(rows)), 2e-6, [&](const Kernels& k) {
                Floats out(rows * outputs);
                k.formats[index].matvec(rows_of(x, width).data(), rows, stored.data(), outputs, width, 32, out.data(),
                                        outputs);
                return out;
            });
        std::vector<const Byte*> vectors;
        for (Size n = 0; n < outputs; ++n) vectors.push_back(&stored[n * width * sizes.bytes]);
        compare(kernels, sizes.name + std::string(" attention"), 4e-6, [&](const Kernels& k) {
            const Byte* const* b = vectors.data();
            Floats scores(FEW_ROWS * DEPTH), out(FEW_ROWS * width);
            k.formats[index].few_dots(rows_of(x, width).data(), FEW_ROWS, b, b, outputs, width, scores.data());
            k.formats[index].few_mix(scores.data(), FEW_ROWS, b, b, outputs, width, out.data());
            return out;
        });
        return compare(kernels, sizes.name, 0, [&](const Kernels& k) {
            Floats out(outputs * blocks);
            k.formats[index].widen(stored.data(), out.size(), out.data());
            return out;
        });
    }
    const auto bricks = [&](const Kernels& k) {
        std::vector<Byte> out(2 * GROUP * blocks * sizes.bytes);
        for (Size first : {Size(0), GROUP}) {
            const Size at = first * blocks * sizes.bytes;
            k.formats[index].interleave(&stored[at], std::min(GROUP, outputs - first), blocks, &out[at]);
        }
        return out;
    };
    std::vector<Size> chosen(TILE);
    std::iota(chosen.rbegin(), chosen.rend(), 0);
    compare(kernels, sizes.name + std::string(" decode"), 1e-6, [&](const Kernels& k) {
        Floats out(GROUP * width);
        k.formats[index].decode(bricks(k).data(), blocks, chosen.data(), GROUP, out.data());
        return out;
    });
    compare(kernels, sizes.name + std::string(" in int16"), 1e-3, [&](const Kernels& k) {
        std::vector<Word> words(BLOCK * DEPTH / 2);
        Floats scales(BLOCK), out;
        k.formats[index].columns_to_shorts(bricks(k).data(), blocks, 2, width - BLOCK, words.data(), scales.data());
        for (std::size_t i = 0; i < words.size(); ++i)
            for (int shift : {0, 16}) out.push_back(std::int16_t(words[i] >> shift) * scales[i / (DEPTH / 2)]);
        return out;
    });

    // Whole numbers with a scale of 1 are rounded alike by every set, so their matmuls must agree closely.
    Floats any = normal(TILE * width), whole = any;
    for (std::size_t i = 0; i < whole.size(); ++i) whole[i] = i % 16 > 1 ? std::round(10 * any[i]) : i % 16 ? 0 : 127;
    any[(TILE - 2) * width + 5] = NAN;
    for (Size rows : {1, 2, 3, 7, 11, 15, 64})
        for (const Floats* x : {&any, &whole})
            compare(kernels, sizes.name + (" x " + std::to_string(rows)), x == &any ? 0.02 : 1e-5,
                    [&](const Kernels& k) {
                        const FormatKernels& format = k.formats[index];
                        const Size spans = width / format.span;
                        std::vector<Byte> rounded(TILE * spans * format.span_bytes), tile(rounded.size());
                        Floats out(rows * (outputs - 2));
                        format.round(x->data(), TILE * spans, rounded.data());
                        format.gather(rounded.data(), chosen.data(), rows, spans, tile.data());
                        format.matmul(tile.data(), rows, blocks, bricks(k).data(), 2, outputs - 2, out.data(),
                                       outputs - 2);
                        return out;
                    });
}

void check_floats(const Kernels& kernels, Size width) {
    const Size rows = 11, count = 9;
    const Floats a = normal(rows * width), b = normal(count * width), weights = normal(rows * DEPTH);
    const auto check = [&](const char* what, Size size, auto change) {
        const Floats start = normal(size, 8);
        compare(kernels, what + (" of " + std::to_string(width)), 2e-6, [&](const Kernels& k) {
            Floats out = start;
            change(k, out.data());
            return out;
        });
    };
    check("dots", rows * count, [&](const Kernels& k, float* out) {
        k.dots(rows_of(a, width).data(), rows, rows_of(b, width).data(), count, width, out, count);
    });
    check("mix", rows * width, [&](const Kernels& k, float* out) {
        k.mix(weights.data(), rows, rows_of(b, width).data(), count, width, out, width);
    });
    check("narrow", width, [&](const Kernels& k, float* x) {
        std::vector<std::uint16_t> halves(width);
        k.narrow(x, width, halves.data());
        std::copy(halves.begin(), halves.end(), x);
    });
    check("add", width, [&](const Kernels& k, float* x) { k.add(a.data(), 0.3f, width, x); });
    check("norm", width, [&](const Kernels& k, float* x) { k.norm(x, a.data(), 1e-6f, width, x); });
    check("gelu", width, [&](const Kernels& k, float* x) { k.gate(Activation::GELU_TANH, x, a.data(), width); });
    check("silu", width, [&](const Kernels& k, float* x) { k.gate(Activation::SILU, x, a.data(), width); });
    check("rope", 2 * width, [&](const Kernels& k, float* x) { k.rope(x, a.data(), b.data(), 0.3f, width); });
    check("temper with no cap", width, [&](const Kernels& k, float* x) { k.temper(x, 0, 0.6f, width); });
    check("temper", width, [&](const Kernels& k, float* x) { k.temper(x, 30, 0.6f, width); });
    check("softmax", width + 2, [&](const Kernels& k, float* x) {
        const Mass mass = k.exponentiate(x, k.highest(x, width), width);
        x[width] = mass.total, x[width + 1] = mass.moment;
    });
    check("NaN", width + 2, [&](const Kernels& k, float* x) {
        x[width / 2] = NAN;
        k.temper(x, 30, 1, width);
        x[width] = k.highest(x, width);
    });
}

// One block of attention, whole, since the order of a key's words is the instruction set's own.
void check_shorts(const Kernels& kernels, Size lanes) {
    const Size count = 22, size = 96, stride = 5 * GROUP;
    const Floats queries = normal(lanes * size, 0.2f), cached = normal(2 * count * size), ones(stride + size, 1);
    std::vector<std::uint16_t> halves(cached.size());
    PORTABLE.narrow(cached.data(), cached.size(), halves.data());
    std::vector<const Byte*> vectors;
    for (Size n = 0; n < 2 * count; ++n) vectors.push_back(reinterpret_cast<const Byte*>(&halves[n * size]));
    compare(kernels, "attention in int16 x " + std::to_string(lanes), 2e-4, [&](const Kernels& k) {
        std::vector<Word> rows(lanes * size / 2), columns(size * stride), words(count * size), weights(count * stride);
        Floats own(stride), scales(count), scores(count * stride), top(stride, -1e30f), total(stride), shrink(stride);
        for (Size lane = 0; lane < lanes; ++lane) {
            own[lane] = k.shorts.key(&queries[lane * size], false, size, &rows[lane * size / 2]);
            for (Size i = 0; i < size / 2; ++i) columns[i * stride + lane] = rows[lane * size / 2 + i];
        }
        for (Size n = 0; n < count; ++n) scales[n] = k.shorts.key(vectors[n], true, size, &words[n * size]);
        k.shorts.matmul({words.data(), columns.data(), size, 1, count, size / 2, lanes, stride, scales.data(),
                         own.data(), nullptr, scores.data()});
        if (Floats few(scores.size()); lanes <= FEW_ROWS) {
            k.shorts.few_scores(rows.data(), own.data(), lanes, vectors.data(), vectors.data(), count, size, stride,
                                few.data());
            if (few != scores) return Floats(size * lanes);
        }
        k.shorts.softmax(scores.data(), count, lanes, stride, top.data(), total.data(), shrink.data());
        k.shorts.values(&vectors[count], vectors.data(), count, size, size, words.data(), scales.data());
        k.shorts.weights(scores.data(), scales.data(), count, lanes, stride, weights.data(), own.data());
        Floats mixed(size * stride, 0.5f), out;
        k.shorts.matmul({words.data(), weights.data(), 1, size, size, count / 2, lanes, stride, ones.data(), own.data(),
                         ones.data(), mixed.data()});
        for (Size i = 0; i < size * lanes; ++i) out.push_back(mixed[i / lanes * stride + i % lanes] / total[i % lanes]);
        return out;
    });
}

}  // namespace

int main(int, char** arguments) {
    bool found = false;
    for (const Kernels* kernels : instruction_sets()) {
        if (kernels == &PORTABLE) continue;
        found |= arguments[1] && kernels->name == std::string(arguments[1]);
        for (int format = F32; format < FORMATS; ++format) check_format(*kernels, format);
        for (Size width : {7, 64, 109}) check_floats(*kernels, width);
        for (Size lanes : {1, 3, 8, 33, 77}) check_shorts(*kernels, lanes);
        std::printf("%s: checked\n", kernels->name);
    }
    if (!found) std::printf("the instruction set that was asked for is missing\n");
    return failures || !found;
}
