"""Every number of the search. docs/results.md has what each stage gains."""

from typing import Any

Changes = dict[str, Any]

# How much validation and training a problem gets.
MIN_ROWS_TO_TUNE, FOUR_FOLD_ROWS, LARGE_ROWS = 20, 600, 4000
MAX_SEARCH_ROWS, MAX_VALIDATION_ROWS = 100_000, 3000
# The short and the long run, for fewer rows than `LARGE_ROWS` and for more.
STEPS, LARGE_STEPS = (1000, 4000), (2000, 10_000)
# A short run of the user's own network makes at most this many multiplications in forward passes.
SHORT_RUN_MULTIPLICATIONS = 1e10
# A network with more weights than this gets fewer folds in proportion, and a shorter long run.
CHEAP_WEIGHTS, DEARER_LONG_RUN = 20_000, 3
# An ensemble has this many members, unless they would have more than this many weights in all.
ENSEMBLE, ENSEMBLE_WEIGHTS = 4, 200_000

# The network, and how many bins the inputs share.
SMOOTH: Changes = {"hidden": (64, 64), "activation": "silu", "gate": 1.0}
FEWEST_BINS, MOST_BINS, BINNED_INPUTS = 8, 64, 256
BINNED_RATES = 0.0003, 0.0025, 0.01

# The noise from which a search starts, and all that it tries.
FIRST_NOISE, ROBUST_NOISE = "heteroscedastic", "heteroscedastic-t"
NOISES = FIRST_NOISE, "gaussian", ROBUST_NOISE, "mixture-density"
LOG_NOISES = "heteroscedastic-log-normal", "log-normal"
# Over a narrower ratio of the largest target to the smallest, the logarithm is nearly a line.
LOG_RATIO = 10.0

# Dropout, from weak to strong regularisation: (input rate, hidden rate), length-scale, the gate's.
LADDER: list[Changes] = [
    {"drop_rate": rates, "lengthscale": lengthscale, "gate": gate}
    for rates, lengthscale, gate in [
        ((0.0, 0.0003), 0.3, 1.0),
        ((0.0, 0.004), 0.5, 1.0),
        ((0.0, 0.02), 1.0, 1.0),
        ((0.0, 0.05), 1.0, 5.0),
        ((0.0, 0.05), 2.0, 15.0),
        ((0.05, 0.2), 1.0, 5.0),
        ((0.05, 0.15), 2.0, 5.0),
        ((0.05, 0.1), 8.0, 15.0),
    ]
]
# The rungs on which a climb starts. A label says less than a number, and so needs more dropout.
FIRST_RUNGS, FIRST_LABEL_RUNGS = (0, 1, 2), (3, 4, 5)
# A best rung whose noise needs this factor has overfitted, so the climb looks further beyond it.
OVERFITTED_NOISE, RUNGS_AHEAD = 1.5, 3
# Guides that learn σ regularise themselves; a longer warm-up keeps them from over-pruning.
SCALE_GRID: list[Changes] = [
    *({"lengthscale": "learned", "kl_warmup": share} for share in (0.25, 0.5, 0.75, 1.0)),
    *({"lengthscale": scale, "kl_warmup": share} for scale in (1.0, 4.0) for share in (0.5, 1.0)),
]
# For a guide that has only its prior to tune.
PRIOR_GRID: list[Changes] = [
    {"lengthscale": lengthscale, "gate": gate}
    for lengthscale, gate in zip(
        (1.0, 0.3, 0.5, 2.0, 3.0, 4.0, 8.0, 16.0),
        (1.0, 1.0, 5.0, 5.0, 15.0, 5.0, 15.0, 15.0),
        strict=True,
    )
]
# An expensive network gets three candidates, which each get this share of its steps.
CANDIDATE_SHARE = 0.25
EXPENSIVE_RATE_GRID: list[Changes] = [{"drop_rate": (0.0, rate)} for rate in (0.005, 0.05, 0.2)]
EXPENSIVE_SCALE_GRID: list[Changes] = [
    {"lengthscale": "learned", "kl_warmup": 0.5},
    {"lengthscale": "learned", "kl_warmup": 1.0},
    {"lengthscale": 4.0, "kl_warmup": 1.0},
]
EXPENSIVE_PRIOR_GRID: list[Changes] = [{"lengthscale": scale} for scale in (1.0, 3.0, 8.0)]
# A hand-written model's prior is the user's, which leaves the rates or else the schedule.
MODEL_RATE_GRID: list[Changes] = [
    {"drop_rate": rates}
    for rates in [
        *((0.0, rate) for rate in (0.0001, 0.001, 0.005, 0.02, 0.05)),
        *[(0.01, 0.05), (0.05, 0.1), (0.05, 0.2)],
    ]
]
SCHEDULE_GRID: list[Changes] = [
    {"learning_rate": rate, "kl_warmup": share}
    for rate in (0.02, 0.01, 0.04, 0.08)
    for share in (0.5, 0.1)
]

# Equal budgets are topped up with the neighbours of a setting, among these values.
HIDDEN_RATES = 0.0001, 0.0003, 0.001, 0.0025, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.35
INPUT_RATES = 0.0, 0.01, 0.05, 0.15
NEIGHBOURS = {
    "lengthscale": (0.3, 1.0, 2.0, 4.0, 8.0, 16.0),
    "gate": (1.0, 5.0, 15.0, 30.0),
    "kl_warmup": (0.25, 0.5, 0.75, 1.0),
}

# A candidate cannot win if it has this many times the best RMSE, or loses this many nats a target.
FAR_WORSE_RMSE, FAR_WORSE_NATS = 2.5, 0.3
# A classifier that needs this hidden rate has learned what its rows hold, and gets no long run.
SATURATED_RATE = 0.05
# A long run that gains this many nats per row on the short ones is tried this many times as long.
STILL_LEARNING, LONGER = 0.25, 3

# Each candidate is scored at the best of these factors on its noise.
NOISE_SCALES = 1.0, 0.5, 0.6, 0.7, 0.85, 1.15, 1.3, 1.5, 1.75, 2.0, 2.5, 3.0, 5.0
# The winner's curvature, in order of preference: the theory's own scale, and then those nearest it.
CURVATURE_SCALES = 1.0, 0.7, 1.5, 0.5, 2.5, 0.3, 4.0, 0.15, 8.0, 0.05, 0.01
# No held-out rows show what a new gap hides, so a regression's members doubt that scale this much.
CURVATURE_DOUBT = 4.0
# For labels and counts, the curvature is never widened. It is narrowed until no offset of its link
# is over this many nats, since an offset is right only on average.
LINKED_SCALES, MOST_OFFSET = (1.0, 0.7, 0.5, 0.35, 0.25, 0.18, 0.12, 0.08, 0.04, 0.01), 0.4
# Factors on the noise scale that was best without curvature, the widest first.
NOISE_FACTORS = 1.3, 1.2, 1.1, 1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.25
# What each choice may cost on the scored rows, in nats per row, to be safer away from them.
# Held-out labels allow the curvature less, since a log loss is small.
CURVATURE_TOLERANCE, LABEL_TOLERANCE, NOISE_TOLERANCE = 0.05, 0.005, 0.01
# With no search, it may cost the training rows' labels this much.
TRAINING_TOLERANCE = 0.03
# The noise is not widened to the point where more than this share is in the 90% intervals.
MOST_COVERED = 0.91
# Narrowing the noise narrows the curvature too, so later rounds may only make up for that.
ROUNDS, NARROWING_ROUNDS = 8, 2

# To hold neighbours out together, the rows are put in order and cut into this many runs.
RUNS = 5
# An order has neighbours if their squared distance is under this share of that of any two rows. It
# is judged on at most this many columns.
NEIGHBOURLY, ORDERING_COLUMNS = 0.9, 64
# If the search scored fewer rows than this, the runs are held out anyway, since they add rows.
FEW_SCORED = 100
# The curvature's scale moves along these values until such runs are covered within these bounds.
FINE_SCALES = tuple(float(f"{1.2**power:.2g}") for power in range(-25, 20))
COVERED_APART = 0.88, 0.94
# If the runs' RMSE is under this share of the targets' spread, another gap can be far harder than
# they were. The scale is then narrowed only while more than this share of them is covered.
EASY_RUNS, MOST_COVERED_IF_EASY = 0.5, 0.99
# The move may cost the search's own folds this many nats per row, or less where scores are surer.
APART_TOLERANCE, LARGE_APART_TOLERANCE = 0.08, 0.03
