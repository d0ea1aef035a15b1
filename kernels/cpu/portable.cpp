// For any CPU. It also says which of the other builds this CPU can run.
#define LANES 4
#define PAIRS 0
#define VNNI 0
#include "library.h"

#if defined(__x86_64__)
#include <cpuid.h>

#define HAS __builtin_cpu_supports
EXPORT int fp8spec_has_avx2() { return HAS("avx2") && HAS("fma"); }
EXPORT int fp8spec_has_avx_vnni() {  // older compilers have no name for it
    unsigned a, b, c, d;
    return fp8spec_has_avx2() && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
}
EXPORT int fp8spec_has_avx512_vnni() { return fp8spec_has_avx2() && HAS("avx512vl") && HAS("avx512vnni"); }
EXPORT int fp8spec_has_avx512() {
    return HAS("avx512bw") && HAS("avx512vl") && HAS("avx512dq") && HAS("avx512vbmi") && HAS("avx512bf16") &&
           HAS("avx512vnni");
}
#endif
