// The machine's own limits, as yardsticks for the kernels.
#pragma once
#include "gemm.h"

// The memory's speed. Four streams a thread were the fastest way to read.
struct Read {
    const char* data;
    int64_t bytes;
    int32_t* checksum;

    void run() const {
        constexpr int64_t CHUNK = 1 << 18, STREAM = CHUNK / 4;
        pool->each(bytes / CHUNK, bytes, [&](int64_t task) {
            Ints sum = {};
            for (const char *at = data + task * CHUNK, *end = at + STREAM; at < end; at += 64)
                UNROLL for (int stream = 0; stream < 4; stream++) UNROLL for (int i = 0; i < 64; i += VECTOR_BYTES)
                    sum ^= load<Ints>(at + stream * STREAM + i);
            int32_t folded = 0;
            UNROLL for (int lane = 0; lane < LANES; lane++) folded ^= sum[lane];
            __atomic_fetch_xor(checksum, folded, __ATOMIC_RELAXED);
        });
    }
};

// The multipliers' speed: the instructions of a product's step, on operands that never leave their registers.
struct Spin {
    int64_t multiplications, is_int8;

    void run() const { is_int8 ? spin<int8>() : spin<fp8>(); }

    template <class W>
    void spin() const {
        constexpr int64_t STEPS = 1 << 14, PER_TASK = STEPS * ACCUMULATORS * LANES * STEP_INPUTS<W>;
        pool->each(multiplications / PER_TASK, multiplications, [&](int64_t task) {
            Sums<W> sums[ACCUMULATORS];
            uint32_t x = 0x3F813F81;
            Ints a = Ints{} + int32_t(x), b = a + 1;
            UNROLL for (int i = 0; i < ACCUMULATORS; i++) sums[i] = Sums<W>(a + i);
            for (int64_t step = 0; step < STEPS; step++) UNROLL for (int i = 0; i < ACCUMULATORS; i += 2) {
                    asm volatile("" : VECTOR_OPERAND(a), VECTOR_OPERAND(b));  // or the products would be hoisted
                    multiply_add(a, b, x, sums[i], sums[i + 1]);
                }
            UNROLL for (int i = 0; i < ACCUMULATORS; i++) asm volatile("" : VECTOR_OPERAND(sums[i]));
        });
    }
};
