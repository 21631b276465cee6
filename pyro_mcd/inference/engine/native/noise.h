// The variates of noise_buffer.py, up to rounding, in a fraction of the time.
#pragma once
#include "common.h"

typedef unsigned long long Word;

// NumPy's SFC64.
static inline Word next_word(Word& a, Word& b, Word& c, Word& counter) {
    Word word = a + b + counter++;
    a = b ^ (b >> 11), b = c + (c << 3), c = (c << 24 | c >> 40) + word;
    return word;
}

// √2 erfinv(x), which is x times a smooth function of log₂(1 − x²). Both polynomials interpolate at
// Chebyshev points: log₂(1.5 + t) for |t| ≤ ½, and that function for logarithms from −24 to 0.
static inline float normal_quantile(float x) {
    constexpr float LOG2[] = {-0.0086656995f, 0.014770571f, -0.020790033f, 0.03746649f, -0.0712668f,
                              0.14252593f,    -0.32059848f, 0.961796f,     0.5849625f};
    constexpr float RATIO[] = {
        0.01369931f, -0.014847275f, -0.04363539f, 0.06455683f, 0.016548507f, -0.06596041f,
        0.049432825f, -0.051922828f, 0.055839285f, -0.015344116f, -0.0640423f, 0.19058965f,
        -0.47227263f, 2.0375683f, 3.8423848f};
    int bits = bits_as<int>((1 - x) * (1 + x));
    float mantissa = bits_as<float>((bits & 0x7FFFFF) | 127 << 23);
    float log2 = (bits >> 23) - 127 + polynomial(LOG2, mantissa - 1.5f);
    return x * polynomial(RATIO, log2 * (-1.f / 12) - 1);
}

// Each step takes whole words of the stream: half of one for each uniform, and then each normal.
// A step's variates lie `streams` rows after the last step's. `words` has room for one step's words.
extern "C" void draw(Word* state, long steps, long streams, float* uniform, long uniforms,
                     float* normal, long normals, Word* words) {
    constexpr float TO_UNIT = (1 - 0x1p-24) / 0x1p31;
    typedef int __attribute__((may_alias)) Half;
    const Half* bits = (Half*)words;
    Word a = state[0], b = state[1], c = state[2], counter = state[3];
    for (long step = 0; step < steps; step++) {
        for (long i = 0; i < (uniforms + normals + 1) / 2; i++) words[i] = next_word(a, b, c, counter);
        float *u = uniform + step * streams * uniforms, *z = normal + step * streams * normals;
        // The products get loops of their own, or they would be fused and so rounded otherwise.
        _Pragma("omp simd") for (long i = 0; i < uniforms; i++) u[i] = bits[i] * (TO_UNIT / 2);
        _Pragma("omp simd") for (long i = 0; i < uniforms; i++) u[i] += 0.5f;
        _Pragma("omp simd") for (long i = 0; i < normals; i++) z[i] = bits[uniforms + i] * TO_UNIT;
        _Pragma("omp simd") for (long i = 0; i < normals; i++) z[i] = normal_quantile(z[i]);
    }
    state[0] = a, state[1] = b, state[2] = c, state[3] = counter;
}
