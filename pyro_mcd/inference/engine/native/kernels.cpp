// Runs the instructions that program.py lays out. FORMULAS(X) comes from formulas.py.
// It includes no header, and knows no shape, so one quick build serves every step.

// glibc has vector versions of these, and other C libraries only scalar ones.
#if defined(VECTOR_MATHS) && !defined(__clang__)
#define MATHS __attribute__((simd("notinbranch"), const)) float
#else
#define MATHS __attribute__((const)) float
#endif
extern "C" {
MATHS erff(float) noexcept;
MATHS expf(float) noexcept;
MATHS expm1f(float) noexcept;
MATHS log1pf(float) noexcept;
MATHS logf(float) noexcept;
MATHS powf(float, float) noexcept;
MATHS tanhf(float) noexcept;
float lgammaf(float) noexcept;
}

#if defined(__AVX512F__)
constexpr long LANES = 16;
#elif defined(__AVX__)
constexpr long LANES = 8;
#else
constexpr long LANES = 4;
#endif
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
constexpr long CHUNK = 1024;
#define UNROLLED _Pragma("GCC unroll 16")

enum Kind : long { SUM, MAXIMUM, PRODUCT, FIRST_FORMULA };
struct Operand { long slot, offset, row_stride, column_stride; };
struct Instruction { long kind, rows, columns, depth, arity; double k; Operand out, in[3]; };

struct Matrix {
    float* data;
    long row_stride, column_stride;
    float& at(long row, long column) const { return data[row * row_stride + column * column_stride]; }
    Matrix from(long row, long column) const { return {&at(row, column), row_stride, column_stride}; }
    bool is_consecutive(long rows, long columns) const {
        return (column_stride == 1 || columns == 1) && (row_stride == columns || rows == 1);
    }
};

static inline long least(long a, long b) { return a < b ? a : b; }
static inline float sigmoid(float a) { return 1 / (1 + expf(a < -87 ? 87 : -a)); }

static float digamma(double a) {
    double shift = 0;
    for (; a < 10 && a > 0; a += 1) shift += 1 / a;
    double s = 1 / (a * a);
    return __builtin_log(a) - 0.5 / a - s * (1. / 12 - s * (1. / 120 - s / 252)) - shift;
}

typedef void Formula(long, float*, const float*, const float*, const float*, float);
#define AS_LOOP(expression)                                                                  \
    [](long n, float* out, const float* as, const float* bs, const float* cs, float k) {     \
        _Pragma("omp simd") for (long i = 0; i < n; i++) {                                   \
            float a = as[i], b = bs[i], c = cs[i];                                           \
            out[i] = expression;                                                             \
        }                                                                                    \
    },
static Formula* const formulas[] = {FORMULAS(AS_LOOP)};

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
    long height = op.rows == 1 || op.columns > CHUNK ? 1 : CHUNK / op.columns;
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
            formulas[op.kind - FIRST_FORMULA](rows * columns, to, from[0], from[1], from[2], op.k);
            if (to == buffers[3])
                for (long i = 0; i < rows; i++)
                    for (long j = 0; j < columns; j++) out.at(row + i, start + j) = *to++;
        }
}

// The sum of a[i] b[i], or of a[i] without b.
static inline float total(long n, const float* a, const float* b = nullptr) {
    Vector sums = {};
    long i = 0;
    for (; i + LANES <= n; i += LANES)
        sums += b ? *(Vector*)&a[i] * *(Vector*)&b[i] : *(Vector*)&a[i];
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (long lane = 0; lane < LANES; lane++) sum += sums[lane];
    for (; i < n; i++) sum += b ? a[i] * b[i] : a[i];
    return sum;
}

// Adds to `out`, or raises it, along the axes where its stride is zero.
static void reduce(const Instruction& op, const Matrix& out, const Matrix& in) {
    for (long row = 0; row < op.rows; row++) {
        float *to = &out.at(row, 0), *from = &in.at(row, 0);
        bool plain = op.kind == SUM && in.column_stride == 1;
        if (plain && out.column_stride == 0) {
            *to += total(op.columns, from);
        } else if (plain && out.column_stride == 1) {
#pragma omp simd
            for (long i = 0; i < op.columns; i++) to[i] += from[i];
        } else {
            for (long i = 0; i < op.columns; i++) {
                float &kept = out.at(row, i), value = in.at(row, i);
                kept = op.kind == SUM ? kept + value : kept >= value ? kept : value;
            }
        }
    }
}

// Copies `columns` columns of b into rows of `width`. Torch's layers store b transposed.
static inline void pack(float* panel, long width, const Matrix& b, long depth, long columns) {
    long k = 0;
    if (b.row_stride == 1 && columns % 4 == 0) {
        for (; k + 4 <= depth; k += 4)
            for (long j = 0; j < columns; j += 4) {
                Four in[4];
                UNROLLED for (long i = 0; i < 4; i++) in[i] = *(Four*)&b.at(k, j + i);
                UNROLLED for (long i = 0; i < 4; i++)
                    *(Four*)&panel[(k + i) * width + j] = Four{in[0][i], in[1][i], in[2][i], in[3][i]};
            }
    } else if (b.column_stride == 1 && width == LANES && b.row_stride) {
        // What a vector reads beyond a row is never stored. It must not read beyond the last.
        for (; k + LANES < depth; k++) *(Vector*)&panel[k * width] = *(Vector*)&b.at(k, 0);
    }
    for (; k < depth; k++)
        for (long j = 0; j < columns; j++) panel[k * width + j] = b.at(k, j);
}

// out = a b + bias, in tiles that stay in registers. A last tile overlaps the one before it.
template <long ROWS, long VECTORS>
static void tiled(const Instruction& op, const Matrix& out, const Matrix* in, float* panel) {
    constexpr long WIDTH = VECTORS * LANES;
    const long columns = least(WIDTH, op.columns), depth = op.depth, step = in[0].column_stride;
    for (long next = 0; next < op.columns; next += WIDTH) {
        long start = least(next, op.columns - columns);
        Matrix b = in[1].from(0, start);
        if (columns < WIDTH || b.column_stride != 1)
            pack(panel, WIDTH, b, depth, columns), b = {panel, WIDTH, 1};
        Vector bias[VECTORS] = {};
        for (long j = 0; j < columns; j++) ((float*)bias)[j] = in[2].at(0, start + j);
        for (long row = 0; row < op.rows; row += ROWS) {
            Vector tile[ROWS][VECTORS];
            const float* a[ROWS];
            UNROLLED for (long i = 0; i < ROWS; i++) {
                a[i] = &in[0].at(least(row + i, op.rows - 1), 0);
                UNROLLED for (long j = 0; j < VECTORS; j++) tile[i][j] = bias[j];
            }
            for (long k = 0; k < depth; k++)
                UNROLLED for (long i = 0; i < ROWS; i++)
                    UNROLLED for (long j = 0; j < VECTORS; j++)
                        tile[i][j] += a[i][k * step] * *(Vector*)&b.data[k * b.row_stride + j * LANES];
            // A narrow row spills into the next, which is written later, or into spare memory.
            UNROLLED for (long i = 0; i < ROWS; i++)
                if (row + i < op.rows)
                    UNROLLED for (long j = 0; j < VECTORS; j++)
                        *(Vector*)&out.data[(row + i) * op.columns + start + j * LANES] = tile[i][j];
        }
    }
}

static void product(const Instruction& op, const Matrix& out, const Matrix* in, float* panel) {
    const Matrix &a = in[0], &b = in[1], &bias = in[2];
    if (op.columns <= 2 && a.column_stride == 1 && b.row_stride == 1) {
        for (long row = 0; row < op.rows; row++)
            for (long j = 0; j < op.columns; j++)
                out.at(row, j) = bias.at(0, j) + total(op.depth, &a.at(row, 0), &b.at(0, j));
    } else if (op.columns >= 2 * LANES) {
        tiled<4, 2>(op, out, in, panel);
    } else {
        tiled<8, 1>(op, out, in, panel);
    }
}

// Each slot is a tensor: its address, and its strides from step to step and replica to replica.
// One replica takes all its steps before the next starts, so that it stays in the cache.
struct Slot { float* data; long step_stride, replica_stride; };

extern "C" void run(const Instruction* program, long length, const Slot* slots, long steps,
                    long replicas, float* panel) {
    for (long replica = 0; replica < replicas; replica++)
        for (long step = 0; step < steps; step++)
            for (const Instruction* op = program; op < program + length; op++) {
                auto find = [&](const Operand& operand) {
                    const Slot& slot = slots[operand.slot];
                    float* data = slot.data + step * slot.step_stride + replica * slot.replica_stride;
                    return Matrix{data + operand.offset, operand.row_stride, operand.column_stride};
                };
                Matrix out = find(op->out), in[3] = {find(op->in[0]), find(op->in[1]), find(op->in[2])};
                if (op->kind == PRODUCT) product(*op, out, in, panel);
                else if (op->kind < PRODUCT) reduce(*op, out, in[0]);
                else elementwise(*op, out, in);
            }
}
