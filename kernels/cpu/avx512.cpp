// AVX-512 with BF16 and integer dot products: Zen 4, Sapphire Rapids and later.
// Built without those flags, it emulates the same layout and arithmetic, so any CPU can test it.
#define LANES 16
#define PAIRS 1
#define VNNI 1
#include "library.h"
