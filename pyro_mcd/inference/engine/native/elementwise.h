// Formulas, casts and indexing. FORMULAS(X) comes from formulas.py.
#pragma once
#include "common.h"

// glibc has vector versions of these, and other C libraries only scalar ones.
#if defined(VECTOR_MATHS) && !defined(__clang__)
#define MATHS __attribute__((simd("notinbranch"), const)) float
#else
#define MATHS __attribute__((const)) float
#endif
extern "C" {
MATHS cosf(float) noexcept;
MATHS erfcf(float) noexcept;
MATHS erff(float) noexcept;
MATHS expf(float) noexcept;
MATHS expm1f(float) noexcept;
MATHS log1pf(float) noexcept;
MATHS logf(float) noexcept;
MATHS powf(float, float) noexcept;
MATHS sinf(float) noexcept;
MATHS tanhf(float) noexcept;
float fmodf(float, float) noexcept;
float lgammaf_r(float, int*) noexcept;
}

// Inline, it is several times as fast as by `expf`. exp(−a) is 2ⁿ exp(r), with a small r.
static inline float sigmoid(float a) {
    constexpr float TAYLOR[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    constexpr float ROUNDER = 0x1.8p23f + 127;  // Adding it leaves n + 127 in the lowest bits.
    float x = a < -87 ? 87 : a > 87 ? -87 : -a, rounded = x * 1.442695f + ROUNDER, n = rounded - ROUNDER;
    float power = __builtin_bit_cast(float, __builtin_bit_cast(unsigned, rounded) << 23);
    return (a < -87 ? 0 : 1) / (1 + power * polynomial(TAYLOR, x - n * 0.693359375f + n * 2.1219444e-4f));
}

// Plain `lgammaf` writes its sign to a variable that all threads share.
static inline float log_gamma(float a) {
    int sign;
    return lgammaf_r(a, &sign);
}

static float digamma(double a) {
    constexpr double PI = 3.141592653589793;
    if (a < 0) {
        double fraction = a - __builtin_floor(a);
        return fraction ? digamma(1 - a) - PI / __builtin_tan(PI * fraction) : __builtin_nan("");
    }
    double shift = 0;
    for (; a < 10; a += 1) shift += 1 / a;
    double s = 1 / (a * a);
    return __builtin_log(a) - 0.5 / a - s * (1. / 12 - s * (1. / 120 - s / 252)) - shift;
}

typedef void Formula(long, float*, const float*, const float*, const float*, float);
#define AS_LOOP(expression)                                                                  \
    [](long n, float* out, const float* as, const float* bs, const float* cs,                \
       [[maybe_unused]] float k) {                                                           \
        _Pragma("omp simd") for (long i = 0; i < n; i++) {                                   \
            [[maybe_unused]] float a = as[i], b = bs[i], c = cs[i];                          \
            out[i] = expression;                                                             \
        }                                                                                    \
    },
static Formula* const formulas[] = {FORMULAS(AS_LOOP)};

constexpr long CHUNK = 1024;

// Writes a block of `from` to consecutive places, and may write a vector's worth beyond them.
static inline void spread(float* to, const Matrix& from, long rows, long columns) {
    for (long row = 0; row < rows; row++, to += columns) {
        const float* source = &from.at(row, 0);
        if (from.column_stride) {
            for (long i = 0; i < columns; i++) to[i] = source[i * from.column_stride];
        } else {
            for (long i = 0; i < columns; i += LANES) *(Vector*)&to[i] = *source - Vector{};
        }
    }
}

// A formula reads consecutive numbers, so other operands are spread out, a block at a time.
static void elementwise(const Instruction& op, const Matrix& out, const Matrix* in) {
    alignas(64) float buffers[4][CHUNK + LANES];
    Formula* formula = formulas[op.kind - FIRST_FORMULA];
    bool is_plain = out.is_consecutive(op.rows, op.columns);
    for (long j = 0; j < op.arity; j++) is_plain &= in[j].is_consecutive(op.rows, op.columns);
    if (is_plain) return formula(op.rows * op.columns, out.data, in[0].data, in[1].data, in[2].data, op.k);
    long height = op.rows == 1 || op.columns > CHUNK ? 1 : CHUNK / op.columns;
    if (height > LANES) height -= height % LANES;  // Every block then starts on a whole vector.
    for (long row = 0; row < op.rows; row += height)
        for (long start = 0; start < op.columns; start += CHUNK) {
            long rows = least(height, op.rows - row), columns = least(CHUNK, op.columns - start);
            const float* from[3] = {buffers[0], buffers[1], buffers[2]};
            for (long j = 0; j < op.arity; j++) {
                bool moves = in[j].row_stride || (in[j].column_stride && op.columns > CHUNK);
                if (in[j].is_consecutive(rows, columns)) from[j] = &in[j].at(row, start);
                else if (moves || !(row || start)) spread(buffers[j], in[j].from(row, start), rows, columns);
            }
            float* to = out.is_consecutive(rows, columns) ? &out.at(row, start) : buffers[3];
            formula(rows * columns, to, from[0], from[1], from[2], op.k);
            if (to == buffers[3])
                for (long i = 0; i < rows; i++)
                    for (long j = 0; j < columns; j++) out.at(row + i, start + j) = *to++;
        }
}

// Reads or adds to the places that `index` picks. False if one of them is out of range.
static bool pick(const Instruction& op, const Matrix& out, const Matrix& in, const Matrix& index) {
    for (long row = 0; row < op.rows; row++)
        for (long i = 0; i < op.columns; i++) {
            float place = index.at(row, i);
            if (!(place >= 0 && place < op.depth)) return false;
            long leap = long(place) * op.leap;
            if (op.kind == GATHER) out.at(row, i) = (&in.at(row, i))[leap];
            else (&out.at(row, i))[leap] += in.at(row, i);
        }
    return true;
}

// Rounds towards zero. False if a float could not tell a result from its neighbours.
static bool integer(const Instruction& op, const Matrix& out, const Matrix& in) {
    for (long row = 0; row < op.rows; row++)
        for (long i = 0; i < op.columns; i++) {
            if (!(__builtin_fabsf(in.at(row, i)) < 1 << 24)) return false;
            out.at(row, i) = int(in.at(row, i));
        }
    return true;
}
