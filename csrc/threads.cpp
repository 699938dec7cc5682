// Runs tasks on several threads, without a pool of our own.
//
// PyTorch's OpenMP threads spin for a while after each op, so a second pool would fight them for the cores. We
// borrow them instead, through the OpenMP runtime that is already in the process. Where there is none, and after a
// fork, which leaves that runtime waiting for threads that no longer exist, each call starts plain threads.
#include <atomic>
#include <exception>
#include <system_error>
#include <thread>

#include "machine.h"

#ifndef _WIN32
#include <dlfcn.h>
#include <pthread.h>
#endif

namespace sfumato {
namespace {

using Team = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

#ifdef _WIN32
const Team team = nullptr;
#else
Team team = [] {
    pthread_atfork(nullptr, nullptr, [] { team = nullptr; });
    return reinterpret_cast<Team>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));  // LLVM's and Intel's runtimes have it too
}();
#endif

struct Job {
    const std::function<void(Size)>& task;
    const Size count;
    std::atomic<Size> next{0};
    std::atomic<bool> failed{false};
    std::exception_ptr error{};
};

void drain(void* data) {
    Job& job = *static_cast<Job*>(data);
    try {
        for (Size i; (i = job.next++) < job.count;) job.task(i);
    } catch (...) {
        if (!job.failed.exchange(true)) job.error = std::current_exception();
    }
}

void drain_on_new_threads(Job& job, Size threads) {
    std::vector<std::thread> others;
    others.reserve(threads);
    try {
        for (Size i = 1; i < threads; ++i) others.emplace_back(drain, &job);
    } catch (const std::system_error&) {  // those that did start do all the work
    }
    drain(&job);
    for (std::thread& other : others) other.join();
}

}  // namespace

void Machine::run(Size count, Size work, const std::function<void(Size)>& task) const {
    const Size worthwhile = team ? 1 << 17 : 1 << 21;  // waking a thread takes microseconds, starting one tens
    Job job{task, count};
    if (threads == 1 || count <= 1 || work < worthwhile) {
        drain(&job);
    } else if (team) {
        team(drain, &job, threads, 0);  // always all of them: a smaller team would end the spare threads
    } else {
        drain_on_new_threads(job, std::min<Size>(threads, count));
    }
    if (job.error) std::rethrow_exception(job.error);
}

}  // namespace sfumato
