// Runs the instructions that program.py lays out. FORMULAS(X) comes from formulas.py.
// It includes no header, and knows no shape, so one quick build serves every step.

// glibc has vector versions of these, and other C libraries only scalar ones.
#if defined(VECTOR_MATHS) && !defined(__clang__)
#define MATHS __attribute__((simd("notinbranch"), const)) float
#else
#define MATHS __attribute__((const)) float
#endif
extern "C" {
MATHS cosf(float) noexcept;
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

static inline long least(long a, long b) { return a < b ? a : b; }

// The vector `expf` is slow where it would overflow.
static inline float sigmoid(float a) { return (a < -87 ? 0 : 1) / (1 + expf(a < -87 ? 87 : -a)); }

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
                kept = op.kind == SUM ? kept + value : kept < value || value != value ? value : kept;
            }
        }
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

// The lower factor of a. False if a is not positive definite.
static bool cholesky(long size, const Matrix& out, const Matrix& a) {
    for (long j = 0; j < size; j++) {
        for (long i = 0; i < size; i++) out.at(i, j) = i < j ? 0 : a.at(i, j);
        for (long k = 0; k < j; k++)
            for (long i = j; i < size; i++) out.at(i, j) -= out.at(i, k) * out.at(j, k);
        if (!(out.at(j, j) > 0)) return false;
        float root = out.at(j, j) = __builtin_sqrtf(out.at(j, j));
        for (long i = j + 1; i < size; i++) out.at(i, j) /= root;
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

static bool execute(const Instruction& op, const Matrix& out, const Matrix* in, float* panel) {
    switch (op.kind) {
        case CHOLESKY: return cholesky(op.rows, out, in[0]);
        case GATHER: case SCATTER: return pick(op, out, in[0], in[1]);
        case INTEGER: return integer(op, out, in[0]);
        case PRODUCT: product(op, out, in, panel); break;
        case SOLVE: solve(op, out, in, panel); break;
        case SUM: case MAXIMUM: reduce(op, out, in[0]); break;
        default: elementwise(op, out, in);
    }
    return true;
}

// Each slot is a tensor: its address, and its strides from step to step and replica to replica.
// One replica takes all its steps before the next starts, so that it stays in the cache.
struct Slot { float* data; long step_stride, replica_stride; };

// False if it stopped at a value that it cannot follow.
extern "C" bool run(const Instruction* program, long length, const Slot* slots, long count,
                    long steps, long replicas, float* panel) {
    float** data = (float**)__builtin_alloca(count * sizeof(float*));
    auto find = [&](const Operand& operand) {
        return Matrix{data[operand.slot] + operand.offset, operand.row_stride, operand.column_stride};
    };
    for (long replica = 0; replica < replicas; replica++)
        for (long step = 0; step < steps; step++) {
            for (long i = 0; i < count; i++)
                data[i] = slots[i].data + step * slots[i].step_stride + replica * slots[i].replica_stride;
            for (const Instruction* op = program; op < program + length; op++) {
                Matrix in[3] = {find(op->in[0]), find(op->in[1]), find(op->in[2])};
                if (!execute(*op, find(op->out), in, panel)) return false;
            }
        }
    return true;
}
