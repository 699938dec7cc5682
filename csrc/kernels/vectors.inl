// GCC's and Clang's vector types, for a compiler that lacks them. `Wide` is what a lane is computed in.

template <class T, class Wide = T>
struct Vector {
    T lanes[16 / sizeof(T)];

    T operator[](int i) const { return lanes[i]; }

#define EACH(op, Right, right)                                                             \
    Vector operator op(Right b) const {                                                    \
        Vector out;                                                                        \
        for (int i = 0; i < int(16 / sizeof(T)); ++i) out.lanes[i] = T(Wide(lanes[i]) op right); \
        return out;                                                                        \
    }
    EACH(+, Vector, b[i]) EACH(-, Vector, b[i]) EACH(*, Vector, b[i]) EACH(/, Vector, b[i])
    EACH(&, Vector, b[i]) EACH(|, Vector, b[i]) EACH(^, Vector, b[i]) EACH(<<, int, b) EACH(>>, int, b)
#undef EACH
};

using Vec = Vector<float>;
using Ints = Vector<std::uint32_t>;
using Signed = Vector<std::int32_t>;
using Shorts = Vector<std::uint16_t, std::uint32_t>;
using SignedShorts = Vector<std::int16_t>;
