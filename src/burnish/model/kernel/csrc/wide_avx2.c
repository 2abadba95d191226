#define WIDE wide_avx2
#define SMALL_GEMM small_gemm_avx2
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8

#include "wide_body.h"
