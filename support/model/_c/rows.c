// RMSNorm and SwiGLU, with their gradients. Each is one pass over memory, where PyTorch makes several.

#include "kernels.h"

static inline float inverse_rms(const number *row, int64_t width, float eps) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < width; i++) squares += widen(row[i]) * widen(row[i]);
    return 1 / sqrtf(squares / width + eps);
}

// x [rows, width] -> out = weight * x / rms(x).
void rms_norm(number *restrict out, const number *x, const number *weight, int64_t rows, int64_t width,
              float eps) {
#pragma omp parallel for
    for (int64_t n = 0; n < rows; n++) {
        const number *row = x + n * width;
        float scale = inverse_rms(row, width, eps);
        for (int64_t i = 0; i < width; i++) {
            out[n * width + i] = narrow(widen(weight[i]) * widen(row[i]) * scale);
        }
    }
}

static inline float sigmoid(float x) {
    float small = fast_exp(-fabsf(x));
    return (x < 0 ? small : 1) / (1 + small);
}

// out [rows, units] = silu(gate) * up. The rows of those two are `pitch` apart, so they may share a tensor.
void swiglu(number *restrict out, const number *gates, const number *ups, int64_t rows, int64_t units,
            int64_t pitch) {
#pragma omp parallel for
    for (int64_t n = 0; n < rows; n++) {
        for (int64_t i = 0; i < units; i++) {
            float gate = widen(gates[n * pitch + i]);
            out[n * units + i] = narrow(gate * sigmoid(gate) * widen(ups[n * pitch + i]));
        }
    }
}

#if !BF16

// With u = x / rms(x) and g = weight * out_grad: x_grad = (g - u mean(g u)) / rms(x).
// The weight's gradient is left in `parts` sums [parts, width], so that no two threads add to one.
void rms_norm_backward(float *restrict x_grad, float *restrict weight_grads, const float *out_grad,
                       const float *x, const float *weight, int64_t rows, int64_t width, int64_t parts,
                       float eps) {
#pragma omp parallel for
    for (int64_t part = 0; part < parts; part++) {
        for (int64_t n = rows * part / parts; n < rows * (part + 1) / parts; n++) {
            const float *row = x + n * width;
            const float *grad = out_grad + n * width;
            float scale = inverse_rms(row, width, eps);
            float mean = 0;
#pragma omp simd reduction(+ : mean)
            for (int64_t i = 0; i < width; i++) mean += weight[i] * grad[i] * row[i];
            mean *= scale / width;
            for (int64_t i = 0; i < width; i++) {
                float u = row[i] * scale;
                x_grad[n * width + i] = (weight[i] * grad[i] - u * mean) * scale;
                weight_grads[part * width + i] += grad[i] * u;
            }
        }
    }
}

// silu(x) = x s, with s = sigmoid(x), and its slope is s (1 + x (1 - s)).
void swiglu_backward(float *restrict gate_grad, float *restrict up_grad, const float *out_grad,
                     const float *gate, const float *up, int64_t count) {
#pragma omp parallel for simd
    for (int64_t i = 0; i < count; i++) {
        float s = sigmoid(gate[i]);
        gate_grad[i] = out_grad[i] * up[i] * s * (1 + gate[i] * (1 - s));
        up_grad[i] = out_grad[i] * gate[i] * s;
    }
}

#endif
