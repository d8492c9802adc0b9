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

// With u = x / rms(x) and g = weight * out_grad: x_grad = (g - u mean(g u)) / rms(x).
// The weight's gradient is left in `parts` sums [parts, width], so that no two threads add to one.
void rms_norm_backward(number *restrict x_grad, float *restrict weight_grads, const number *out_grad,
                       const number *x, const number *weight, int64_t rows, int64_t width, int64_t parts,
                       float eps) {
#pragma omp parallel for
    for (int64_t part = 0; part < parts; part++) {
        for (int64_t n = rows * part / parts; n < rows * (part + 1) / parts; n++) {
            const number *row = x + n * width;
            const number *grad = out_grad + n * width;
            float scale = inverse_rms(row, width, eps);
            float mean = 0;
#pragma omp simd reduction(+ : mean)
            for (int64_t i = 0; i < width; i++) mean += widen(weight[i]) * widen(grad[i]) * widen(row[i]);
            mean *= scale / width;
            for (int64_t i = 0; i < width; i++) {
                float u = widen(row[i]) * scale;
                float g = widen(weight[i]) * widen(grad[i]);
                x_grad[n * width + i] = narrow((g - u * mean) * scale);
                weight_grads[part * width + i] += widen(grad[i]) * u;
            }
        }
    }
}

// silu(x) = x s, with s = sigmoid(x), and its slope is s (1 + x (1 - s)).
void swiglu_backward(number *restrict gate_grad, number *restrict up_grad, const number *out_grad,
                     const number *gates, const number *ups, int64_t count) {
#pragma omp parallel for simd
    for (int64_t i = 0; i < count; i++) {
        float gate = widen(gates[i]), grad = widen(out_grad[i]);
        float s = sigmoid(gate);
        gate_grad[i] = narrow(grad * widen(ups[i]) * s * (1 + gate * (1 - s)));
        up_grad[i] = narrow(grad * gate * s);
    }
}
