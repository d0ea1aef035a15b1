// The library's entry points. One small .cpp file for each instruction set includes this, and ctypes loads the result.
#pragma once
#include <map>

#include "attention.h"
#include "delta.h"
#include "experts.h"
#include "head.h"
#include "latent.h"
#include "yardsticks.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

// A call is a record: the kernel's entry point, then the fields of its struct.
struct Call {
    void (*entry)(const void*);
    int64_t fields[95];
};

#define KERNEL(name, Struct)                                           \
    static_assert(sizeof(Struct) <= sizeof(Call::fields));             \
    EXPORT const int64_t fp8spec_##name##_fields = sizeof(Struct) / 8; \
    EXPORT void fp8spec_##name(const void* fields) { static_cast<const Struct*>(fields)->run(); }

KERNEL(pack, Pack)
KERNEL(arrange, Arrange)
KERNEL(embed, Embed)
KERNEL(norm, Norm)
KERNEL(place, Place)
KERNEL(linear, Linear)
KERNEL(mean_squares, MeanSquares)
KERNEL(rope, Rope)
KERNEL(attend, Attend)
KERNEL(split_latents, SplitLatents)
KERNEL(rotate_queries, RotateQueries)
KERNEL(by_head, ByHead)
KERNEL(convolve, Convolve)
KERNEL(recur, Recur)
KERNEL(gated_norm, GatedNorm)
KERNEL(glu, Glu)
KERNEL(route, Route)
KERNEL(grouped, Grouped)
KERNEL(lm_head, LmHead)
KERNEL(finish, Finish)
KERNEL(look_up, LookUp)
KERNEL(read, Read)
KERNEL(spin, Spin)

EXPORT const int64_t fp8spec_panel = PANEL, fp8spec_tile = TILE, fp8spec_run_length = RUN, fp8spec_pairs = PAIRS;

// The limits that fp8spec/kernels/support.py must keep within.
EXPORT const int64_t fp8spec_max_head_size = MAX_HEAD_SIZE;
EXPORT const int64_t fp8spec_head_size_multiple = 4 * LANES;  // attention takes up to four vectors of features at once
EXPORT const int64_t fp8spec_max_experts = MAX_EXPERTS;
EXPORT const int64_t fp8spec_width_multiple = WIDTH_MULTIPLE;
EXPORT const int64_t fp8spec_formats = FORMATS;

// Runs a list of calls. Returns 1 if memory ran out.
EXPORT int fp8spec_run(const Call* calls, int64_t count, int64_t threads) {
    static std::mutex turn;
    std::lock_guard<std::mutex> lock(turn);
#if defined(__x86_64__)
    struct Subnormals {  // the FP8 decoding needs them, and a host program may have turned them off
        const unsigned before = _mm_getcsr();
        Subnormals() { _mm_setcsr(before & ~0x8040u); }
        ~Subnormals() { _mm_setcsr(before); }
    } subnormals;
#endif
    try {
        static std::map<int64_t, Pool*> pools;  // never freed, since their threads only sleep
        pool = pools[threads] = pools[threads] ? pools[threads] : new Pool(threads);
        for (const Call* call = calls; call < calls + count; call++) call->entry(call->fields);
    } catch (const std::bad_alloc&) {
        return 1;
    }
    return 0;
}
