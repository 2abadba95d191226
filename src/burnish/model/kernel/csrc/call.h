/* A Work with its arguments, which can be stored and run later. Nothing here knows about Python. */
#pragma once

#include "int16.h"
#include "wide.h"

typedef struct {
    Work *work;
    union {
        RoundedProduct product;
        Norm norm;
        Sum sum;
        Rotation rotation;
        Keeping keeping;
        Recalling recalling;
        Decoding decoding;
        Gate gate;
        KeptGate kept_gate;
        Softmax softmax;
        Divergence divergence;
    } with;
} Call;

static inline void run_call(const Call *call, int threads, ptrdiff_t floats) {
#pragma omp parallel num_threads(threads) if (floats > WORTH_THREADS)
    call->work(&call->with);
}

/* In order, and all in one team. */
static inline void run_calls(const Call *calls, ptrdiff_t count, int threads) {
#pragma omp parallel num_threads(threads)
    for (const Call *call = calls; call < calls + count; call++) {
        call->work(&call->with);
#pragma omp barrier
    }
}
