// What an op runs on: one instruction set's kernels, and some threads.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <vector>

#include "kernels/kernels.h"

namespace sfumato {

// Those that this processor can run, the fastest first.
const std::vector<const Kernels*>& instruction_sets();

inline Size pieces(Size total, Size piece) { return (total + piece - 1) / piece; }

// Asks for huge pages, where the system has them.
void prefer_huge_pages(void* memory, std::size_t bytes);

// Scratch memory that starts on a cache line and is not cleared.
template <class T>
class Buffer {
public:
    explicit Buffer(Size count) : bytes_(new char[count * sizeof(T) + LINE]) {
        if (count * sizeof(T) >= LARGE) prefer_huge_pages(bytes_.get(), count * sizeof(T));
    }
    T* data() const {
        return reinterpret_cast<T*>(bytes_.get() + (LINE - reinterpret_cast<std::uintptr_t>(bytes_.get()) % LINE));
    }

private:
    static constexpr std::size_t LINE = 64, LARGE = 32 << 20;
    std::unique_ptr<char[]> bytes_;
};

// Ops cut their work so that every sum is taken by one task in one order. Results then do not depend on `threads`.
struct Machine {
    const Kernels& kernels;
    int threads;

    // Runs tasks 0 to count - 1, each on whichever thread is free. `work` is their multiply-adds in all, roughly:
    // too few are not worth waking a thread for.
    void run(Size count, Size work, const std::function<void(Size)>& task) const;

    // The same, for many small tasks of equal cost.
    template <class Task>
    void for_rows(Size rows, Size work_a_row, Task task) const {
        const Size step = share(rows, 1, 1, rows);
        run(pieces(rows, step), rows * work_a_row, [&](Size i) {
            for (Size row = i * step; row < std::min(rows, (i + 1) * step); ++row) task(row);
        });
    }

    // How much of `total` to give a task, so that with `others` ways to cut the work each thread gets several.
    Size share(Size total, Size others, Size multiple, Size most) const {
        const Size cuts = std::max(pieces(threads > 1 ? 4 * threads : 1, std::max<Size>(others, 1)),
                                   pieces(total, std::max<Size>(most, 1)));
        return std::max<Size>(pieces(pieces(total, cuts), multiple), 1) * multiple;
    }
};

}  // namespace sfumato
