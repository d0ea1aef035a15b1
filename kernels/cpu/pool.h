// A persistent thread pool. A draft's matrices take tens of microseconds each, too little to wake a thread for.
#pragma once
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "simd.h"

// Each thread owns a contiguous range of tasks, which keeps its reads sequential, and then helps with the others'.
// So a job never waits for a thread that has not started, and a busy machine slows it only in proportion.
class Pool {
public:
    explicit Pool(int threads) : threads(threads), ranges(new Range[threads]) {
        for (int id = 1; id < threads; id++) std::thread([this, id] { serve(id); }).detach();
    }

    // `cost` is roughly the job's multiplications; a small job stays on the caller's thread.
    template <class F>
    void each(int64_t tasks, int64_t cost, const F& body) {
        if (threads == 1 || tasks < 2 || cost < 100000) {
            for (int64_t task = 0; task < tasks; task++) body(task);
            return;
        }
        job = &body;
        invoke = [](const void* f, int64_t task) { (*static_cast<const F*>(f))(task); };
        unfinished = tasks;
        for (int id = 0; id < threads; id++) ranges[id].span = tasks * (id + 1) / threads << 32 | tasks * id / threads;
        generation++;
        if (sleepers) {
            std::lock_guard<std::mutex> lock(mutex);
            wake.notify_all();
        }
        work(0);
        for (int spins = 0; unfinished; spins++) relax(spins);
    }

private:
    struct alignas(128) Range {
        std::atomic<uint64_t> span{0};  // end << 32 | next
    };

    void work(int id) {
        int64_t done = 0;
        for (int i = 0; i < threads; i++) {
            auto& span = ranges[(id + i) % threads].span;
            for (uint64_t seen = span; uint32_t(seen) < seen >> 32;) {
                // The owner takes from the front and helpers from the back. A claimed task keeps `job` alive.
                if (!span.compare_exchange_weak(seen, i ? seen - (1ull << 32) : seen + 1)) continue;
                invoke(job, i ? (seen >> 32) - 1 : uint32_t(seen));
                done++;
                seen = span;
            }
        }
        if (done) unfinished -= done;
    }

    void serve(int id) {
        for (uint64_t seen = 0;;) {
            auto patience = std::chrono::steady_clock::now() + std::chrono::milliseconds(2);  // spans a step's Python
            for (int spins = 0; generation == seen; spins++) {
                relax(spins);
                if (spins % 256 < 255 || std::chrono::steady_clock::now() < patience) continue;
                std::unique_lock<std::mutex> lock(mutex);
                sleepers++;
                wake.wait(lock, [&] { return generation != seen; });
                sleepers--;
            }
            seen = generation;
            work(id);
        }
    }

    static void relax(int spins) {
        if (spins > 1000) std::this_thread::yield();
#if defined(__x86_64__)
        _mm_pause();
#endif
    }

    const int threads;
    const std::unique_ptr<Range[]> ranges;
    const void* job = nullptr;
    void (*invoke)(const void*, int64_t) = nullptr;
    alignas(128) std::atomic<int64_t> unfinished{0};
    alignas(128) std::atomic<uint64_t> generation{0};
    std::atomic<int> sleepers{0};
    std::mutex mutex;
    std::condition_variable wake;
};

static Pool* pool;

// Memory of the calling thread that is kept between calls. Each `Use` has its own.
template <class T, class Use>
T* scratch(int64_t count) {
    static thread_local std::vector<T> memory;
    if (int64_t(memory.size()) < count + 64) memory.resize(count + 64);
    return memory.data() + (-uintptr_t(memory.data()) & 63) / sizeof(T);
}
