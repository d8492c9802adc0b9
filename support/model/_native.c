// What sampling does between its matmuls, for a CPU. _native.py builds and calls this.
//
// The build defines BF16 (0 or 1), D (a head's width), KV_HEADS, and GROUP (query heads a KV head).
// Arithmetic is in fp32, and each result comes from one thread, so the thread count does not change it.

#ifdef __AVX512F__
#pragma GCC target("prefer-vector-width=512")
#endif

#include <math.h>
#include <stdint.h>
#include <string.h>

#pragma omp declare simd notinbranch
float expf(float);  // so that loops use glibc's vector form

enum {
    HEADS = GROUP * KV_HEADS,
    PROJECTED = (HEADS + 2 * KV_HEADS) * D,  // a token's queries, keys and values, side by side
    SLOT = KV_HEADS * D,                     // a node's keys in the pool, or its values
    BLOCK = 64,                              // keys that are scored at a time
    STRETCH = 512,                           // tokens of the vocabulary whose weights are summed at a time
    CACHE_LINE = 64,
};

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

// A softmax's weight for a score this far from the largest. It stops at exp(-80), past which expf is slow.
static inline float softmax_weight(float gap) { return expf(gap < -80 ? -80 : gap); }

// x [rows, width] -> out = weight * x / rms(x).
void rms_norm(number *restrict out, const number *x, const number *weight, int64_t rows, int64_t width,
              float eps) {
#pragma omp parallel for
    for (int64_t n = 0; n < rows; n++) {
        const number *row = x + n * width;
        float squares = 0;
        for (int64_t i = 0; i < width; i++) squares += widen(row[i]) * widen(row[i]);
        float scale = 1 / sqrtf(squares / width + eps);
        for (int64_t i = 0; i < width; i++) {
            out[n * width + i] = narrow(widen(weight[i]) * widen(row[i]) * scale);
        }
    }
}

// gate_up [rows, 2 x units] -> out [rows, units] = silu(gate) * up.
void swiglu(number *restrict out, const number *gate_up, int64_t rows, int64_t units) {
#pragma omp parallel for
    for (int64_t n = 0; n < rows; n++) {
        const number *gates = gate_up + 2 * n * units;
        const number *ups = gates + units;
        for (int64_t i = 0; i < units; i++) {
            float gate = widen(gates[i]);
            out[n * units + i] = narrow(gate / (1 + expf(-gate)) * widen(ups[i]));
        }
    }
}

// One head: x cos + rotate_half(x) sin, where `signed_sin` holds rotate_half's minus.
static inline void rotate(float *restrict out, const number *x, const number *cos, const number *signed_sin) {
    for (int i = 0; i < D / 2; i++) {
        int j = i + D / 2;
        out[i] = widen(x[i]) * widen(cos[i]) + widen(x[j]) * widen(signed_sin[i]);
        out[j] = widen(x[j]) * widen(cos[j]) + widen(x[i]) * widen(signed_sin[j]);
    }
}

// A path's nodes lie scattered in the pool, so the CPU cannot guess which comes next.
static inline void prefetch(const number *head) {
    for (size_t i = 0; i < D; i += CACHE_LINE / sizeof(number)) __builtin_prefetch(head + i);
}

// softmax(scale q k) v along one path, for the query heads that share a KV head. As in FlashAttention, the
// keys come a block at a time, and a new largest score rescales what has been summed so far.
static void attend(number *out, const float q[GROUP][D], const number *keys, const number *values,
                   const int64_t *path, int64_t depth, float scale) {
    float largest[GROUP];
    float total[GROUP] = {0};   // of the weights, exp(score - largest)
    float sum[GROUP][D] = {0};  // of the values, by those weights
    for (int g = 0; g < GROUP; g++) largest[g] = -INFINITY;

    for (int64_t start = 0; start < depth; start += BLOCK) {
        const int64_t *nodes = path + start;
        int count = smaller(BLOCK, depth - start);
        float scores[GROUP][BLOCK];
        for (int j = 0; j < count; j++) {
            const number *key = keys + nodes[j] * SLOT;
            prefetch(values + nodes[j] * SLOT);
            for (int g = 0; g < GROUP; g++) {
                float score = 0;
                for (int i = 0; i < D; i++) score += q[g][i] * widen(key[i]);
                scores[g][j] = score;
            }
        }

        float weights[GROUP][BLOCK];
        for (int g = 0; g < GROUP; g++) {
            for (int j = count; j < BLOCK; j++) scores[g][j] = scores[g][0];  // whole vectors are faster
            float top = largest[g];
#pragma omp simd reduction(max : top)
            for (int j = 0; j < BLOCK; j++) top = scores[g][j] > top ? scores[g][j] : top;
            for (int j = 0; j < BLOCK; j++) weights[g][j] = softmax_weight(scale * (scores[g][j] - top));

            float rescale = softmax_weight(scale * (largest[g] - top));
            largest[g] = top;
            total[g] *= rescale;
            for (int j = 0; j < count; j++) total[g] += weights[g][j];
            for (int i = 0; i < D; i++) sum[g][i] *= rescale;
        }

        for (int j = 0; j < count; j++) {
            const number *value = values + nodes[j] * SLOT;
            if (start + BLOCK + j < depth) prefetch(keys + nodes[BLOCK + j] * SLOT);
            for (int g = 0; g < GROUP; g++) {
                for (int i = 0; i < D; i++) sum[g][i] += weights[g][j] * widen(value[i]);
            }
        }
    }
    for (int g = 0; g < GROUP; g++) {
        for (int i = 0; i < D; i++) out[g * D + i] = narrow(sum[g][i] / total[g]);
    }
}

// A decode step's attention: qkv [rows, PROJECTED], not yet rotated -> out [rows, HEADS, D].
// Row n puts its key and value in the pool at the end of its path, paths[n, positions[n]], and attends to
// the path where it lies. Rows run at once, so the caller must give each a new node that is on no other path.
void decode(number *out, const number *qkv, const number *cos, const number *signed_sin, number *keys,
            number *values, const int64_t *paths, const int64_t *positions, int64_t rows, int64_t width,
            float scale) {
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (int h = 0; h < KV_HEADS; h++) {  // outermost, so that a shared prefix stays in the cache
        for (int64_t n = 0; n < rows; n++) {
            const number *queries = qkv + n * PROJECTED + h * GROUP * D;
            const number *key = qkv + n * PROJECTED + (HEADS + h) * D;
            const number *value = key + SLOT;
            float q[GROUP][D];
            float k[D];
            for (int g = 0; g < GROUP; g++) rotate(q[g], queries + g * D, cos + n * D, signed_sin + n * D);
            rotate(k, key, cos + n * D, signed_sin + n * D);

            const int64_t *path = paths + n * width;
            int64_t own = path[positions[n]] * SLOT + h * D;
            for (int i = 0; i < D; i++) keys[own + i] = narrow(k[i]);
            memcpy(values + own, value, sizeof(number[D]));

            number *result = out + (n * HEADS + h * GROUP) * D;
            attend(result, q, keys + h * D, values + h * D, path, positions[n] + 1, scale);
        }
    }
}

static inline float total_weight(const number *logits, int64_t count, float top, float scale) {
    float total = 0;
    for (int64_t i = 0; i < count; i++) total += softmax_weight(scale * (widen(logits[i]) - top));
    return total;
}

// As `draw` in _decoding.py: logits [rows, vocab] -> a token and its log-prob for each row.
void draw(int64_t *tokens, float *logprobs, const float *temperature, const float *uniform,
          const number *all_logits, int64_t rows, int64_t vocab) {
#pragma omp parallel for
    for (int64_t n = 0; n < rows; n++) {
        const number *logits = all_logits + n * vocab;
        int greedy = temperature[n] == 0;
        float scale = greedy ? 1 : 1 / temperature[n];
        float top = -INFINITY;
#pragma omp simd reduction(max : top)
        for (int64_t i = 0; i < vocab; i++) top = widen(logits[i]) > top ? widen(logits[i]) : top;

        int64_t stretches = (vocab + STRETCH - 1) / STRETCH;
        double before[stretches + 1];  // the weight of all the tokens before a stretch
        before[0] = 0;
        for (int64_t s = 0; s < stretches; s++) {
            int64_t count = smaller(STRETCH, vocab - s * STRETCH);
            before[s + 1] = before[s] + total_weight(logits + s * STRETCH, count, top, scale);
        }

        int64_t token = 0;
        if (greedy) {
            while (token < vocab - 1 && widen(logits[token]) != top) token++;
        } else {  // the first token at which the CDF reaches `uniform`: its stretch, and then its place there
            double target = uniform[n] * before[stretches];
            int64_t s = 0;
            while (s < stretches - 1 && before[s + 1] < target) s++;
            double cdf = before[s];
            for (int64_t i = s * STRETCH; i < smaller((s + 1) * STRETCH, vocab); i++) {
                double next = cdf + total_weight(logits + i, 1, top, scale);
                if (next > cdf) token = i;  // if rounding leaves the target unreached, the last with weight
                if (next >= target) break;
                cdf = next;
            }
        }
        tokens[n] = token;
        logprobs[n] = scale * (widen(logits[token]) - top) - log(before[stretches]);
    }
}
