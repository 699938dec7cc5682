// Norms and residuals, a row at a time, so that nothing in between leaves the cache.
#include "ops/ops.h"

namespace sfumato {
namespace {

constexpr Size NORM_WORK = 8;  // a norm of one value takes about as long as this many multiply-adds

void norm_branch(const Kernels& kernels, const Stream& stream, const Branch& branch, Size row, float* out) {
    const float* values = branch.values + row * branch.parts * stream.width;
    std::copy_n(values, stream.width, out);
    for (Size part = 1; part < branch.parts; ++part) kernels.add(values + part * stream.width, 1, stream.width, out);
    if (branch.gain) kernels.norm(out, branch.gain, stream.eps, stream.width, out);
}

}  // namespace

void norm(const Machine& machine, const Stream& stream, const Reader& reader) {
    const Size width = stream.width;
    machine.for_rows(stream.rows, NORM_WORK * width, [&](Size row) {
        machine.kernels.norm(stream.x + row * width, reader.gain, stream.eps, width, reader.out + row * width);
    });
}

void add_and_norm(const Machine& machine, const Stream& stream, const Branch& branch, float scalar,
                  const std::vector<Reader>& readers, float* out) {
    const Kernels& kernels = machine.kernels;
    const Size width = stream.width;
    machine.for_rows(stream.rows, (1 + readers.size()) * NORM_WORK * width, [&](Size row) {
        float* x = out + row * width;
        norm_branch(kernels, stream, branch, row, x);
        kernels.add(stream.x + row * width, 1, width, x);
        if (scalar != 1)
            for (Size i = 0; i < width; ++i) x[i] *= scalar;
        for (const Reader& reader : readers) kernels.norm(x, reader.gain, stream.eps, width, reader.out + row * width);
    });
}

void merge_and_norm(const Machine& machine, const Stream& stream, const Branch& dense, const Branch& sparse,
                    const float* gain, float scalar, const Reader& reader, float* out) {
    const Kernels& kernels = machine.kernels;
    const Size width = stream.width;
    machine.for_rows(stream.rows, 4 * NORM_WORK * width, [&](Size row) {
        float *x = out + row * width, *normed = reader.out + row * width;
        norm_branch(kernels, stream, dense, row, x);
        norm_branch(kernels, stream, sparse, row, normed);  // free until the last line
        kernels.add(normed, 1, width, x);
        kernels.norm(x, gain, stream.eps, width, x);
        const float* before = stream.x + row * width;
        for (Size i = 0; i < width; ++i) x[i] = (before[i] + x[i]) * scalar;
        kernels.norm(x, reader.gain, stream.eps, width, normed);
    });
}

}  // namespace sfumato
