// The ops. Each means what its namesake in ops/reference.py means. Arrays are contiguous, and module.cpp has checked them.
#pragma once

#include "matrix.h"

namespace sfumato {

// matmul.cpp

struct Routes {
    static constexpr Size NONE = -1;  // a choice that a GPU takes care of

    const Size* experts;   // [rows, top_k]
    const float* weights;  // [rows, top_k]
    Size top_k;
};

// Matrices that read the same input, one above the other.
using Parts = std::vector<Matrix>;

void linear(const Machine& machine, const float* x, Size rows, const Parts& weight, float* out, Size out_stride);
// [rows, 2 * width] -> [rows, width]
void gate(const Machine& machine, Activation activation, const float* gate_up, Size rows, Size width, float* out);
void route(const Machine& machine, const float* x, Size rows, const Matrix& router, const float* expert_scale,
           Size top_k, Size* experts, float* weights);
void experts(const Machine& machine, const float* x, Size rows, const Routes& routes, const Matrix& gate_up,
             const Matrix& down, Activation activation, float* out);
void mlp(const Machine& machine, const float* x, Size rows, const Matrix& gate_up, const Matrix& down,
         Activation activation, float* out);

// norms.cpp

struct Stream {
    const float* x;  // [rows, width]
    Size rows, width;
    float eps;
};

struct Branch {
    const float* values;  // [rows, parts, width]
    Size parts;
    const float* gain;  // null if it is not normed
};

struct Reader {
    const float* gain;
    float* out;  // [rows, width]
};

void norm(const Machine& machine, const Stream& stream, const Reader& reader);
void add_and_norm(const Machine& machine, const Stream& stream, const Branch& branch, float scalar,
                  const std::vector<Reader>& readers, float* out);
void merge_and_norm(const Machine& machine, const Stream& stream, const Branch& dense, const Branch& sparse,
                    const float* gain, float scalar, const Reader& reader, float* out);

// attention.cpp

struct Pages {
    Byte *keys, *values;          // [pages, page_size, kv_heads, head_size]
    bool heads_first;             // if so, the two middle axes change places
    bool halves;                  // float16, or float32
    const std::int32_t* table;    // [requests, table_width]
    const std::int32_t* lengths;  // [requests]
    Size page_size, kv_heads, head_size, requests, table_width;
    Size window;  // 0 in a global layer

    // The earliest token that is seen from `position`.
    Size horizon(Size position) const { return window ? std::max<Size>(0, position - window + 1) : 0; }

    Size token_bytes() const { return (heads_first ? 1 : kv_heads) * head_size * (halves ? 2 : 4); }

    // In bytes.
    Size offset(Size request, Size position, Size head) const {
        const Size page = table[request * table_width + position / page_size];
        const Size token = position % page_size, at = heads_first ? head * page_size + token : token * kv_heads + head;
        return (page * page_size * kv_heads + at) * head_size * (halves ? 2 : 4);
    }
};

struct Heads {
    Size count;
    Size projected;  // heads in a row of the projection. If that is `count`, nothing is stored
    const float *query_gain, *key_gain, *bias;  // each may be null
    const float *cos, *sin;  // [rows, head_size / 2]
    bool value_norm;
    float scale, eps;
};

// `tokens` is the number of rows that each request has.
void store(const Machine& machine, const float* projected, Size tokens, const Heads& heads, const Pages& pages,
           float* queries);
// A row sees to the end of its `block`: 1 is causal, and with 0 it sees all rows.
void attend(const Machine& machine, const float* queries, Size tokens, Size heads, const Pages& pages, Size block,
            float* out);

// expect.cpp

struct Share {
    Size token, row;
    float probability;
};

// Both add to rows of `out`: the first from whole rows of `probabilities`, the second from single tokens.
void expect_dense(const Machine& machine, const float* probabilities, Size stride, const std::vector<Size>& rows,
                  const Matrix& embedding, float* out);
void expect_sparse(const Machine& machine, std::vector<Share> shares, const Matrix& embedding, float* out);

// predict.cpp

struct Prediction {
    Size *best, *sample;
    float *entropy, *expected;
};

// A `cap` of 0 is none.
void logits(const Machine& machine, const float* hidden, Size rows, const Matrix& embedding, float cap, float* out);
void predict(const Machine& machine, const float* hidden, Size rows, const Matrix& embedding, float cap,
             const float* temperature, const float* uniform, const Prediction& out);

}  // namespace sfumato
