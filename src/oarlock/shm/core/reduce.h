/* Elementwise reductions. Sources are combined in rank order, so every rank gets the same bits. */
#ifndef OARLOCK_REDUCE_H
#define OARLOCK_REDUCE_H

#include <stddef.h>

/* Both lists are repeated in calls.py. */
enum { F16, BF16, F32, F64, I8, U8, I16, U16, I32, U32, I64, U64, BOOL, REDUCIBLE_DTYPES };
enum { NO_REDUCTION, SUM, AVG, PRODUCT, MIN, MAX, BAND, BOR, BXOR, PREMUL_SUM, REDUCTIONS };

/* `target` may be one of the sources. `factors` has one entry a source. */
typedef void Kernel(void *target, const void *const *sources, const double *factors, int ranks, size_t count);

/* NULL if the dtype has no such reduction. */
Kernel *kernel_for(int dtype, int reduction);

/* Runs a kernel in the default floating-point mode, whatever this thread has set. */
void reduce(Kernel *kernel, void *target, const void *const *sources, const double *factors, int ranks,
            size_t count);

#endif
