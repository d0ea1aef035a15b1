// AVX2 with integer dot products in their VEX encoding: Alder Lake and later, which have no AVX-512.
#define LANES 8
#define PAIRS 0
#define VNNI 1
#define VNNI_ENCODING "%{vex%} "
#include "library.h"
