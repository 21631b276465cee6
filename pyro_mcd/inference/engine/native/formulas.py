"""Torch's elementwise operations, as C++ expressions of their arguments a, b and c.

Every value is held as a float, and k is a constant factor, such as torch's `alpha`. NaN must pass
through, since that is how divergence shows.
"""

# These give 0 or 1, whatever their arguments are.
PREDICATES = {
    "eq": "a == b",
    "ne": "a != b",
    "ge": "a >= b",
    "gt": "a > b",
    "le": "a <= b",
    "lt": "a < b",
    "logical_and": "(a != 0) & (b != 0)",
    "logical_or": "(a != 0) | (b != 0)",
}
# These are exact on integers, as long as their arguments and results are below 2²⁴.
EXACT = {
    "copy": "a",
    "add": "a + k * b",
    "sub": "a - k * b",
    "rsub": "b - k * a",
    "mul": "k * a * b",
    "neg": "-a",
    "abs": "__builtin_fabsf(a)",
    "floor": "__builtin_floorf(a)",
    "fmod": "fmodf(a, b)",
    "where": "a ? b : c",
    "maximum": "(a < b) | (b != b) ? b : a",
    "minimum": "(a > b) | (b != b) ? b : a",
    "relu": "a < 0 ? 0 : a",
}
REAL = {
    "div": "k * a / b",
    "addcmul": "a + k * b * c",
    "addcdiv": "a + k * b / c",
    "lerp": "__builtin_fabsf(c) < 0.5f ? a + c * (b - a) : b - (b - a) * (1 - c)",
    "sqrt": "__builtin_sqrtf(a)",
    "pow": "powf(a, b)",
    "exp": "expf(a)",
    "expm1": "expm1f(a)",
    "log": "logf(a)",
    "log1p": "log1pf(a)",
    "sin": "sinf(a)",
    "cos": "cosf(a)",
    "lgamma": "log_gamma(a)",
    "digamma": "digamma(a)",
    "erf": "erff(a)",
    "erfc": "erfcf(a)",
    "tanh": "tanhf(a)",
    "tanh_backward": "a * (1 - b * b)",
    "sigmoid": "a == a ? logistic(a) : a",
    "sigmoid_backward": "a * (1 - b) * b",
    "threshold_backward": "b <= c ? 0 : a",
    "silu": "a * logistic(a)",
    # c is the silu of b, which one division turns into its sigmoid.
    "silu_backward": "(b = __builtin_fabsf(b) < 1e-30f ? 0.5f : c / b, a * (b + c * (1 - b)))",
}
FORMULAS = PREDICATES | EXACT | REAL
