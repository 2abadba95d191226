/* 32 registers: a tile of 6 rows x 4 vectors leaves eight for the operands. */
#define GEMM gemm_avx512
#define SMALL_GEMM small_gemm_avx512
#define TARGET __attribute__((target("avx512f,avx2,fma")))
#define LANES 16
#define PANEL_VECTORS 4
#define DOT_COLUMNS 4

#include "gemm_plans.h"
