"""Long predictions by a small built-in network, in the C++ kernels that train it.

Torch passes over a layer's units once for each operation. Here a tile of rows goes through all the
layers while it is in the fastest cache.
"""

import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_mcd.inference.engine.native.library import kernels
from pyro_mcd.inference.engine.native.program import Program
from pyro_mcd.models.mlp import LAYER_RUNNER, through_layers

# From this many multiplications, the kernels save more time than it takes to build them. Beyond
# this many weights, torch's matrix products are as fast.
FEWEST_MULTIPLICATIONS, MOST_WEIGHTS = 5e10, 20_000
TILE_ROWS = 64


@contextmanager
def replayed_if_it_pays(weights: int, draws: int, rows: int) -> Iterator[None]:
    pays = weights <= MOST_WEIGHTS and weights * draws * rows >= FEWEST_MULTIPLICATIONS
    token = LAYER_RUNNER.set(_in_tiles if pays else through_layers)
    try:
        yield
    finally:
        LAYER_RUNNER.reset(token)


def _in_tiles(activation: str, x: Tensor, layers: Sequence[Tensor]) -> Tensor:
    if not (x.is_cpu and x.dtype == torch.float32 and kernels()):
        return through_layers(activation, x, layers)
    # To a program, the tiles are steps and the draws are replicas.
    tiles = pad(x, (0, -x.shape[1] % TILE_ROWS)).unflatten(1, (-1, TILE_ROWS))
    tiles = tiles.transpose(0, 1).contiguous()[:, None]
    outputs = x.new_empty(len(layers[0]), len(tiles), layers[-1].shape[1], TILE_ROWS)
    tensors = [outputs, *(part.contiguous() for part in layers)]
    program = _program(activation, *(part.shape[1:] for part in (outputs[0], tiles[0], *layers)))

    def run(own: Tensor, *weights: Tensor) -> None:
        program([own.transpose(0, 1), tiles, *weights], len(tiles), len(own))

    with ThreadPoolExecutor(count := torch.get_num_threads()) as pool:
        list(pool.map(run, *(part.chunk(count) for part in tensors)))
    return outputs.transpose(1, 2).flatten(2)[..., : x.shape[1]]


@functools.lru_cache(maxsize=16)
def _program(activation: str, *shapes: torch.Size) -> Program:
    def one_tile(outputs: Tensor, x: Tensor, *layers: Tensor) -> None:
        outputs.copy_(through_layers(activation, x, [part[None] for part in layers])[0])

    return Program(one_tile, [torch.zeros(shape, dtype=torch.float32) for shape in shapes])
