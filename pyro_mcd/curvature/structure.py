"""How much of the Gauss–Newton matrix is kept, by the numbers of rows and weights."""

from pyro_mcd._utils.limits import check_limit

STRUCTURES = "full", "low-rank", "diagonal"
# A factor of the matrix has at most this many rows, and this many numbers in all.
MAX_RANK, MAX_FACTOR = 768, 2**24
# Below this rank the diagonal says more.
LEAST_RANK = 128
# For the full matrix, when it is asked for by name.
MAX_FULL_RANK, MAX_FULL_FACTOR = 8192, 2**27


def affordable_rank(weights: int) -> int:
    return min(MAX_RANK, MAX_FACTOR // weights)


def choose_structure(asked: bool | str, observations: int, weights: int) -> str:
    """`observations` is the rows times the target columns or classes."""
    rank, exact_rank = affordable_rank(weights), min(observations, weights)
    if asked == "full":
        remedy = 'use curvature="low-rank" or "diagonal"'
        check_limit("the rank of the full curvature", exact_rank, MAX_FULL_RANK, remedy)
        check_limit("numbers in the full curvature", exact_rank * weights, MAX_FULL_FACTOR, remedy)
    if asked == "low-rank":
        check_limit("weights of a low-rank curvature", weights, MAX_FACTOR // 8, 'use "diagonal"')
    if isinstance(asked, str):
        return asked
    return "full" if exact_rank <= rank else "low-rank" if rank >= LEAST_RANK else "diagonal"
