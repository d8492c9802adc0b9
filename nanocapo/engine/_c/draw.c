// Drawing a token from logits, in two passes over them.

#include "numbers.h"

enum { STRETCH = 512 };  // tokens of the vocabulary whose weights are summed at a time

static inline float total_weight(const number *logits, int64_t count, float top, float scale) {
    float total = 0;
#pragma omp simd reduction(+ : total)
    for (int64_t i = 0; i < count; i++) total += fast_exp(scale * (widen(logits[i]) - top));
    return total;
}

// As `draw` in ../_decoding.py: logits [rows, vocab] -> a token and its log-prob for each row.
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

        int64_t stretches = pieces(vocab, STRETCH);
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
