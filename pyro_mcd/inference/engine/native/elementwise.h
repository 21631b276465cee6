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

// Several times as fast as by `expf`, and within 5e-7 of it, but it loses a NaN. exp(−a) is 2ⁿ 2ʳ with
// |r| ≤ ½, and 2ʳ = (e + r) / (e − r), where e = r coth(r ln 2 / 2) is nearly a parabola.
static inline float logistic(float a) {
    constexpr float LOG2_E = 1.442695f, COTH[] = {0.115236312f, 2.88540808f};
    constexpr float ROUNDER = 0x1.8p23f + 127;  // Adding it leaves n + 127 in the lowest bits.
    // Comparing bits is the quickest way to clamp. At the lower end, 2ⁿ is infinite.
    a = bits_as<float>(least(bits_as<unsigned>(least(bits_as<int>(a), bits_as<int>(87.f))), bits_as<unsigned>(-88.7f)));
    float rounded = ROUNDER - a * LOG2_E, r = (ROUNDER - rounded) - a * LOG2_E;
    float power = bits_as<float>(bits_as<unsigned>(rounded) << 23), e = polynomial(COTH, r * r);
    return (e - r) / (e - r + power * (e + r));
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

// Rows of a vector or more must have column strides of 1, or of 0 in an argument.
template <class Expression>
static inline void apply(Expression expression, long rows, long columns, const Matrix& to, const Matrix* in, float k) {
    const Matrix out = to, a = in[0], b = in[1], c = in[2];
    if (columns < LANES) {
        for (long row = 0; row < rows; row++)
            for (long i = 0; i < columns; i++) out.at(row, i) = expression(a.at(row, i), b.at(row, i), c.at(row, i), k);
        return;
    }
    const long last = columns - LANES;
    for (long row = 0; row < rows; row++) {
        // A number that serves a whole row is read from a vector of its copies.
        float same[3][LANES], end[LANES], *results = &out.at(row, 0);
        auto start = [&](const Matrix& from, float* copies) {
            *(Vector*)copies = from.at(row, 0) - Vector{};
            return from.column_stride ? &from.at(row, 0) : copies;
        };
        const float *as = start(a, same[0]), *bs = start(b, same[1]), *cs = start(c, same[2]);
        auto vector = [&](float* into, long i) __attribute__((always_inline)) {
            const float *x = as + i * a.column_stride, *y = bs + i * b.column_stride, *z = cs + i * c.column_stride;
            _Pragma("omp simd") for (int lane = 0; lane < LANES; lane++) into[lane] = expression(x[lane], y[lane], z[lane], k);
        };
        // The last vector overlaps the one before it, which may overwrite its arguments.
        vector(end, last);
        for (long i = 0; i < last; i += LANES) vector(results + i, i);
        *(Vector*)&results[last] = *(Vector*)end;
    }
}

typedef void Formula(long, long, const Matrix&, const Matrix*, float);
#define UNUSED [[maybe_unused]]
#define AS_FUNCTION(expression)                                                                           \
    [](long rows, long columns, const Matrix& out, const Matrix* in, float factor) {                      \
        auto of = [](float a, UNUSED float b, UNUSED float c, UNUSED float k) -> float { return expression; }; \
        apply(of, rows, columns, out, in, factor);                                                        \
    },
static Formula* const formulas[] = {FORMULAS(AS_FUNCTION)};

constexpr long CHUNK = 1024;

static inline void copy(const Matrix to, const Matrix from, long rows, long columns) {
    if (rows > columns) {
        for (long i = 0; i < columns; i++) _Pragma("GCC unroll 4") for (long row = 0; row < rows; row++) to.at(row, i) = from.at(row, i);
    } else {
        for (long row = 0; row < rows; row++) _Pragma("GCC unroll 4") for (long i = 0; i < columns; i++) to.at(row, i) = from.at(row, i);
    }
}

// Writes a block of `from` to consecutive places, and may write a vector's worth beyond them.
static inline void spread(float* to, const Matrix from, long rows, long columns) {
    if (from.column_stride) return copy({to, columns, 1}, from, rows, columns);
    for (long row = 0; row < rows; row++, to += columns)
        for (long i = 0; i < columns; i += LANES) *(Vector*)&to[i] = from.at(row, 0) - Vector{};
}

// Narrow or strided operands are spread out, a block at a time.
static void in_blocks(Formula* formula, const Instruction& op, const Matrix& out, const Matrix* in) {
    alignas(64) float buffers[4][CHUNK + LANES];
    long height = op.columns > CHUNK ? 1 : CHUNK / op.columns;
    for (long row = 0; row < op.rows; row += height)
        for (long start = 0; start < op.columns; start += CHUNK) {
            long rows = least(height, op.rows - row), columns = least(CHUNK, op.columns - start);
            Matrix place = out.from(row, start), buffer = {buffers[3], columns, 1};
            Matrix to = {place.is_consecutive(rows, columns) ? place.data : buffer.data, 0, 1}, from[3] = {to, to, to};
            for (long j = 0; j < op.arity; j++) {
                Matrix block = in[j].from(row, start);
                bool moves = block.row_stride || (block.column_stride && op.columns > CHUNK);
                from[j].data = block.is_consecutive(rows, columns) ? block.data : buffers[j];
                if (from[j].data != block.data && (moves || !(row || start))) spread(buffers[j], block, rows, columns);
            }
            formula(1, rows * columns, to, from, op.k);
            if (to.data == buffer.data) copy(place, buffer, rows, columns);
        }
}

static inline void elementwise(const Instruction& op, const Matrix& out, const Matrix* in) {
    Formula* formula = formulas[op.kind - FIRST_FORMULA];
    long strides = out.column_stride | in[0].column_stride | in[1].column_stride | in[2].column_stride;
    if (op.columns < LANES ? op.rows * op.columns < LANES : strides == 1) formula(op.rows, op.columns, out, in, op.k);
    else in_blocks(formula, op, out, in);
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
