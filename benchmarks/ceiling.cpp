// What x86's byte products can do with no loads and no scales: `ceiling THREADS avx2|avx512`, for benchmarks/cpu.py.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

#define NARROW(sum) "vpmaddubsw %%ymm12, %%ymm13, %%ymm15; vpaddw %%ymm15, %%ymm" #sum ", %%ymm" #sum ";"
#define VNNI(sum) "vpdpbusd %%zmm12, %%zmm13, %%zmm" #sum ";"
#define EIGHT(one) one(0) one(1) one(2) one(3) one(4) one(5) one(6) one(7)

constexpr long LOOPS = 100'000'000;

template <class Loop>
double gigaops(int threads, int operations, Loop loop) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> all;
    for (int i = 0; i < threads; ++i) all.emplace_back(loop);
    for (std::thread& one : all) one.join();
    return threads * LOOPS * operations /
           std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count();
}

int main(int, char** arguments) {
    const int threads = std::atoi(arguments[1]);
    if (arguments[2] == std::string("avx512"))
        return !std::printf("%f\n", gigaops(threads, 12 * 128, [] {
            for (long i = 0; i < LOOPS; ++i) asm volatile(EIGHT(VNNI) VNNI(8) VNNI(9) VNNI(10) VNNI(11)::);
        }));
    std::printf("%f\n", gigaops(threads, 16 * 64, [] {
        for (long i = 0; i < LOOPS; ++i) asm volatile(EIGHT(NARROW) EIGHT(NARROW)::);
    }));
}
