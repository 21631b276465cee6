// Runs the instructions that program.py lays out. It knows no shape, so one build serves every step.
#include "elementwise.h"
#include "matrices.h"
#include "noise.h"

static bool execute(const Instruction& op, const Matrix& out, const Matrix* in, float* panel) {
    switch (op.kind) {
        case CHOLESKY: return cholesky(op.rows, out, in[0]);
        case GATHER: case SCATTER: return pick(op, out, in[0], in[1]);
        case INTEGER: return integer(op, out, in[0]);
        case PRODUCT: product(op, out, in, panel); break;
        case SOLVE: solve(op, out, in, panel); break;
        case SUM: case MAXIMUM: reduce(op, out, in); break;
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
