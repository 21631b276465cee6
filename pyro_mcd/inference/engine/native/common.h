// What all the kernels share. They include no system header, which keeps their build quick.
#pragma once

#if defined(__AVX512F__)
constexpr long LANES = 16;
#elif defined(__AVX__)
constexpr long LANES = 8;
#else
constexpr long LANES = 4;
#endif
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#define UNROLLED _Pragma("GCC unroll 16")

// As in program.py. `leap` is the stride of the axis of size `depth` that an index picks on.
enum Kind : long { PRODUCT, CHOLESKY, SOLVE, SUM, MAXIMUM, GATHER, SCATTER, INTEGER, FIRST_FORMULA };
struct Operand { long slot, offset, row_stride, column_stride; };
struct Instruction { long kind, rows, columns, depth, leap, arity; double k; Operand out, in[3]; };

struct Matrix {
    float* data;
    long row_stride, column_stride;
    float& at(long row, long column) const { return data[row * row_stride + column * column_stride]; }
    Matrix from(long row, long column) const { return {&at(row, column), row_stride, column_stride}; }
    bool is_consecutive(long rows, long columns) const {
        return (column_stride == 1 || columns == 1) && (row_stride == columns || rows == 1);
    }
};

template <class Number>
static inline Number least(Number a, Number b) { return a < b ? a : b; }

// `__builtin_bit_cast` would need GCC 11.
template <class To, class From>
static inline To bits_as(From from) {
    To to;
    __builtin_memcpy(&to, &from, sizeof to);
    return to;
}

// The coefficients come highest first.
template <long COUNT>
static inline float polynomial(const float (&coefficients)[COUNT], float x) {
    float value = coefficients[0];
    UNROLLED for (long i = 1; i < COUNT; i++) value = value * x + coefficients[i];
    return value;
}
