// What the CPU kernels share. ../_native.py builds and calls them.
//
// The build defines BF16 (0 or 1), which is what a `number` is. Arithmetic is always in fp32.

#pragma once

#ifdef __AVX512F__
#pragma GCC target("prefer-vector-width=512")
#endif

#include <math.h>
#include <stdint.h>
#include <string.h>

#pragma omp declare simd notinbranch
float expf(float);  // so that loops use glibc's vector form

enum { CACHE_LINE = 64 };  // bytes
#define LOCAL _Alignas(CACHE_LINE) float

#if BF16  // the upper half of a float
typedef uint16_t number;
typedef union { uint32_t bits; float value; } word;

static inline float widen(number x) { return (word){.bits = (uint32_t)x << 16}.value; }

static inline number narrow(float x) {
    uint32_t bits = (word){.value = x}.bits;
    uint32_t is_odd = bits >> 16 & 1;
    return (bits + 0x7FFF + is_odd) >> 16;  // to the nearest, and a tie to the even
}
#else
typedef float number;
static inline float widen(number x) { return x; }
static inline number narrow(float x) { return x; }
#endif

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t pieces(int64_t count, int64_t size) { return (count + size - 1) / size; }

// Ask for memory that will soon be needed, where the CPU could not guess it.
static inline void prefetch(const void *from, int bytes) {
    for (int i = 0; i < bytes; i += CACHE_LINE) __builtin_prefetch((const char *)from + i, 0, 2);
}

// A softmax's weight for a score this far from the largest. It stops at exp(-50), since a CPU is slow with
// the tiny numbers that smaller weights lead to.
static inline float softmax_weight(float gap) { return expf(gap < -50 ? -50 : gap); }
