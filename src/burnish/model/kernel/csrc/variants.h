/* Which build of an operation this CPU can run. */
#pragma once

#include "int16.h"
#include "wide.h"

/* Floats in the widest vector that this CPU and its operating system support; 0 below AVX2 with FMA. */
static inline int widest_lanes(void) {
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
    return __builtin_cpu_supports("avx512f") ? 16 : 8;
}

static inline bool has_vnni(void) { return __builtin_cpu_supports("avx512vnni"); }

static inline Strips strips_for(ptrdiff_t lanes, bool by_winograd) {
    if (lanes != 16 || !has_vnni()) return (Strips){round_strip_avx2, multiply_strip_avx2};
    return by_winograd ? (Strips){round_strip_winograd, multiply_strip_winograd}
                       : (Strips){round_strip_avx512, multiply_strip_avx512};
}

/* The widest that `lanes` allows, of those whose vectors `size` fills. */
static inline const Wide *wide(ptrdiff_t lanes, ptrdiff_t size) {
    return lanes == 16 && size % 16 == 0 && widest_lanes() == 16 ? &wide_avx512 : &wide_avx2;
}

enum { ANY_SIZE = 0 };
