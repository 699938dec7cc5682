// The mean embedding under a distribution, in float32. A task takes a strip of columns through the whole vocabulary.
#include "ops/ops.h"

namespace sfumato {

constexpr Size COLUMNS = 384;  // most in a strip, which keeps its decoded tokens and its sums in L2

void expect_dense(const Machine& machine, const float* probabilities, const std::vector<Size>& rows,
                  const Matrix& embedding, float* out) {
    if (rows.empty()) return;
    const Size count = rows.size(), vocab = embedding.rows, hidden = embedding.width;
    const Size step = machine.share(hidden, 1, BLOCK, COLUMNS);
    machine.run(pieces(hidden, step), count * vocab * hidden, [&](Size task) {
        const Size first = task * step, width = std::min(step, hidden - first);
        const Buffer<float> weights(count * DEPTH), decoded(DEPTH * width), sums(count * width);
        std::fill_n(sums.data(), count * width, 0.0f);
        for (Size start = 0; start < vocab; start += DEPTH) {
            const Size tokens = std::min(DEPTH, vocab - start);
            const float* vectors[DEPTH];
            for (Size n = 0; n < tokens; ++n)
                vectors[n] = embedding.read(machine.kernels, start + n, first, width, decoded.data() + n * width);
            for (Size r = 0; r < count; ++r)
                std::copy_n(probabilities + rows[r] * vocab + start, tokens, weights.data() + r * DEPTH);
            machine.kernels.mix(weights.data(), count, vectors, tokens, width, sums.data(), width);
        }
        for (Size r = 0; r < count; ++r)
            machine.kernels.add(sums.data() + r * width, 1, width, out + rows[r] * hidden + first);
    });
}

void expect_sparse(const Machine& machine, std::vector<Share> shares, const Matrix& embedding, float* out) {
    // In the order of the tokens, each is decoded once for all rows, and each group of rows is fetched once.
    std::sort(shares.begin(), shares.end(), [](const Share& a, const Share& b) { return a.token < b.token; });
    const Size hidden = embedding.width, step = machine.share(hidden, 1, BLOCK, COLUMNS);
    machine.run(pieces(hidden, step), 4 * shares.size() * hidden, [&](Size task) {
        const Size first = task * step, width = std::min(step, hidden - first);
        const Buffer<float> decoded(width);
        const float* vector = nullptr;
        Size token = -1;
        for (const Share& share : shares) {
            if (share.token != token)
                vector = embedding.read(machine.kernels, share.token, first, width, decoded.data());
            token = share.token;
            machine.kernels.add(vector, share.probability, width, out + share.row * hidden + first);
        }
    });
}

}  // namespace sfumato
