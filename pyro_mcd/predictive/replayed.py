"""Long predictions by a small built-in network, in the C++ kernels that train it.

Torch passes over a layer's units once for each operation. Here a tile of rows goes through all the
layers while it is in the fastest cache.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_mcd.inference.engine.acceleration import accelerate
from pyro_mcd.inference.engine.step import Step
from pyro_mcd.models.mlp import LAYER_RUNNER, through_layers

# From this many multiplications, the kernels save more time than it takes to build them. Beyond
# this many weights, torch's matrix products are as fast.
FEWEST_MULTIPLICATIONS, MOST_WEIGHTS = 5e10, 20_000
# One result for all the draws would fragment the heap, by its size in every block of rows.
TILE_ROWS, DRAWS_PER_CALL = 64, 50


@contextmanager
def replayed_if_it_pays(weights: int, draws: int, rows: int) -> Iterator[None]:
    pays = weights <= MOST_WEIGHTS and weights * draws * rows >= FEWEST_MULTIPLICATIONS
    token = LAYER_RUNNER.set(_in_tiles if pays else through_layers)
    try:
        yield
    finally:
        LAYER_RUNNER.reset(token)


def _in_tiles(activation: str, x: Tensor, layers: Sequence[Tensor]) -> Tensor:
    def one_tile(x: Tensor, *layers: Tensor) -> Tensor:
        return through_layers(activation, x, [part[None] for part in layers])[0]

    # To a step, the tiles come one after another and the draws are replicas.
    tiles = pad(x, (0, -x.shape[1] % TILE_ROWS)).unflatten(1, (-1, TILE_ROWS))
    tiles, shape = tiles.transpose(0, 1).contiguous()[:, None], (layers[-1].shape[1], TILE_ROWS)
    example = x.new_empty(1, 1, *shape), [tiles], [part[0].contiguous() for part in layers]
    eager = Step(one_tile, signature=("tile", activation))
    if (step := accelerate(eager, lambda _: True, example, traces=False)) is eager:
        return through_layers(activation, x, layers)

    def run(*weights: Tensor) -> Tensor:
        outputs = x.new_empty(len(weights[0]), len(tiles), *shape)
        step.take(outputs.transpose(0, 1), [tiles], weights)
        return outputs.transpose(1, 2).flatten(2)[..., : x.shape[1]]

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        groups = (part.contiguous().split(DRAWS_PER_CALL) for part in layers)
        return torch.cat(list(pool.map(run, *groups)))
