"""Every operation that the recorder writes down, against torch.

Each case runs on random types, shapes, strides and values. It may be refused, or stop at a value
that is out of range. It may never give another result than torch's.
"""

import math
import os
import random
from contextlib import suppress

import pytest
import torch
from torch.nn import functional as f

from pyro_mcd.inference.engine.native.formulas import FORMULAS
from pyro_mcd.inference.engine.native.library import kernels
from pyro_mcd.inference.engine.native.program import OutOfRangeError, Program
from pyro_mcd.inference.engine.native.recorder import KERNELS, Recorder
from pyro_mcd.inference.engine.native.replayed_step import NativeNoise
from pyro_mcd.inference.engine.native.rewrites import REWRITES, UnsupportedError
from pyro_mcd.inference.engine.noise_buffer import NoiseCounter, NoiseSource

pytestmark = pytest.mark.skipif(kernels() is None, reason="needs a C++ compiler")
TRIALS = int(os.environ.get("PYRO_MCD_TRIALS", "8"))
EDGES = {
    torch.float32: [0.0, -0.0, 1, -1, 2, -3, 0.5, 1e-6, -95, 80, math.inf, -math.inf, math.nan],
    torch.float64: [0.1, 1 + 1e-12],
    torch.int64: [0, -1, 4099, 2**24 - 1, 2**24, 2**24 + 1, -(2**24) - 1, 2**40],
    torch.int32: [0, -1, 2**24 + 1],
    torch.uint8: [0, 255],
    torch.bool: [False, True],
}


def changed(a, change):
    change(a := a.clone())
    return a


def matrix(a):
    return a.reshape(-1, a.shape[-1] if a.dim() else 1)


def row(a):
    return matrix(a)[0]


def places(a, b, size):
    """Places below `size`, from either end."""
    return (a + b).detach().flatten().nan_to_num(0, 0, 0).clamp(-size, size - 1).long()


def definite(a):
    return (a := matrix(a)).T @ a / len(a) + torch.eye(a.shape[1])


def batch_norm(a, b, training):
    means, variances = row(b).detach().clone(), row(b).detach().abs() + 1
    # Torch's own gradient is wrong for a weight that is not contiguous.
    rows, affine = torch.cat([matrix(a), matrix(b)]), (row(b).clone(), row(a).clone())
    out = f.batch_norm(rows, means, variances, *affine, training, eps=0.1)
    return out + means + variances


def solve(a, b, upper, left):
    b = matrix(b).T if left else matrix(b)
    return torch.linalg.solve_triangular(definite(a), b, upper=upper, left=left)


UNARY = [
    *("neg", "abs", "floor", "relu", "sqrt", "rsqrt", "reciprocal", "exp", "expm1", "log", "log1p"),
    *(
        "sin",
        "cos",
        "erf",
        "erfc",
        "sign",
        "tanh",
        "sigmoid",
        "sgn",
        "isnan",
        "isfinite",
        "nan_to_num",
    ),
    *("logical_not", "bitwise_not", "float", "long", "int", "bool", "sum", "max", "min", "any"),
    *("all", "tril", "triu"),
]
BINARY = [
    *("eq", "ne", "ge", "gt", "le", "lt", "bitwise_and", "bitwise_or", "clamp_min", "clamp_max"),
    *("add", "sub", "mul", "div", "pow", "fmod", "remainder", "xlogy"),
]
OF_TENSORS = [*BINARY, "logical_and", "logical_or", "maximum", "minimum", "logaddexp"]
# Their arguments broadcast against each other.
ELEMENTWISE = {
    **{name: lambda a, b, n=name: getattr(a, n)() for name in UNARY},
    **{name: lambda a, b, n=name: getattr(a, n)(b) for name in OF_TENSORS},
    **{f"{name} number": lambda a, b, n=name: getattr(a, n)(NUMBER[0]) for name in BINARY},
    **{
        f"{name} in place": lambda a, b, n=name: changed(a, lambda a: getattr(a, n + "_")(b))
        for name in ("copy", "add", "mul", "div", "lt", "logical_and", "clamp_min")
    },
    "floor_divide": lambda a, b: a.long() // b.long().masked_fill(b.long() == 0, 3),
    "lgamma": lambda a, b: a.lgamma(),
    "digamma": lambda a, b: a.detach().digamma(),
    "number first": lambda a, b: (NUMBER[0] - a) + NUMBER[0] ** b,
    "alpha": lambda a, b: a.add(b, alpha=3) - torch.rsub(a, b, alpha=2),
    "addcmul": lambda a, b: a.addcmul(b, a, value=2),
    "addcdiv": lambda a, b: a.addcdiv(a, b, value=-1),
    "lerp": lambda a, b: a.lerp(b, NUMBER[0]),
    "where": lambda a, b: torch.where(a > b, a, b),
    "masked_fill": lambda a, b: a.masked_fill(a > b, NUMBER[0]),
    "clamp": lambda a, b: a.clamp(-1, NUMBER[0]),
    "fill": lambda a, b: changed(a, lambda a: a.fill_(row(b)[0])) + changed(b, torch.zero_),
    "part": lambda a, b: changed(a, lambda a: matrix(a)[:, 0].add_(matrix(a)[:, -1])),
    "constant": lambda a, b: (ones := torch.ones(a.shape)) * b + ones.add_(a),
    "factors": lambda a, b: (-(2 * a) * b.clone()) / (3 * b) - 0.5 * (a * -1).add(b * 4),
    "stale factor": lambda a, b: 2 * (c := a.clone()) * c.mul_(3) + b,
    "xlog1py": torch.special.xlog1py,
    "entr": lambda a, b: torch.special.entr(a),
    "silu": lambda a, b: f.silu(a),
    "softplus": lambda a, b: f.softplus(a, 2, 5),
    "logsigmoid": lambda a, b: f.logsigmoid(a),
    "leaky_relu": lambda a, b: f.leaky_relu(a, 0.2),
    "prelu": lambda a, b: f.prelu(a, row(b)[:1]),
    "hardtanh": lambda a, b: f.relu6(a),
    "elu": lambda a, b: f.selu(a) + f.elu(b.clone(), 0.5, inplace=True),
    "gelu": lambda a, b: f.gelu(a),
    "gelu tanh": lambda a, b: f.gelu(a, approximate="tanh"),
}
# Theirs have one shape.
OTHERS = {
    "loss": lambda a, b: f.binary_cross_entropy_with_logits(a, b.detach(), reduction="none"),
    "sum axis": lambda a, b: a.sum(AXES[0], keepdim=True) + b.sum(dim=None),
    "amax": lambda a, b: a.amax(AXES[0]),
    "amin": lambda a, b: a.amin(AXES[0], True),
    "any axis": lambda a, b: a.any(AXES[0]) | b.all(-1).any(),
    "mean": lambda a, b: a.mean(AXES[0]) + b.mean(),
    "var": lambda a, b: a.var(AXES[0], correction=0) + b.detach().std(),
    "norm": lambda a, b: a / a.norm() + b.norm(1, AXES[0], True),
    "cumsum": lambda a, b: a.cumsum(AXES[0][0]) + b.flip(AXES[0][0]),
    "logsumexp": lambda a, b: a.logsumexp(AXES[0]),
    "softmax": lambda a, b: a.softmax(AXES[0][0]),
    "log_softmax": lambda a, b: a.log_softmax(AXES[0][0]),
    "layer_norm": lambda a, b: f.layer_norm(a, row(a).shape, row(b), row(a), 0.1),
    "bare layer_norm": lambda a, b: f.layer_norm(a, a.shape, eps=0.1),
    "batch_norm": lambda a, b: batch_norm(a, b, True),
    "fixed batch_norm": lambda a, b: batch_norm(a, b, False),
    "cat": lambda a, b: torch.cat([a, torch.zeros(0), b, a.narrow(-1, 0, 0)], -1),
    "stack": lambda a, b: torch.stack([a, b], AXES[0][0]),
    "views": lambda a, b: matrix(a)[::2, -1].sum() + matrix(b).diagonal(),
    "index": lambda a, b: a[places(a, b, len(a))],
    "index later axis": lambda a, b: a[..., places(a, b, a.shape[-1])[None, :5]],
    "two indices": lambda a, b: a[places(a, b, len(a)), places(b, b, a.shape[1])],
    "any index": lambda a, b: matrix(a)[row(b)[:1].long(), row(b)[-1:].long()],
    "any gather": lambda a, b: a.gather(AXES[0][0], (b > 8).long() * 40 - (b < -8).long()),
    "gather": lambda a, b: a.gather(-1, places(a, b, a.shape[-1]).view(a.shape) % a.shape[-1]),
    "index_select": lambda a, b: a.index_select(-1, places(a, b, 9) % a.shape[-1]),
    "index_put": lambda a, b: row(a).index_put((places(a, b, len(row(a))),), b.flatten(), True),
    "embedding": lambda a, b: f.embedding(places(a, b, 9)[None] % len(matrix(a)), matrix(a), 0),
    "products": lambda a, b: matrix(a) @ row(b) + row(a) @ row(b),
    "batched product": lambda a, b: a[None] @ b.transpose(-1, -2)[None],
    "addmm": lambda a, b: torch.addmm(row(a), matrix(a).T, matrix(b)),
    "addmm column": lambda a, b: torch.addmm(row(a)[:, None], matrix(a).T, matrix(b)),
    "baddbmm": lambda a, b: row(a).baddbmm(matrix(a).T[None], matrix(b)[None]),
    "cholesky": lambda a, b: torch.linalg.cholesky(definite(a)),
    "solve": lambda a, b: solve(a, b, NUMBER[0] > 1, AXES[0][0] < 0),
    "noise": lambda a, b: a * torch.randn(a.shape) + torch.empty(b.shape).uniform_() * b,
}
CASES = ELEMENTWISE | OTHERS
# On a non-finite argument, torch's own kernels for these give ±inf or NaN by the processor.
ANY_NON_FINITE = {"gelu", "gelu tanh", "layer_norm", "bare layer_norm", "batch_norm", "var"}
ANY_NON_FINITE |= {"fixed batch_norm"}
NUMBER, AXES = [2], [[0]]  # The trial's Python arguments.


class Argument:
    """A tensor of some type and shape, as a view of a larger one."""

    def __init__(self, rng, shape, dtype, has_edges):
        self.order, self.step = rng.sample(range(len(shape)), len(shape)), rng.choice([1, 1, 2])
        size = [self.step * shape[self.order.index(axis)] for axis in range(len(shape))]
        self.values, self.others = (
            (2 * torch.randn(size)).to(dtype) if dtype != torch.bool else torch.rand(size) < 0.5
            for _ in range(2)
        )
        if has_edges:
            edges = torch.tensor(rng.sample(EDGES[dtype] * 2, rng.randint(1, 3)), dtype=dtype)
            picked = edges[torch.randint(len(edges), size)]
            self.values = torch.where(torch.rand(size) < rng.choice([0.1, 1]), picked, self.values)

    def view(self, whole):
        return whole.permute(self.order)[(slice(self.step - 1, None, self.step),) * whole.dim()]


def trial(name, number):
    """A function of two tensors, the tensors to record it on, and those to run it on.

    The first trials are ordinary, the even ones have gradients, and the odd ones have edge values.
    """
    rng = random.Random(f"{name} {number}")
    torch.manual_seed(rng.getrandbits(32))
    shape = rng.choices([1, 2, 3, 17, 40], k=rng.randint(0, 3)) if number > 1 else [5, 19]
    other = [rng.choice([1, size, size]) for size in shape][rng.randint(0, 1) :]
    NUMBER[0] = rng.choice([2, 3, 1, 0, -1, -2, 0.5, -0.5, 2.5, True, 2**24 + 1][: 2 + 2 * number])
    AXES[0] = [axis - rng.choice([0, len(shape)]) for axis in range(len(shape) or 1)]
    AXES[0] = rng.sample(AXES[0], rng.randint(1, len(AXES[0])))
    types = [torch.float32] * 2
    if number % 4 > 1:
        types = rng.choices(list(EDGES), [2, 0.3, 4, 1, 0.3, 4], k=2)
    shapes = shape, other if name in ELEMENTWISE else shape
    arguments = [Argument(rng, *pair, number % 2) for pair in zip(shapes, types, strict=True)]

    def function(*wholes):
        leaves = [t.detach().requires_grad_(t.is_floating_point() > number % 2) for t in wholes]
        out = CASES[name](*(a.view(leaf) for a, leaf in zip(arguments, leaves, strict=True)))
        if not out.requires_grad:
            return [out.detach()]
        weights = torch.arange(out.numel()).cos().view(out.shape).to(out.dtype)
        leaves = [leaf for leaf in leaves if leaf.requires_grad]
        return [out.detach(), *torch.autograd.grad(out, leaves, weights, materialize_grads=True)]

    return function, [a.others for a in arguments], [a.values for a in arguments]


def replayed(function, recorded_on, inputs):
    """It is recorded on other values than it runs on, so none of them can be frozen into it."""
    results = [torch.full(out.shape, 7, dtype=out.dtype) for out in function(*recorded_on)]

    def step(*tensors):
        for result, out in zip(
            tensors[len(inputs) :], function(*tensors[: len(inputs)]), strict=True
        ):
            result.copy_(out)

    program = Program(step, [*recorded_on, *results])
    torch.manual_seed(0)
    program([*inputs, *results], 1, 1)
    return results


def assert_close(found, expected, label, alike=False, largest=1e9):
    if not expected.is_floating_point():
        assert torch.equal(found, expected), label
        return
    if alike:
        found, expected = (t.where(t.isfinite(), math.nan) for t in (found, expected))
    # Terms may cancel, so an error is measured beside the largest result, up to a point.
    scale = expected.nan_to_num(0, 0, 0).abs().clamp(1, largest).max().item()
    torch.testing.assert_close(
        found, expected, rtol=1e-4, atol=3e-5 * scale, equal_nan=True, msg=f"{label}: {{}}".format
    )


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("name", CASES)
def test_an_operation_gives_torchs_result_or_none(name):
    compared, largest = 0, 100 if name in ELEMENTWISE else 1e9
    for number in range(max(TRIALS, 200)):
        if compared and number >= TRIALS:
            break
        function, recorded_on, inputs = trial(name, number)
        try:
            function(*recorded_on)
        except (RuntimeError, TypeError, IndexError, ValueError):
            continue  # Torch does not take these types or shapes.
        with suppress(UnsupportedError, OutOfRangeError):
            found = replayed(function, recorded_on, inputs)
            torch.manual_seed(0)
            for pair in zip(found, function(*inputs), strict=True):
                assert_close(*pair, f"trial {number}", name in ANY_NON_FINITE, largest)
            compared += 1
    assert compared


def test_the_cases_meet_every_operation_that_is_recorded(monkeypatch):
    met, dispatch = set(), Recorder.__torch_dispatch__

    def noting(self, func, *args, **kwargs):
        met.add(func.overloadpacket.__name__.removesuffix("_"))
        return dispatch(self, func, *args, **kwargs)

    monkeypatch.setattr(Recorder, "__torch_dispatch__", noting)
    for name in CASES:
        for number in range(200):
            function, recorded_on, _ = trial(name, number)
            with suppress(UnsupportedError):
                Program(function, recorded_on)
                break
    assert sorted({*FORMULAS, *KERNELS, *REWRITES} - met) == []


@pytest.mark.parametrize(
    ("function", "a", "b"),
    [
        (lambda a, b: a + b, [True, False], [True, True]),
        (torch.logical_and, [2.0, 0.0], [3.0, 1.0]),
        (lambda a, b: a.clone().copy_(b), [False, True], [0.5, 0.0]),
        (lambda a, b: a[b], [1.0, -math.inf, 3.0], [2, -3]),
        (lambda a, b: a[b], [True, False], [1, 1, 0]),
        (lambda a, b: torch.stack([a.logsumexp(0), b.amax(0)]), [-math.inf] * 2, [math.nan, 1.0]),
        (lambda a, b: a.digamma() + torch.xlogy(2, b), [-1.5, -2.0, 0.0], [1.0, 2.0, 3.0]),
        (lambda a, b: torch.cat([a / a.norm(), b[:0]]) + b.sum(dim=None), [3.0, 4.0], [1.0]),
    ],
)
def test_awkward_values_are_replayed_and_not_merely_refused(function, a, b):
    inputs = torch.tensor(a), torch.tensor(b)
    (found,) = replayed(lambda *x: [function(*x)], [*map(torch.ones_like, inputs)], inputs)
    torch.testing.assert_close(found, function(*inputs), equal_nan=True)


@pytest.mark.parametrize(
    ("function", "a", "b"),
    [
        (torch.eq, [2**24], [2**24 + 1]),
        (lambda a, b: a * b == b, [4099], [4099]),
        (lambda a, b: a[b], [1.0, 2.0], [2]),
        (lambda a, b: a[b], [1.0, 2.0], [-3]),
        (lambda a, b: a[b - 1, b], [[1.0, 2.0], [3.0, 4.0]], [2]),
        (lambda a, b: torch.linalg.cholesky(a * b), [[1.0]], [-1.0]),
    ],
)
def test_it_stops_at_a_value_that_is_out_of_range(function, a, b):
    inputs = torch.tensor(a), torch.tensor(b)
    with pytest.raises(OutOfRangeError):
        replayed(lambda *x: [function(*x)], [*map(torch.ones_like, inputs)], inputs)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x.bernoulli(),
        lambda x: x.double().exp(),
        lambda x: x.view(torch.int32),
        lambda x: x.div(2, rounding_mode="floor"),
        torch.zeros(3).add_,
    ],
)
def test_what_it_cannot_replay_is_refused(function):
    with pytest.raises(UnsupportedError):
        Program(lambda x: x.copy_(function(x)), [torch.ones(3)])


@pytest.mark.parametrize("seed", range(3 * TRIALS))
def test_matrix_products_of_any_shape_are_torchs(seed):
    rng = random.Random(seed)
    rows, depth, columns = rng.choices([1, 2, 3, 5, 13, 16, 33, 50, 64, 70, 130], k=3)
    shapes = (rows, depth), (depth, columns), (columns,)
    arguments = [Argument(rng, shape, torch.float32, False) for shape in shapes]

    def product(*wholes):
        a, b, bias = (each.view(whole) for each, whole in zip(arguments, wholes, strict=True))
        return [torch.addmm(bias, a, b) + a @ b]

    inputs = [each.values for each in arguments]
    (found,) = replayed(product, [each.others for each in arguments], inputs)
    assert_close(found, *product(*inputs), f"seed {seed}")


@pytest.mark.parametrize("seed", range(3 * TRIALS))
def test_sums_and_broadcasts_of_any_shape_are_torchs(seed):
    rng = random.Random(seed)
    rows, columns = rng.choices([1, 2, 3, 6, 13, 16, 33, 64, 70, 1100], k=2)
    shapes = (rows, columns), (rows, columns), (rows, 1), (columns,)

    def function(a, b, column, row):
        terms = a * b, a * row, a[:, columns // 2 :], a * column + row, (b - column).abs()
        sums = [term.clone().sum(axis) for term in terms for axis in (0, 1)]
        return [*sums, (a * a).sum(), (b * row).sum(1), a.amax(0), a.amax(1), terms[3]]

    torch.manual_seed(seed)
    recorded_on, inputs = ([*map(torch.randn, shapes)] for _ in range(2))
    for pair in zip(replayed(function, recorded_on, inputs), function(*inputs), strict=True):
        assert_close(*pair, f"seed {seed}")


def test_a_long_sum_keeps_its_digits():
    values = torch.full((300_000,), 0.7)
    (found,) = replayed(lambda a: [a.sum()], [torch.ones_like(values)], [values])
    assert float(found) == pytest.approx(float(values.double().sum()), rel=3e-6)


def test_a_result_is_not_reused_or_put_off_once_its_arguments_have_changed():
    def function(a, b):
        own = a.clone()
        first, product, squares, repeat = own.exp(), own * b, own * own, b.exp()
        own.add_(1)
        repeat.mul_(2)
        return [first, own.exp(), product + a, squares.sum(), repeat, b.exp()]

    recorded_on, inputs = torch.randn(2, 2, 40, generator=torch.Generator().manual_seed(0))
    found, expected = replayed(function, [*recorded_on], [*inputs]), function(*inputs)
    torch.testing.assert_close(found, expected)


def test_the_sigmoid_and_silus_slope_keep_their_digits_over_the_whole_range():
    def function(a):
        leaf = a.detach().requires_grad_()
        return [a.sigmoid(), *torch.autograd.grad(torch.nn.functional.silu(leaf).sum(), leaf)]

    sizes = torch.cat([torch.linspace(0, 80, 20_001), torch.logspace(-44, 38, 500)])
    values = torch.cat([sizes, -sizes])
    sigmoid, slope = replayed(function, [torch.ones_like(values)], [values])
    exact_sigmoid, exact_slope = (each.float() for each in function(values.double()))
    torch.testing.assert_close(sigmoid, exact_sigmoid, rtol=1e-5, atol=1e-37)
    torch.testing.assert_close(sigmoid, exact_sigmoid, rtol=0, atol=3e-7)
    torch.testing.assert_close(slope, exact_slope, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("uniforms", "normals"), [(0, 1), (3, 0), (1001, 200_000)])
def test_the_kernels_draw_the_noise_that_torch_does(uniforms, normals):
    measure = NoiseCounter()
    measure.uniforms, measure.normals = uniforms, normals
    own, torchs = (kind(measure, [1, 2], torch.empty(0)) for kind in (NativeNoise, NoiseSource))
    for steps in (3, 1):
        found, expected = own.draw(steps), torchs.draw(steps)
        assert torch.equal(found[0], expected[0])
        torch.testing.assert_close(found[1], expected[1], rtol=1e-6, atol=0)
