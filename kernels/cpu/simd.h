// The few operations that differ by instruction set, and the rounding that all back ends share.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#if defined(__x86_64__)
#include <immintrin.h>
#endif
#if defined(__AVX512F__) || (defined(__AVX2__) && LANES == 8) || (defined(__SSE2__) && LANES == 4)
#define VECTOR_OPERAND "+v"
#elif defined(__aarch64__) && LANES == 4
#define VECTOR_OPERAND "+w"
#else
#define VECTOR_OPERAND "+m"
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 24")
#define SIMD _Pragma("omp simd")

using bf16 = uint16_t;
using fp8 = int8_t;           // e4m3fn. It rounds exactly as gfx942's e4m3fnuz does: see fp8spec/kernels/formats.py.
enum class int8 : int8_t {};  // a weight in INT8, as a type that templates can tell from fp8
using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Shorts = int16_t __attribute__((vector_size(4 * LANES)));

constexpr float FP8_LIMIT = 448, INT8_LIMIT = 127, MIN_SCALE = 1e-12f, INF = __builtin_inff();

template <class To, class From>
INLINE To bits(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

template <class T>
INLINE T load(const void* from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <class T>
INLINE void store(void* to, T value) {
    std::memcpy(to, &value, sizeof value);
}

// Up to a whole vector; the rest is 0.
INLINE Floats load_some(const float* from, int64_t n) {
    if (n >= LANES) return load<Floats>(from);
    Floats some = {};
    for (int64_t i = 0; i < n; i++) some[i] = from[i];
    return some;
}

// For a short vector that comes from memory once a step, and would stall its first use.
INLINE void prefetch_vector(const float* from, int64_t n) {
    for (int64_t i = 0; i < n + 15; i += 16) __builtin_prefetch(from + i);
}

// The build forbids the compiler to fuse, so that a sum is the same in every instance of a template.
INLINE Floats fma(Floats a, float b, Floats c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, _mm512_set1_ps(b), c);
#elif defined(__FMA__) && LANES == 8
    return _mm256_fmadd_ps(a, _mm256_set1_ps(b), c);
#else
    return a * b + c;
#endif
}

INLINE float fused(float a, float b, float c) {
#if defined(__FMA__)
    return __builtin_fmaf(a, b, c);
#else
    return a * b + c;
#endif
}

// FP8 bits moved into a float's fields give the value times 2^-120, subnormals included. The other factor is
// multiplied by RAISE beforehand, and the sum by RESTORE afterwards. All three steps are exact.
constexpr float RAISE = 0x1p96f, RESTORE = 0x1p24f;
constexpr int32_t FP8_FIELDS = int32_t(0x87F00000);

INLINE float from_bf16(bf16 value) { return bits<float>(uint32_t(value) << 16); }

INLINE float round_bf16(float x) {
    uint32_t raw = bits<uint32_t>(x);
    return bits<float>((raw + (x == x ? 0x7FFF + (raw >> 16 & 1) : 0)) & 0xFFFF0000);
}

INLINE bf16 to_bf16(float x) { return bf16(bits<uint32_t>(round_bf16(x)) >> 16); }

// Adding 2^20 times the leading bit pushes all but three fraction bits out, and the hardware rounds to even.
INLINE float round_fp8(float x) {
    float size = std::fabs(x) > FP8_LIMIT ? FP8_LIMIT : std::fabs(x);
    float shift = bits<float>(std::max(bits<int32_t>(size) & 0x7F800000, 121 << 23)) * 0x1p20f;
    return std::copysign((size + shift) - shift, x);
}

INLINE fp8 to_fp8(float x) {
    uint32_t raw = bits<uint32_t>(round_fp8(x) * 0x1p-120f);
    return fp8((raw >> 24 & 0x80) | (raw >> 20 & 0x7F));
}

// Adding 1.5 * 2^23 pushes the fraction out, and the hardware rounds to even. NaN gives 0.
INLINE int8_t round_int8(float x) {
    const float clamped = x < -INT8_LIMIT ? -INT8_LIMIT : x > INT8_LIMIT ? INT8_LIMIT : x;
    return int8_t(bits<int32_t>((x == x ? clamped : 0) + 0x1.8p23f));
}

// libm's exp and log neither vectorize nor promise the same bits everywhere. These are good to about an ulp.
INLINE float exp2_within_range(float x) {     // from -126 to 126
    constexpr float SHIFT = 0x1.8p23f + 127;  // leaves the biased exponent in the lowest bits
    const float shifted = x + SHIFT, f = x - (shifted - SHIFT);
    float p = 1.53533622e-4f;
    UNROLL for (float term : {1.33988748e-3f, 9.61843736e-3f, 5.55033247e-2f, 2.40226479e-1f, 6.93147203e-1f, 1.f}) p =
        fused(p, f, term);
    return p * bits<float>(bits<uint32_t>(shifted) << 23);
}

INLINE float exp2_of(float x) { return x < -126 ? 0 : exp2_within_range(x > 126 ? 126 : x); }

INLINE float exp_of(float x) { return exp2_of(x * 1.44269504f); }

INLINE float sigmoid(float x) { return 1 / (1 + exp_of(-x)); }
INLINE float silu(float x) { return x / (1 + exp_of(-x)); }

// log((1 + s) / (1 - s)), for |s| up to 0.18.
INLINE float log_ratio(float s) {
    float z = s * s;
    return 2 * s * (1 + z * (1 / 3.f + z * (1 / 5.f + z * (1 / 7.f + z * (1 / 9.f)))));
}

INLINE float log_of(float x) {  // for normal, positive x
    int32_t exponent = (bits<int32_t>(x) - 0x3F3504F3) >> 23;
    float m = bits<float>(bits<int32_t>(x) - exponent * (1 << 23));
    return float(exponent) * 0.69314718f + log_ratio((m - 1) / (m + 1));
}

// Reductions are written out, so that their order depends on the length alone.
template <bool SQUARE = false>
INLINE float sum_of(const float* x, int64_t n) {
    Floats sums = {};
    int64_t i = 0;
    for (; i + LANES <= n; i += LANES) sums += SQUARE ? load<Floats>(x + i) * load<Floats>(x + i) : load<Floats>(x + i);
    float sum = 0;
    for (; i < n; i++) sum += SQUARE ? x[i] * x[i] : x[i];
    UNROLL for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
    return sum;
}

INLINE float max_of(const float* x, int64_t n) {  // skips NaN
    Floats tops = Floats{} - INF;
    int64_t i = 0;
    for (; i + LANES <= n; i += LANES) tops = load<Floats>(x + i) > tops ? load<Floats>(x + i) : tops;
    float top = -INF;
    for (; i < n; i++) top = std::max(top, x[i]);
    UNROLL for (int lane = 0; lane < LANES; lane++) top = std::max(top, tops[lane]);
    return top;
}

INLINE float peak_of(const float* x, int64_t n) {  // the largest magnitude; NaN if there is one
    int32_t peak = 0;
    for (int64_t i = 0; i < n; i++) peak = std::max(peak, bits<int32_t>(x[i]) & 0x7FFFFFFF);
    return bits<float>(peak);
}

INLINE float fp8_scale(float peak) { return std::max(peak / FP8_LIMIT, MIN_SCALE); }
INLINE float int8_scale(float peak) { return std::max(peak / INT8_LIMIT, MIN_SCALE); }
