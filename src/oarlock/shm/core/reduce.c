#include "reduce.h"

#include <stdint.h>
#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

/* The loader picks the widest clone that the processor has. That needs glibc, and runs before a
 * thread sanitizer is ready. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_THREAD__)
#if __GNUC__ >= 12
#define VECTORISED __attribute__((target_clones("arch=x86-64-v4", "avx2", "default")))
#else
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#endif
#else
#define VECTORISED
#endif

/* A target that is also a source is read and written at the same index only. */
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

#define BLOCK 512 /* elements accumulated at a time, within the first-level cache */

static inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float from_bf16(uint16_t half) { return float_from_bits((uint32_t)half << 16); }

static inline uint16_t to_bf16(float value) {
    uint32_t bits = bits_of(value);
    uint32_t nearest_even = bits + 0x7fff + (bits >> 16 & 1);
    return (value != value ? 0x7fc00000 : nearest_even) >> 16;
}

#define SAME(x) (x)
#define TRUTH(x) ((x) != 0)

#define AS_IS(x, factor) (x)
#define SCALED(x, factor) ((x) * (Wide)(factor))
#define SCALED_WHOLE(x, factor) ((x) * (Wide)(int64_t)(factor))

#define ADD(a, b) ((a) + (b))
#define TIMES(a, b) ((a) * (b))
#define LESSER(a, b) ((b) < (a) || (b) != (b) ? (b) : (a)) /* NaN wins, as in torch.minimum */
#define GREATER(a, b) ((b) > (a) || (b) != (b) ? (b) : (a))
#define AND(a, b) ((a) & (b))
#define OR(a, b) ((a) | (b))
#define XOR(a, b) ((a) ^ (b))

#define TOTAL(x, ranks) (x)
#define MEAN(x, ranks) ((x) / (Wide)(ranks))

/* target = STORE(END(TERM(LOAD(source 0)) COMBINE TERM(LOAD(source 1)) COMBINE ...)) */
#define KERNEL(name, Type, Accumulator, LOAD, STORE, TERM, COMBINE, END)                             \
    VECTORISED static void name(void *target, const void *const *sources, const double *factors,     \
                                int ranks, size_t count) {                                           \
        typedef Accumulator Wide;                                                                    \
        Type *out = target;                                                                          \
        if (ranks == 2) {                                                                            \
            const Type *first = sources[0], *second = sources[1];                                    \
            __attribute__((unused)) double first_factor = factors[0], second_factor = factors[1];    \
            INDEPENDENT for (size_t i = 0; i < count; i++) {                                         \
                Wide a = TERM((Wide)LOAD(first[i]), first_factor);                                   \
                Wide b = TERM((Wide)LOAD(second[i]), second_factor);                                 \
                out[i] = (Type)STORE(END((Wide)COMBINE(a, b), 2));                                   \
            }                                                                                        \
            return;                                                                                  \
        }                                                                                            \
        for (size_t start = 0; start < count; start += BLOCK) {                                      \
            size_t length = count - start < BLOCK ? count - start : BLOCK;                           \
            Wide totals[BLOCK];                                                                      \
            const Type *in = (const Type *)sources[0] + start;                                       \
            for (size_t i = 0; i < length; i++) totals[i] = TERM((Wide)LOAD(in[i]), factors[0]);     \
            for (int rank = 1; rank < ranks; rank++) {                                               \
                in = (const Type *)sources[rank] + start;                                            \
                for (size_t i = 0; i < length; i++) {                                                \
                    Wide term = TERM((Wide)LOAD(in[i]), factors[rank]);                              \
                    totals[i] = COMBINE(totals[i], term);                                            \
                }                                                                                    \
            }                                                                                        \
            for (size_t i = 0; i < length; i++) out[start + i] = (Type)STORE(END(totals[i], ranks)); \
        }                                                                                            \
    }

#define FLOAT_KERNELS(name, Type, Accumulator, LOAD, STORE)                          \
    KERNEL(name##_sum, Type, Accumulator, LOAD, STORE, AS_IS, ADD, TOTAL)            \
    KERNEL(name##_avg, Type, Accumulator, LOAD, STORE, AS_IS, ADD, MEAN)             \
    KERNEL(name##_product, Type, Accumulator, LOAD, STORE, AS_IS, TIMES, TOTAL)      \
    KERNEL(name##_min, Type, Accumulator, LOAD, STORE, AS_IS, LESSER, TOTAL)         \
    KERNEL(name##_max, Type, Accumulator, LOAD, STORE, AS_IS, GREATER, TOTAL)        \
    KERNEL(name##_premul_sum, Type, Accumulator, LOAD, STORE, SCALED, ADD, TOTAL)

FLOAT_KERNELS(bf16, uint16_t, float, from_bf16, to_bf16)
FLOAT_KERNELS(f32, float, float, SAME, SAME)
FLOAT_KERNELS(f64, double, double, SAME, SAME)

/* Sums and products wrap around, which unsigned arithmetic defines, for signed types too. */
#define WRAPPING_KERNELS(bits, Accumulator)                                                            \
    KERNEL(wrap##bits##_sum, uint##bits##_t, Accumulator, SAME, SAME, AS_IS, ADD, TOTAL)               \
    KERNEL(wrap##bits##_product, uint##bits##_t, Accumulator, SAME, SAME, AS_IS, TIMES, TOTAL)         \
    KERNEL(wrap##bits##_premul_sum, uint##bits##_t, Accumulator, SAME, SAME, SCALED_WHOLE, ADD, TOTAL) \
    KERNEL(wrap##bits##_band, uint##bits##_t, uint##bits##_t, SAME, SAME, AS_IS, AND, TOTAL)           \
    KERNEL(wrap##bits##_bor, uint##bits##_t, uint##bits##_t, SAME, SAME, AS_IS, OR, TOTAL)             \
    KERNEL(wrap##bits##_bxor, uint##bits##_t, uint##bits##_t, SAME, SAME, AS_IS, XOR, TOTAL)

/* An average is exact, then rounded toward zero. */
#define ORDERED_KERNELS(name, Type, Exact)                            \
    KERNEL(name##_avg, Type, Exact, SAME, SAME, AS_IS, ADD, MEAN)     \
    KERNEL(name##_min, Type, Type, SAME, SAME, AS_IS, LESSER, TOTAL)  \
    KERNEL(name##_max, Type, Type, SAME, SAME, AS_IS, GREATER, TOTAL)

#define INTEGER_KERNELS(bits, Wrapping, Exact)     \
    WRAPPING_KERNELS(bits, Wrapping)               \
    ORDERED_KERNELS(i##bits, int##bits##_t, Exact) \
    ORDERED_KERNELS(u##bits, uint##bits##_t, Exact)

INTEGER_KERNELS(8, uint8_t, int32_t)
INTEGER_KERNELS(16, uint32_t, int32_t)
INTEGER_KERNELS(32, uint32_t, int64_t)
INTEGER_KERNELS(64, uint64_t, __int128)

KERNEL(bool_any, uint8_t, uint8_t, TRUTH, SAME, AS_IS, OR, TOTAL)
KERNEL(bool_all, uint8_t, uint8_t, TRUTH, SAME, AS_IS, AND, TOTAL)
KERNEL(bool_odd, uint8_t, uint8_t, TRUTH, SAME, AS_IS, XOR, TOTAL)

/* Compilers do not vectorise float16 conversions, so blocks are widened first and reduced as float32. */

static float from_f16(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude = half & 0x7fff;
    if (magnitude >= 0x7c00) return float_from_bits(sign | 0x7f800000 | magnitude << 13);
    return float_from_bits(sign | bits_of(float_from_bits(magnitude << 13) * 0x1p112f));
}

static uint16_t to_f16(float value) {
    uint32_t sign = bits_of(value) >> 16 & 0x8000, magnitude = bits_of(value) & 0x7fffffff;
    if (magnitude > 0x7f800000) return sign | 0x7e00 | (magnitude >> 13 & 0x3ff);
    if (magnitude >= bits_of(65520.0f)) return sign | 0x7c00;
    /* Adding a half leaves a subnormal's digits, rounded, at the end of the mantissa. */
    if (magnitude < bits_of(0x1p-14f)) return sign | (bits_of(float_from_bits(magnitude) + 0.5f) - bits_of(0.5f));
    return sign | (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

#ifdef __x86_64__
__attribute__((target("avx2,f16c"))) static size_t widen_eights(float *out, const uint16_t *in, size_t count) {
    size_t i = 0;
    for (; i + 8 <= count; i += 8) _mm256_storeu_ps(out + i, _mm256_cvtph_ps(_mm_loadu_si128((void *)(in + i))));
    return i;
}

__attribute__((target("avx2,f16c"))) static size_t narrow_eights(uint16_t *out, const float *in, size_t count) {
    size_t i = 0;
    for (; i + 8 <= count; i += 8)
        _mm_storeu_si128((void *)(out + i), _mm256_cvtps_ph(_mm256_loadu_ps(in + i), _MM_FROUND_TO_NEAREST_INT));
    return i;
}

/* Every processor with AVX2 has F16C. */
#define CONVERTED_BY(function, ...) (__builtin_cpu_supports("avx2") ? function(__VA_ARGS__) : 0)
#else
#define CONVERTED_BY(function, ...) 0
#endif

static void reduce_f16(Kernel *f32, uint16_t *target, const void *const *sources, const double *factors, int ranks,
                       size_t count) {
    enum { SCRATCH = 4096 };
    _Alignas(64) float scratch[SCRATCH];
    const void *widened[ranks];
    size_t block = SCRATCH / ranks / 16 * 16;
    for (size_t start = 0; start < count; start += block) {
        size_t length = count - start < block ? count - start : block;
        for (int rank = 0; rank < ranks; rank++) {
            const uint16_t *in = (const uint16_t *)sources[rank] + start;
            float *out = scratch + rank * block;
            for (size_t i = CONVERTED_BY(widen_eights, out, in, length); i < length; i++) out[i] = from_f16(in[i]);
            widened[rank] = out;
        }
        f32(scratch, widened, factors, ranks, length);
        uint16_t *out = target + start;
        for (size_t i = CONVERTED_BY(narrow_eights, out, scratch, length); i < length; i++)
            out[i] = to_f16(scratch[i]);
    }
}

#define F16_KERNEL(reduction)                                                                               \
    static void f16_##reduction(void *target, const void *const *sources, const double *factors, int ranks, \
                                size_t count) {                                                             \
        reduce_f16(f32_##reduction, target, sources, factors, ranks, count);                                \
    }

F16_KERNEL(sum)
F16_KERNEL(avg)
F16_KERNEL(product)
F16_KERNEL(min)
F16_KERNEL(max)
F16_KERNEL(premul_sum)

#define FLOAT_ROW(name)                                                                  \
    {[SUM] = name##_sum, [AVG] = name##_avg, [PRODUCT] = name##_product, [MIN] = name##_min, \
     [MAX] = name##_max, [PREMUL_SUM] = name##_premul_sum}
#define INTEGER_ROW(name, wrap)                                                              \
    {[SUM] = wrap##_sum, [AVG] = name##_avg, [PRODUCT] = wrap##_product, [MIN] = name##_min,     \
     [MAX] = name##_max, [BAND] = wrap##_band, [BOR] = wrap##_bor, [BXOR] = wrap##_bxor,         \
     [PREMUL_SUM] = wrap##_premul_sum}

static Kernel *const KERNELS[REDUCIBLE_DTYPES][REDUCTIONS] = {
    [F16] = FLOAT_ROW(f16),
    [BF16] = FLOAT_ROW(bf16),
    [F32] = FLOAT_ROW(f32),
    [F64] = FLOAT_ROW(f64),
    [I8] = INTEGER_ROW(i8, wrap8),
    [U8] = INTEGER_ROW(u8, wrap8),
    [I16] = INTEGER_ROW(i16, wrap16),
    [U16] = INTEGER_ROW(u16, wrap16),
    [I32] = INTEGER_ROW(i32, wrap32),
    [U32] = INTEGER_ROW(u32, wrap32),
    [I64] = INTEGER_ROW(i64, wrap64),
    [U64] = INTEGER_ROW(u64, wrap64),
    [BOOL] = {[SUM] = bool_any, [MAX] = bool_any, [BOR] = bool_any, [PRODUCT] = bool_all, [MIN] = bool_all,
              [BAND] = bool_all, [BXOR] = bool_odd},
};

Kernel *kernel_for(int dtype, int reduction) {
    return dtype < REDUCIBLE_DTYPES && reduction < REDUCTIONS ? KERNELS[dtype][reduction] : NULL;
}

#if defined(__x86_64__)
#define UNUSUAL_MODES 0xe040 /* flush to zero, directed rounding, denormals are zero */
static uint64_t float_mode(void) { return _mm_getcsr(); }
static void set_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
#elif defined(__aarch64__)
#define UNUSUAL_MODES 0x1c00000 /* flush to zero, directed rounding */
static uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#define UNUSUAL_MODES 0
static uint64_t float_mode(void) { return 0; }
static void set_float_mode(uint64_t mode) { (void)mode; }
#endif

void reduce(Kernel *kernel, void *target, const void *const *sources, const double *factors, int ranks,
            size_t count) {
    /* torch.set_flush_denormal holds for one thread, and would make ranks differ. */
    uint64_t mode = float_mode();
    if (mode & UNUSUAL_MODES) set_float_mode(mode & ~(uint64_t)UNUSUAL_MODES);
    kernel(target, sources, factors, ranks, count);
    if (mode & UNUSUAL_MODES) set_float_mode(mode);
}
