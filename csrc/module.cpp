// The boundary with Python. Everything is checked here, so that the ops can trust their arguments.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <numeric>

#include "arrays.h"
#include "ops/ops.h"

namespace nb = nanobind;

namespace sfumato {
namespace {

using Arrays = std::vector<Array>;
using Optional = std::optional<Array>;

template <class Names>
int position(const Names& names, const std::string& name) {
    const auto found = std::find(names.begin(), names.end(), name);
    if (found == names.end()) throw std::invalid_argument("there are no kernels for " + name + " here");
    return int(found - names.begin());
}

std::vector<std::string> instruction_set_names() {
    std::vector<std::string> names;
    for (const Kernels* kernels : instruction_sets()) names.push_back(kernels->name);
    return names;
}

std::vector<std::string> format_names() {
    std::vector<std::string> names;
    for (const FormatKernels& format : PORTABLE.formats) names.push_back(format.name);
    return names;
}

// A stack of matrices, with the arrays that keep it alive. A lone matrix is a stack of one.
struct Stack : Matrix {
    Array array;
    std::optional<Array> row_factors;
    Size count;

    // `stored` is uint8 [count, groups, blocks, bytes of a brick] if the format is packed, else [count, rows, width,
    // bytes of a value]. `scales` is float32 [count, rows].
    Stack(const Array& stored, const std::string& name, Size height, const std::optional<Array>& scales)
        : Matrix{position(format_names(), name), nullptr, height, 0, 0, nullptr},
          array(stored),
          row_factors(scales),
          count(extent(stored, 0)) {
        require(stored.size() > 0 && rows > 0 && rows <= Size(stored.size()), "a weight must not be empty");
        const Size group = packed() ? GROUP : 1, blocks = extent(stored, 2);
        data = view<Byte>(stored, "a weight", {count, pieces(rows, group), blocks, group * sizes().bytes});
        width = blocks * sizes().values, bytes = stored.size() / count;
        require(format != F32 || reinterpret_cast<std::uintptr_t>(data) % alignof(float) == 0,
                "a weight must be aligned");
        require(format != F32 || !scales, "float32 weights take no factors");
        if (scales) factors = view<float>(*scales, "factors", {count, rows});
    }

    const Matrix& alone() const {
        require(count == 1, "a weight must be one matrix, not a stack");
        return *this;
    }
};

void require_mlp(const Stack& gate_up, const Stack& down) {
    require(gate_up.rows == 2 * down.width && gate_up.count == down.count, "gate_up and down do not fit each other");
}

Activation activation_named(const std::string& name) {
    require(name == "silu" || name == "gelu_tanh", "the activation must be silu or gelu_tanh");
    return name == "silu" ? Activation::SILU : Activation::GELU_TANH;
}

float cap_of(std::optional<float> cap) {
    require(!cap || *cap > 0, "the soft cap must be positive");
    return cap.value_or(0);
}

const float* vector_or_null(const Optional& array, const char* name, Size size) {
    return array ? view<float>(*array, name, {size}) : nullptr;
}

Stream stream_of(const Array& x, float eps) {
    const Size rows = extent(x, 0), width = extent(x, 1);
    return {view<float>(x, "x", {rows, width}), rows, width, eps};
}

float* like(const Stream& stream, const Array& array, const char* name) {
    return view<float>(array, name, {stream.rows, stream.width});
}

const float* gain_of(const Stream& stream, const Array& gain) { return view<float>(gain, "a gain", {stream.width}); }

// The cache as a pass of `rows` rows sees it. Pages behind the window may be gone, so they are not checked.
Pages pages_of(const Arrays& cache, Size window, Size rows) {
    require(cache.size() == 4, "a cache is keys, values, a table and lengths");
    const Array &keys = cache[0], &values = cache[1], &table = cache[2], &lengths = cache[3];
    const std::vector<Size> shape{extent(keys, 0), extent(keys, 1), extent(keys, 2), extent(keys, 3)};
    const Size requests = extent(table, 0), width = extent(table, 1);
    const bool halves = keys.dtype() == nb::dtype<std::int16_t>();  // as float16 crosses
    const bool heads_first = keys.stride(2) > keys.stride(1);
    const auto bytes = [&](const Array& array, const char* name) {
        return static_cast<Byte*>(halves ? (void*)view<std::int16_t>(array, name, shape, heads_first)
                                         : view<float>(array, name, shape, heads_first));
    };
    const Pages pages{bytes(keys, "keys"), bytes(values, "values"), heads_first, halves,
                      view<std::int32_t>(table, "the page table", {requests, width}),
                      view<std::int32_t>(lengths, "lengths", {requests}),
                      shape[1], shape[2], shape[3], requests, width, window};
    require(keys.size() > 0 && window >= 0, "the cache is empty, or its window is negative");
    require(requests > 0 && rows % requests == 0, "every request must have the same number of rows");
    for (Size request = 0; request < requests; ++request) {
        const Size length = pages.lengths[request], end = pieces(length + rows / requests, pages.page_size);
        require(length >= 0 && end <= width, "a request does not fit in its page table");
        const Size first = pages.horizon(length) / pages.page_size;
        require_indices(pages.table + request * width + first, end - first, shape[0], "page");
    }
    return pages;
}

namespace checked {

void interleave(const Machine& machine, const Array& blocks, const Stack& out) {
    require(out.packed(), "out must be packed");
    const Size count = out.width / out.sizes().values, bytes = out.sizes().bytes;
    const Byte* from = view<Byte>(blocks, "blocks", {out.count, out.rows, count, bytes});
    for (Size i = 0; i < out.count; ++i)
        sfumato::interleave(machine, out, from + i * out.rows * count * bytes,
                            static_cast<Byte*>(out.array.data()) + i * out.bytes);
}

// Rows are numbered through the whole stack.
void decode(const Machine& machine, const Stack& weight, const Array& rows, const Array& out) {
    require(weight.packed(), "the weight must be packed");
    const Size count = extent(rows, 0), *chosen = view<Size>(rows, "rows", {count});
    require_indices(chosen, count, weight.count * weight.rows, "row");
    float* to = view<float>(out, "out", {count, weight.width});
    machine.for_rows(pieces(count, GROUP), 8 * GROUP * weight.width, [&](Size task) {
        const Size end = std::min(count, (task + 1) * GROUP);
        for (Size i = task * GROUP, some; i < end; i += some) {  // those in the same matrix together
            const Size matrix = chosen[i] / weight.rows;
            Size own[GROUP];
            const float* decoded[GROUP];
            for (some = 0; i + some < end && chosen[i + some] / weight.rows == matrix; ++some)
                own[some] = chosen[i + some] % weight.rows;
            weight[matrix].read(machine.kernels, own, some, 0, weight.width, to + i * weight.width, decoded);
        }
    });
}

void linear(const Machine& machine, const Array& x, const std::vector<Stack>& weight, const Array& out) {
    require(!weight.empty(), "a weight needs at least one part");
    const Size rows = extent(x, 0), width = weight[0].width;
    Parts parts;
    Size outputs = 0;
    for (const Stack& part : weight) {
        require(part.width == width, "a weight's parts must be equally wide");
        parts.push_back(part.alone()), outputs += part.rows;
    }
    sfumato::linear(machine, view<float>(x, "x", {rows, width}), rows, parts, view<float>(out, "out", {rows, outputs}),
                    outputs);
}

void gate(const Machine& machine, const Array& gate_up, const std::string& activation, const Array& out) {
    const Size rows = extent(out, 0), width = extent(out, 1);
    sfumato::gate(machine, activation_named(activation), view<float>(gate_up, "gate_up", {rows, 2 * width}), rows,
                  width, view<float>(out, "out", {rows, width}));
}

void mlp(const Machine& machine, const Array& x, const Stack& gate_up, const Stack& down,
         const std::string& activation, const Array& out) {
    const Size rows = extent(x, 0);
    require_mlp(gate_up, down);
    sfumato::mlp(machine, view<float>(x, "x", {rows, gate_up.width}), rows, gate_up.alone(), down,
                 activation_named(activation), view<float>(out, "out", {rows, down.rows}));
}

void route(const Machine& machine, const Array& x, const Stack& router, const Array& expert_scale,
           const Array& experts, const Array& weights) {
    const Size rows = extent(x, 0), top_k = extent(experts, 1);
    require(0 < top_k && top_k <= router.rows, "top_k must be from 1 to the number of experts");
    sfumato::route(machine, view<float>(x, "x", {rows, router.width}), rows, router.alone(),
                   view<float>(expert_scale, "expert_scale", {router.rows}), top_k,
                   view<Size>(experts, "experts", {rows, top_k}), view<float>(weights, "weights", {rows, top_k}));
}

void experts(const Machine& machine, const Array& x, const Array& chosen, const Array& weights, const Stack& gate_up,
             const Stack& down, const std::string& activation, const Array& out) {
    const Size rows = extent(x, 0), top_k = extent(chosen, 1);
    const Routes routes{view<Size>(chosen, "experts", {rows, top_k}), view<float>(weights, "weights", {rows, top_k}),
                        top_k};
    require(top_k > 0, "a row needs at least one expert");
    require_mlp(gate_up, down);
    require_indices(routes.experts, rows * top_k, down.count, "expert", Routes::NONE);
    sfumato::experts(machine, view<float>(x, "x", {rows, gate_up.width}), rows, routes, gate_up, down,
                     activation_named(activation), view<float>(out, "out", {rows, down.rows}));
}

void norm(const Machine& machine, const Array& x, const Array& gain, float eps, const Array& out) {
    const Stream stream = stream_of(x, eps);
    sfumato::norm(machine, stream, {gain_of(stream, gain), like(stream, out, "out")});
}

// `gain` is the branch's; `gains` and `normed` are the readers'.
void add_and_norm(const Machine& machine, const Array& x, const Array& branch, const Optional& gain,
                  const Optional& scalar, const Arrays& gains, float eps, const Array& out, const Arrays& normed) {
    require(gains.size() == normed.size(), "each gain needs one output");
    const Stream stream = stream_of(x, eps);
    std::vector<Reader> readers;
    for (std::size_t i = 0; i < gains.size(); ++i)
        readers.push_back({gain_of(stream, gains[i]), like(stream, normed[i], "normed")});
    const Branch added{like(stream, branch, "branch"), 1, vector_or_null(gain, "a gain", stream.width)};
    const float factor = scalar ? *view<float>(*scalar, "scalar", {1}) : 1;
    sfumato::add_and_norm(machine, stream, added, factor, readers, like(stream, out, "out"));
}

void merge_and_norm(const Machine& machine, const Array& x, const Array& dense, const Array& sparse,
                    const Arrays& gains, const Array& scalar, float eps, const Array& out, const Array& normed) {
    const Stream stream = stream_of(x, eps);
    const Size parts = extent(sparse, 1);
    require(gains.size() == 4, "the gains are the MLP's, the experts', their sum's and the reader's");
    require(parts > 0, "sparse must have at least one part");
    sfumato::merge_and_norm(
        machine, stream, {like(stream, dense, "dense"), 1, gain_of(stream, gains[0])},
        {view<float>(sparse, "sparse", {stream.rows, parts, stream.width}), parts, gain_of(stream, gains[1])},
        gain_of(stream, gains[2]), *view<float>(scalar, "scalar", {1}),
        {gain_of(stream, gains[3]), like(stream, normed, "normed")}, like(stream, out, "out"));
}

void store(const Machine& machine, const Array& projected, const Array& cos, const Array& sin,
           const Optional& query_gain, const Optional& key_gain, const Optional& bias, bool value_norm, float scale,
           float eps, const Arrays& cache, Size window, const Array& queries) {
    const Size rows = extent(projected, 0), count = extent(queries, 1);
    const Pages pages = pages_of(cache, window, rows);
    const Size size = pages.head_size, all = extent(projected, 1) / size;
    require(size % 2 == 0, "the head size must be even");
    require(all == count || all == count + pages.kv_heads || all == count + 2 * pages.kv_heads,
            "projected does not fit the heads");
    const Heads heads{count, all,
                      vector_or_null(query_gain, "query_gain", size), vector_or_null(key_gain, "key_gain", size),
                      vector_or_null(bias, "bias", all * size),
                      view<float>(cos, "cos", {rows, size / 2}), view<float>(sin, "sin", {rows, size / 2}),
                      value_norm, scale, eps};
    sfumato::store(machine, view<float>(projected, "projected", {rows, all * size}), rows / pages.requests, heads,
                   pages, view<float>(queries, "queries", {rows, count, size}));
}

void attend(const Machine& machine, const Array& queries, const Arrays& cache, Size window, Size block,
            const Array& out) {
    const Size rows = extent(queries, 0), heads = extent(queries, 1);
    const Pages pages = pages_of(cache, window, rows);
    require(heads % pages.kv_heads == 0, "each key head must serve the same number of query heads");
    require(block >= 0, "block must not be negative");
    sfumato::attend(machine, view<float>(queries, "queries", {rows, heads, pages.head_size}), rows / pages.requests,
                    heads, pages, block, view<float>(out, "out", {rows, heads * pages.head_size}));
}

void logits(const Machine& machine, const Array& hidden, const Stack& embedding, std::optional<float> cap,
            const Array& out) {
    const Size rows = extent(hidden, 0);
    sfumato::logits(machine, view<float>(hidden, "hidden", {rows, embedding.width}), rows, embedding.alone(),
                    cap_of(cap), view<float>(out, "out", {rows, embedding.rows}));
}

void expect(const Machine& machine, const Array& probabilities, const Stack& embedding, const Array& out) {
    const Size rows = extent(probabilities, 0);
    const float* from = view<float>(probabilities, "probabilities", {rows, embedding.rows});
    float* to = view<float>(out, "out", {rows, embedding.width});
    std::vector<Size> all(rows);
    std::iota(all.begin(), all.end(), 0);
    std::fill_n(to, rows * embedding.width, 0.0f);
    expect_dense(machine, from, embedding.rows, all, embedding.alone(), to);
}

void predict(const Machine& machine, const Array& hidden, const Stack& embedding, std::optional<float> cap,
             const Array& temperature, const Array& uniform, const Array& best, const Array& sample,
             const Array& entropy, const Array& expected) {
    const Size rows = extent(hidden, 0);
    const Prediction out{view<Size>(best, "best", {rows}), view<Size>(sample, "sample", {rows}),
                         view<float>(entropy, "entropy", {rows}),
                         view<float>(expected, "expected", {rows, embedding.width})};
    sfumato::predict(machine, view<float>(hidden, "hidden", {rows, embedding.width}), rows, embedding.alone(),
                     cap_of(cap), view<float>(temperature, "temperature", {rows}),
                     view<float>(uniform, "uniform", {rows}), out);
}

}  // namespace checked

// Calls to make again. Each keeps its arrays alive, and checks them anew.
struct Tape {
    std::vector<std::function<void(const Machine&)>> calls;
};

struct Recorder : Machine {
    Tape* tape;  // or null
};

// The op as a method that releases the GIL, and that is also written to the machine's tape.
template <class... Arguments>
auto method(void (*op)(const Machine&, Arguments...)) {
    return [op](const Recorder& self, Arguments... arguments) {
        if (self.tape) self.tape->calls.push_back([=](const Machine& machine) { op(machine, arguments...); });
        const nb::gil_scoped_release unlocked;
        op(self, arguments...);
    };
}

void replay(const Recorder& self, const Tape& tape) {
    const nb::gil_scoped_release unlocked;
    for (const auto& call : tape.calls) call(self);
}

// A tape for a GPU's driver to replay, on a thread of its own. It has run once, so only a lack of memory can stop it.
struct HostCall {
    Machine machine;
    Tape tape;

    static void run(void* self) noexcept {
        const HostCall& own = *static_cast<HostCall*>(self);
        for (const auto& call : own.tape.calls) call(own.machine);
    }

    std::vector<std::uintptr_t> pointers() {
        return {reinterpret_cast<std::uintptr_t>(&run), reinterpret_cast<std::uintptr_t>(this)};
    }
};

}  // namespace
}  // namespace sfumato

NB_MODULE(_native, module) {
    using namespace sfumato;

    module.attr("GROUP") = GROUP;
    module.attr("INSTRUCTION_SETS") = instruction_set_names();

    nb::class_<Stack>(module, "Stack")
        .def(nb::init<const Array&, const std::string&, Size, const std::optional<Array>&>(), nb::arg("stored"),
             nb::arg("format"), nb::arg("rows"), nb::arg("factors") = nb::none());

    nb::class_<Tape>(module, "Tape").def(nb::init<>()).def("__len__", [](const Tape& t) { return t.calls.size(); });

    nb::class_<HostCall>(module, "HostCall")
        .def("__init__",
             [](HostCall* self, const Recorder& machine, const Tape& tape) { new (self) HostCall{machine, tape}; })
        .def("pointers", &HostCall::pointers);

    nb::class_<Recorder>(module, "Machine")
        .def("__init__",
             [](Recorder* self, const std::string& instructions, int threads, Tape* tape) {
                 require(threads > 0, "threads must be positive");
                 const Kernels& kernels = *instruction_sets()[position(instruction_set_names(), instructions)];
                 new (self) Recorder{{kernels, threads}, tape};
             },
             nb::arg("instructions"), nb::arg("threads"), nb::arg("tape") = nb::none(), nb::keep_alive<1, 4>())
        .def("replay", replay)
        .def("interleave", method(checked::interleave))
        .def("decode", method(checked::decode))
        .def("linear", method(checked::linear))
        .def("gate", method(checked::gate))
        .def("mlp", method(checked::mlp))
        .def("route", method(checked::route))
        .def("experts", method(checked::experts))
        .def("norm", method(checked::norm))
        .def("add_and_norm", method(checked::add_and_norm))
        .def("merge_and_norm", method(checked::merge_and_norm))
        .def("store", method(checked::store))
        .def("attend", method(checked::attend))
        .def("logits", method(checked::logits))
        .def("expect", method(checked::expect))
        .def("predict", method(checked::predict));
}
