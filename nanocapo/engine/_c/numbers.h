// What the CPU kernels share. ../_native.py builds and calls them.
//
// The build defines BF16 (0 or 1), which is what a `number` is. Arithmetic is in fp32, but see pairs.h.
// A matrix's `pitch` is the distance from one of its rows to the next.

#pragma once

#ifdef __AVX512F__
#pragma GCC target("prefer-vector-width=512")
#endif

#include <math.h>
#include <stdint.h>
#include <string.h>

enum { CACHE_LINE = 64 };  // bytes
#define LOCAL _Alignas(CACHE_LINE) float

typedef union { uint32_t bits; float value; } word;

#if BF16  // the upper half of a float
typedef uint16_t number;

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

// exp(x) for x <= 0, with a relative error under 3e-7; callers mask what a larger x gives. The C library's is
// a call, around which every register is saved. It stops at exp(-50), as a CPU is slow with tiny numbers.
static inline float fast_exp(float x) {
    const float rounder = 0x1.8p23f;  // a sum with this is rounded to an integer, held in its lowest bits
    const float log2_e = 1.44269504f, ln2_high = 0.693359375f, ln2_low = -2.12194440e-4f;
    x = x < -50 ? -50 : x;
    word shifted = {.value = x * log2_e + rounder};
    float n = shifted.value - rounder;
    float r = x - n * ln2_high - n * ln2_low;  // exp(x) = 2^n exp(r), and |r| <= ln(2) / 2
    float late_terms = 1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f)));
    float series = 1 + r * (1 + r * (1 / 2.f + r * late_terms));  // Taylor's
    word power = {.bits = (shifted.bits + 127) << 23};
    return series * power.value;
}
