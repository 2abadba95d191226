/* 16 registers: a tile of 6 rows x 2 vectors leaves four for the operands. */
#define GEMM gemm_avx2
#define SMALL_GEMM small_gemm_avx2
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8
#define PANEL_VECTORS 2
#define DOT_COLUMNS 3

#include "gemm_plans.h"
