// Turns Python's arrays into pointers, refusing any that a kernel would misread or overrun.
#pragma once

#include <nanobind/ndarray.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/layout.h"

namespace sfumato {

// Unconstrained, because nanobind meets a constraint by copying, and results written to a copy would be lost.
using Array = nanobind::ndarray<>;

inline void require(bool holds, const char* message) {
    if (!holds) throw std::invalid_argument(message);
}

// The size along an axis, counted from the end if negative.
inline Size extent(const Array& array, int axis) {
    const int axes = int(array.ndim());
    require(-axes <= axis && axis < axes, "an array has too few dimensions");
    return array.shape(axis < 0 ? axis + axes : axis);
}

// With `swapped`, axes 1 and 2 lie in memory in the other order.
template <class T>
T* view(const Array& array, const char* name, const std::vector<Size>& shape, bool swapped = false) {
    const auto refuse = [&](const std::string& why) { throw std::invalid_argument(name + (" must " + why)); };
    if (array.device_type() != nanobind::device::cpu::value) refuse("be on the CPU");
    if (array.dtype() != nanobind::dtype<T>()) {
        const char* kind = std::is_floating_point_v<T> ? "float" : std::is_signed_v<T> ? "int" : "uint";
        refuse(std::string("be ") + kind + std::to_string(8 * sizeof(T)));
    }
    if (!std::equal(shape.begin(), shape.end(), array.shape_ptr(), array.shape_ptr() + array.ndim())) {
        std::string sizes;
        for (Size size : shape) sizes += (sizes.empty() ? "" : ", ") + std::to_string(size);
        refuse("have the shape [" + sizes + "]");
    }
    Size stride = 1;
    for (std::size_t i = shape.size(); i-- > 0 && array.size() > 0;) {
        const std::size_t axis = swapped && (i == 1 || i == 2) ? 3 - i : i;
        if (shape[axis] > 1 && array.stride(axis) != stride) refuse("be contiguous");
        stride *= shape[axis];
    }
    if (reinterpret_cast<std::uintptr_t>(array.data()) % alignof(T)) refuse("be aligned");
    return static_cast<T*>(array.data());
}

template <class T>
void require_indices(const T* indices, Size count, Size limit, const char* name, Size lowest = 0) {
    for (Size i = 0; i < count; ++i)
        if (indices[i] < lowest || indices[i] >= limit)
            throw std::out_of_range(name + (" " + std::to_string(indices[i])) + " is out of range: there are " +
                                    std::to_string(limit));
}

}  // namespace sfumato
