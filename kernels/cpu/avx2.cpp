// AVX2 with FMA: Haswell, Zen and later.
#define LANES 8
#define PAIRS 0
#define VNNI 0
#include "library.h"
