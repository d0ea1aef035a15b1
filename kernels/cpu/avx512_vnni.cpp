// AVX2 with integer dot products in their AVX-512 encoding: Cascade Lake and Ice Lake, which have no BF16 ones.
#define LANES 8
#define PAIRS 0
#define VNNI 1
#define VNNI_ENCODING ""
#include "library.h"
