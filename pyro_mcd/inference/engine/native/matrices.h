// Sums, products and triangular systems. A `panel` is scratch memory: 64 numbers for each of `depth`.
#pragma once
#include "common.h"

typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));

static inline Four folded(const Vector& whole) {
    Four sum = {};
    UNROLLED for (long i = 0; i < LANES; i += 4) sum += Four{whole[i], whole[i + 1], whole[i + 2], whole[i + 3]};
    return sum;
}

// Adds to `out` each row's sum of a[i] b[i], or of a[i] alone, for rows of a vector or more.
// The last vector of a row overlaps the one before it, and the overlap is left out.
template <bool WEIGHTED>
static void add_row_sums(long rows, long n, const Matrix& out, const Matrix& a, const float* b) {
    Vector places;
    for (long lane = 0; lane < LANES; lane++) places[lane] = lane;
    const auto is_new = places >= float(LANES - 1 - (n - 1) % LANES);
    for (long row = 0; row < rows; row += 4) {
        Four sums[4] = {};
        UNROLLED for (long r = 0; r < 4; r++) {
            if (row + r >= rows) break;
            const float* from = &a.at(row + r, 0);
            auto term = [&](long i) { return WEIGHTED ? *(Vector*)&from[i] * *(Vector*)&b[i] : *(Vector*)&from[i]; };
            Vector sum = is_new ? term(n - LANES) : Vector{};
            for (long i = 0; i + LANES < n; i += LANES) sum += term(i);
            sums[r] = folded(sum);
        }
        Four totals = {};
        UNROLLED for (long i = 0; i < 4; i++) totals += Four{sums[0][i], sums[1][i], sums[2][i], sums[3][i]};
        for (long r = 0; r < least(4, rows - row); r++) out.at(row + r, 0) += totals[r];
    }
}

static void add_column_sums(long rows, long n, const Matrix& out, const Matrix& a) {
    for (long next = 0; next < n; next += LANES) {
        long start = least(next, n - LANES), row = 0;
        Vector sums[4] = {};
        for (; row + 4 <= rows; row += 4)
            UNROLLED for (long r = 0; r < 4; r++) sums[r] += *(Vector*)&a.at(row + r, start);
        for (; row < rows; row++) sums[0] += *(Vector*)&a.at(row, start);
        Vector total = sums[0] + sums[1] + sums[2] + sums[3];
        for (long j = next - start; j < LANES; j++) out.at(0, start + j) += total[j];
    }
}

// Adds to `out`, or raises it, along the axes where its stride is zero.
static void reduce(const Instruction& op, const Matrix& out, const Matrix& in) {
    if (op.kind == SUM && in.column_stride == 1 && op.columns >= LANES) {
        if (!out.column_stride) return add_row_sums<false>(op.rows, op.columns, out, in, nullptr);
        if (!out.row_stride) return add_column_sums(op.rows, op.columns, out, in);
    }
    // Down the columns if the rows have results of their own, so that no sum waits for the last.
    bool down = out.row_stride && !out.column_stride;
    for (long i = 0; i < (down ? op.columns : op.rows); i++)
        for (long j = 0; j < (down ? op.rows : op.columns); j++) {
            float &kept = down ? out.at(j, i) : out.at(i, j), value = down ? in.at(j, i) : in.at(i, j);
            kept = op.kind == SUM ? kept + value : kept < value || value != value ? value : kept;
        }
}

// Copies `columns` columns of b into rows of `width`. Torch's layers store b transposed.
static void pack(float* panel, long width, const Matrix& b, long depth, long columns) {
    long k = 0;
    if (b.row_stride == 1 && columns >= 4) {
        for (; k + 4 <= depth; k += 4)
            for (long next = 0; next < columns; next += 4) {
                long j = least(next, columns - 4);
                Four in[4];
                UNROLLED for (long i = 0; i < 4; i++) in[i] = *(Four*)&b.at(k, j + i);
                UNROLLED for (long i = 0; i < 4; i++)
                    *(Four*)&panel[(k + i) * width + j] = Four{in[0][i], in[1][i], in[2][i], in[3][i]};
            }
    } else if (b.column_stride == 1) {
        // What a vector reads beyond a row is never used. It must not read beyond the last.
        for (; (depth - 1 - k) * b.row_stride >= LANES; k++)
            for (long j = 0; j < width; j += LANES) *(Vector*)&panel[k * width + j] = *(Vector*)&b.at(k, j);
    }
    for (; k < depth; k++)
        for (long j = 0; j < columns; j++) panel[k * width + j] = b.at(k, j);
}

// out = a b + bias, in tiles that stay in registers. A last tile overlaps the one before it.
template <long ROWS, long VECTORS>
static void tiled(const Instruction& op, const Matrix& out, const Matrix* in, float* panel) {
    constexpr long WIDTH = VECTORS * LANES;
    const long rows = op.rows, stride = op.columns, columns = least(WIDTH, stride);
    const long depth = op.depth, step = in[0].column_stride;
    float* const results = out.data;
    for (long next = 0; next < stride; next += WIDTH) {
        long start = least(next, stride - columns);
        Matrix b = in[1].from(0, start);
        if (columns < WIDTH || b.column_stride != 1)
            pack(panel, WIDTH, b, depth, columns), b = {panel, WIDTH, 1};
        Vector bias[VECTORS] = {};
        for (long j = 0; j < columns; j++) ((float*)bias)[j] = in[2].at(0, start + j);
        for (long row = 0; row < rows; row += ROWS) {
            Vector tile[ROWS][VECTORS];
            const float* a[ROWS];
            UNROLLED for (long i = 0; i < ROWS; i++) {
                a[i] = &in[0].at(least(row + i, rows - 1), 0);
                UNROLLED for (long j = 0; j < VECTORS; j++) tile[i][j] = bias[j];
            }
            for (long k = 0; k < depth; k++)
                UNROLLED for (long i = 0; i < ROWS; i++)
                    UNROLLED for (long j = 0; j < VECTORS; j++)
                        tile[i][j] += a[i][k * step] * *(Vector*)&b.data[k * b.row_stride + j * LANES];
            // A narrow row spills into the next, which is written later, or into spare memory.
            UNROLLED for (long i = 0; i < ROWS; i++)
                if (row + i < rows)
                    UNROLLED for (long j = 0; j < VECTORS; j++)
                        *(Vector*)&results[(row + i) * stride + start + j * LANES] = tile[i][j];
        }
    }
}

static void product(const Instruction& op, const Matrix& out, const Matrix* in, float* panel) {
    const Matrix &a = in[0], &b = in[1], &bias = in[2];
    // Only processors with the widest vectors have the registers for wide tiles.
    long vectors = least((op.columns + LANES - 1) / LANES, LANES == 16 ? 4 : 2);
    if (op.columns <= 2 && op.depth >= LANES && a.column_stride == 1 && b.row_stride == 1) {
        for (long j = 0; j < op.columns; j++) {
            for (long row = 0; row < op.rows; row++) out.at(row, j) = bias.at(0, j);
            add_row_sums<true>(op.rows, op.depth, out.from(0, j), a, &b.at(0, j));
        }
    } else if (op.rows == 1 && op.columns >= 4 * LANES) {
        tiled<1, 4>(op, out, in, panel);
    } else if (op.rows == 1 && op.columns >= LANES) {
        tiled<1, 1>(op, out, in, panel);
    } else if (vectors == 4) {
        tiled<4, 4>(op, out, in, panel);
    } else if (vectors == 1) {
        tiled<8, 1>(op, out, in, panel);
    } else {
        tiled<6, 2>(op, out, in, panel);
    }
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
