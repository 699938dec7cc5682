// What AVX2's byte products can do with no loads and no scales, on N threads at once. benchmarks/cpu.py runs this.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#define NARROW(sum) "vpmaddubsw %%ymm12, %%ymm13, %%ymm15; vpaddw %%ymm15, %%ymm" #sum ", %%ymm" #sum ";"
#define WIDE(sum)                                                                   \
    "vpmaddubsw %%ymm12, %%ymm13, %%ymm15; vpmaddwd %%ymm14, %%ymm15, %%ymm15;" \
    "vpaddd %%ymm15, %%ymm" #sum ", %%ymm" #sum ";"
#define EIGHT(one) one(0) one(1) one(2) one(3) one(4) one(5) one(6) one(7)

constexpr long LOOPS = 100'000'000;

template <class Loop>
double gigaops(int threads, Loop loop) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> all;
    for (int i = 0; i < threads; ++i) all.emplace_back(loop);
    for (std::thread& one : all) one.join();
    return threads * LOOPS * 16 * 64 /
           std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count();
}

int main(int, char** arguments) {
    const int threads = std::atoi(arguments[1]);
    std::printf("%f ", gigaops(threads, [] {
        for (long i = 0; i < LOOPS; ++i) asm volatile(EIGHT(NARROW) EIGHT(NARROW)::);
    }));
    std::printf("%f\n", gigaops(threads, [] {
        for (long i = 0; i < LOOPS; ++i) asm volatile(EIGHT(WIDE) EIGHT(WIDE)::);
    }));
}
