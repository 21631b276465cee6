// Sums, products and triangular systems. A `panel` is scratch memory: 64 numbers for each of `depth`.
#pragma once
#include "common.h"

typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));

// Four of the eight numbers of a and b.
#ifdef __clang__
#define PICKED(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
typedef int Places __attribute__((vector_size(16)));
#define PICKED(a, b, ...) __builtin_shuffle(a, b, Places{__VA_ARGS__})
#endif

static inline void transpose(Four (&m)[4]) {
    Four p = PICKED(m[0], m[1], 0, 4, 1, 5), q = PICKED(m[2], m[3], 0, 4, 1, 5);
    Four r = PICKED(m[0], m[1], 2, 6, 3, 7), s = PICKED(m[2], m[3], 2, 6, 3, 7);
    m[0] = PICKED(p, q, 0, 1, 4, 5), m[1] = PICKED(p, q, 2, 3, 6, 7);
    m[2] = PICKED(r, s, 0, 1, 4, 5), m[3] = PICKED(r, s, 2, 3, 6, 7);
}

// The sum of each of four vectors.
static inline Four totals(const Vector (&vectors)[4]) {
    Four parts[4];
    UNROLLED for (long r = 0; r < 4; r++) {
        const union { Vector whole; Four fours[LANES / 4]; } vector = {vectors[r]};
        parts[r] = vector.fours[0];
        UNROLLED for (long i = 1; i < LANES / 4; i++) parts[r] += vector.fours[i];
    }
    transpose(parts);
    return parts[0] + parts[1] + (parts[2] + parts[3]);
}

// A longer sum is taken in parts, since each term is rounded to the size of the sum so far.
constexpr long LONGEST_SUM = 4096;

// Adds to `out` each row's sum of a b, or of a alone, for rows of a vector or more.
// The last vector of a row overlaps the one before it, and the overlap is left out.
template <bool WEIGHTED>
static void add_row_sums(long rows, long n, const Matrix out, const Matrix a, const Matrix b) {
    if (long half = n / 2; n > LONGEST_SUM) {
        add_row_sums<WEIGHTED>(rows, half, out, a, b);
        return add_row_sums<WEIGHTED>(rows, n - half, out, a.from(0, half), b.from(0, half));
    }
    Vector places;
    for (long lane = 0; lane < LANES; lane++) places[lane] = lane;
    const auto is_new = places >= float(LANES - 1 - (n - 1) % LANES);
    const long last = n - LANES;
    auto term = [&](long row, long i) {
        Vector value = *(Vector*)&a.data[row * a.row_stride + i];
        return WEIGHTED ? value * *(Vector*)&b.data[row * b.row_stride + i] : value;
    };
    // Four sums run at once, so that none waits: those of four rows, or of parts of one.
    long row = 0;
    for (Vector sums[4]; row + 4 <= rows; row += 4) {
        UNROLLED for (long r = 0; r < 4; r++) sums[r] = is_new ? term(row + r, last) : Vector{};
        for (long i = 0; i < last; i += LANES)
            UNROLLED for (long r = 0; r < 4; r++) sums[r] += term(row + r, i);
        Four total = totals(sums);
        UNROLLED for (long r = 0; r < 4; r++) out.at(row + r, 0) += total[r];
    }
    for (; row < rows; row++) {
        Vector sums[4] = {is_new ? term(row, last) : Vector{}};
        long i = 0;
        for (; i + 3 * LANES < last; i += 4 * LANES)
            UNROLLED for (long r = 0; r < 4; r++) sums[r] += term(row, i + r * LANES);
        for (; i < last; i += LANES) sums[0] += term(row, i);
        Four total = totals(sums);
        out.at(row, 0) += total[0] + total[1] + (total[2] + total[3]);
    }
}

// Adds to `out` the sums of a's columns, and gives the number of rows that it has taken.
// It reads four vectors at once, which may span several narrow rows if those are consecutive.
static long add_column_sums(long rows, long n, const Matrix out, const Matrix a) {
    constexpr long WIDTH = 4 * LANES;
    long group = 1;
    if (n < WIDTH) {
        group = a.row_stride == n ? WIDTH / n : 1;
        rows = a.row_stride < n ? 0 : rows - (WIDTH - 1) / n;  // No read may pass the end.
    }
    long row = 0;
    for (long next = 0; next < n; next += WIDTH) {
        long start = n < WIDTH ? 0 : least(next, n - WIDTH);
        Vector sums[4] = {};
        for (row = 0; row < rows; row += group)
            UNROLLED for (long j = 0; j < 4; j++) sums[j] += *(Vector*)(&a.at(row, start) + j * LANES);
        for (long g = 0; g < group; g++)
            for (long j = next - start; j < least(n, WIDTH); j++) out.at(0, start + j) += ((float*)sums)[g * n + j];
    }
    return row;
}

// For numbers or vectors. A NaN stays.
template <class Value>
static inline Value combined(long kind, Value kept, Value value) {
    return kind == SUM ? kept + value : (kept < value) | (value != value) ? value : kept;
}

// Each row into its own result, four rows at once. Gives the number of rows that it has taken.
static long reduce_rows(long kind, long rows, long n, const Matrix out, const Matrix a) {
    long row = 0;
    for (; row + 4 <= rows; row += 4) {
        auto four = [&](const Matrix& m, long i) { return Four{m.at(row, i), m.at(row + 1, i), m.at(row + 2, i), m.at(row + 3, i)}; };
        Four kept = four(out, 0);
        for (long i = 0; i < n; i++) kept = combined(kind, kept, four(a, i));
        UNROLLED for (long r = 0; r < 4; r++) out.at(row + r, 0) = kept[r];
    }
    return row;
}

// Adds to `out`, or raises it, along the axes where its stride is zero. A sum may be of products.
static void reduce(const Instruction& op, const Matrix& out, const Matrix* in) {
    const Matrix &a = in[0], &b = in[1];
    const bool is_weighted = op.arity == 2, sums_runs = op.kind == SUM && a.column_stride == 1;
    if (sums_runs && !out.column_stride && op.columns >= LANES && (!is_weighted || b.column_stride == 1))
        return (is_weighted ? add_row_sums<true> : add_row_sums<false>)(op.rows, op.columns, out, a, b);
    long row = 0;
    if (!is_weighted && sums_runs && out.column_stride && !out.row_stride) row = add_column_sums(op.rows, op.columns, out, a);
    if (!is_weighted && !out.column_stride && out.row_stride) row = reduce_rows(op.kind, op.rows, op.columns, out, a);
    for (; row < op.rows; row++)
        for (long i = 0; i < op.columns; i++)
            out.at(row, i) = combined(op.kind, out.at(row, i), a.at(row, i) * (is_weighted ? b.at(row, i) : 1));
}

// Copies up to a vector's worth of b's columns into rows of `width`. Torch's layers store b transposed.
static void pack(float* panel, long width, const Matrix b, long depth, long columns) {
    long k = 0;
    if (b.row_stride == 1 && columns >= 4) {
        for (long next = 0; next < columns; next += 4) {
            long j = least(next, columns - 4);
            for (k = 0; k + 4 <= depth; k += 4) {
                Four in[4];
                UNROLLED for (long i = 0; i < 4; i++) in[i] = *(Four*)(&b.at(0, j + i) + k);
                transpose(in);
                UNROLLED for (long i = 0; i < 4; i++) *(Four*)&panel[(k + i) * width + j] = in[i];
            }
        }
    } else if (b.column_stride == 1) {
        // What a vector reads beyond a row is never used. It must not read beyond the last.
        for (; (depth - 1 - k) * b.row_stride >= LANES; k++) *(Vector*)&panel[k * width] = *(Vector*)&b.at(k, 0);
    }
    for (; k < depth; k++)
        for (long j = 0; j < columns; j++) panel[k * width + j] = b.at(k, j);
}

// A few vectors' worth of a product's columns: where each vector starts in b and in the result.
template <long VECTORS>
struct Strip {
    const float* b[VECTORS];
    float* out[VECTORS];
    long b_stride;
    Vector bias[VECTORS];
};

// The strip's rows from `row` to `end`, in tiles that stay in registers. Lower tiles take what is left.
template <long ROWS, long VECTORS>
__attribute__((noinline)) static void tiles(const Instruction& op, const Matrix a, const Strip<VECTORS> strip, long row, long end) {
    const long columns = op.columns, depth = op.depth;
    for (; row + ROWS <= end; row += ROWS) {
        Vector tile[ROWS][VECTORS];
        UNROLLED for (long i = 0; i < ROWS; i++)
            UNROLLED for (long j = 0; j < VECTORS; j++) tile[i][j] = strip.bias[j];
        const float* factors = &a.at(row, 0);
        long k = 0, place = 0;
        do {
            UNROLLED for (long i = 0; i < ROWS; i++)
                UNROLLED for (long j = 0; j < VECTORS; j++)
                    tile[i][j] += factors[i * a.row_stride] * *(Vector*)&strip.b[j][place];
            factors += a.column_stride, place += strip.b_stride;
        } while (++k < depth);
        // A row narrower than a vector spills into the next, which is written later, or into spare memory.
        UNROLLED for (long i = 0; i < ROWS; i++)
            UNROLLED for (long j = 0; j < VECTORS; j++) *(Vector*)&strip.out[j][(row + i) * columns] = tile[i][j];
    }
    if constexpr (ROWS > 1)
        if (row < end) tiles<ROWS / 2>(op, a, strip, row, end);
}

// Gives the columns that it has taken, from `first` on. A row's last vector overlaps the one before it.
template <long ROWS, long VECTORS>
static long multiply(const Instruction& op, const Matrix& out, const Matrix* in, float* panel, long first) {
    const long lanes = least(LANES, op.columns);
    const bool packs = lanes < LANES || in[1].column_stride != 1;
    Strip<VECTORS> strip = {{}, {}, packs ? VECTORS * LANES : in[1].row_stride, {}};
    for (long j = 0; j < VECTORS; j++) {
        long start = least(first + j * LANES, op.columns - lanes);
        if (packs) pack(panel + j * LANES, strip.b_stride, in[1].from(0, start), op.depth, lanes);
        strip.b[j] = packs ? panel + j * LANES : &in[1].at(0, start), strip.out[j] = out.data + start;
        for (long lane = 0; lane < lanes; lane++) strip.bias[j][lane] = in[2].at(0, start + lane);
    }
    // A low tile waits for its own sums, so the rows that are over make a few tiles higher instead.
    const long higher = ROWS > 1 ? least(op.rows % ROWS, op.rows / (ROWS + 1)) * (ROWS + 1) : 0;
    if (higher) tiles<ROWS + 1>(op, in[0], strip, 0, higher);
    tiles<ROWS>(op, in[0], strip, higher, op.rows);
    return VECTORS * LANES;
}

// out = a b + bias.
static void product(const Instruction& op, const Matrix& out, const Matrix* in, float* panel) {
    const Matrix &a = in[0], &b = in[1], &bias = in[2];
    if (op.columns <= 2 && op.depth >= 4 * LANES && a.column_stride == 1 && b.row_stride == 1) {
        for (long j = 0; j < op.columns; j++) {
            const float start = bias.at(0, j);
            _Pragma("GCC unroll 4") for (long row = 0; row < op.rows; row++) out.at(row, j) = start;
            add_row_sums<true>(op.rows, op.depth, out.from(0, j), a, {&b.at(0, j), 0, 1});
        }
        return;
    }
    // Only processors with the widest vectors have the registers for several rows of a wide tile.
    constexpr long WIDE_ROWS = LANES == 16 ? 4 : 1;
    for (long first = 0, left; (left = op.columns - first) > 0;)
        first += left > 3 * LANES && (WIDE_ROWS > 1 || op.rows == 1) ? multiply<WIDE_ROWS, 4>(op, out, in, panel, first)
                 : left > LANES                                      ? multiply<5, 2>(op, out, in, panel, first)
                                                                     : multiply<8, 1>(op, out, in, panel, first);
}

// The lower factor of a. False if a is not positive definite.
static bool cholesky(long size, const Matrix& out, const Matrix& a) {
    for (long j = 0; j < size; j++)
        for (long i = 0; i < size; i++) {
            float rest = i < j ? 0 : a.at(i, j);
            for (long k = 0; k < j && i >= j; k++) rest -= out.at(i, k) * out.at(j, k);
            if (i == j && !(rest > 0)) return false;
            out.at(i, j) = i < j ? 0 : i == j ? __builtin_sqrtf(rest) : rest / out.at(j, j);
        }
    return true;
}

// Solves a out = b, a vector's worth of columns at a time. a is upper triangular if k, else lower.
static void solve(const Instruction& op, const Matrix& out, const Matrix* in, float* panel) {
    Vector* solved = (Vector*)panel;
    for (long start = 0; start < op.columns; start += LANES)
        for (long done = 0, columns = least(LANES, op.columns - start); done < op.rows; done++) {
            long row = op.k ? op.rows - 1 - done : done, first = op.k ? row + 1 : 0;
            Vector rest = {};
            for (long j = 0; j < columns; j++) rest[j] = in[1].at(row, start + j);
            for (long k = first; k < first + done; k++) rest -= in[0].at(row, k) * solved[k];
            solved[row] = rest / in[0].at(row, row);
            for (long j = 0; j < columns; j++) out.at(row, start + j) = solved[row][j];
        }
}
