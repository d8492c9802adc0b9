// Takes the place of the compiler's header, so that the paired products of _c/pairs.h can be tested on a CPU
// that lacks their instructions. Each function does in plain C what Intel's intrinsics guide says of it,
// but keeps denormal numbers, which the instructions flush to zero.

#include <stdint.h>
#include <string.h>

typedef float __m512 __attribute__((vector_size(64)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));
typedef uint16_t __m512i __attribute__((vector_size(64)));

static float from_bf16(uint16_t upper_half) {
    uint32_t bits = (uint32_t)upper_half << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// To the nearest, and a tie to the even.
static uint16_t to_bf16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    uint16_t upper = bits >> 16, lower = bits;
    if (value != value) return upper | 0x40;  // a quiet NaN
    return upper + (lower > 0x8000 || (lower == 0x8000 && upper % 2));
}

static __m512 _mm512_set1_ps(float value) {
    __m512 out;
    for (int i = 0; i < 16; i++) out[i] = value;
    return out;
}

static __m512i _mm512_loadu_si512(const void *from) {
    __m512i out;
    memcpy(&out, from, sizeof out);
    return out;
}

static __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
    for (int i = 0; i < 16; i++) {
        sums[i] += from_bf16(a[2 * i + 1]) * from_bf16(b[2 * i + 1]);
        sums[i] += from_bf16(a[2 * i]) * from_bf16(b[2 * i]);
    }
    return sums;
}

static __m512bh _mm512_cvtne2ps_pbh(__m512 high, __m512 low) {
    __m512bh out;
    for (int i = 0; i < 16; i++) {
        out[i] = to_bf16(low[i]);
        out[16 + i] = to_bf16(high[i]);
    }
    return out;
}

static __m512i _mm512_permutexvar_epi16(__m512i order, __m512i from) {
    __m512i out;
    for (int i = 0; i < 32; i++) out[i] = from[order[i] % 32];
    return out;
}
