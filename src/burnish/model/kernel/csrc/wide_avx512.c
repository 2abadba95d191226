#define WIDE wide_avx512
#define SMALL_GEMM small_gemm_avx512
#define TARGET __attribute__((target("avx512f,avx2,fma")))
#define LANES 16

#include "wide_body.h"
