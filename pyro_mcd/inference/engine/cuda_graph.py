"""Replaying a step on CUDA as one graph launch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyro_mcd.inference.engine.compiler import Step

WARM_UP_STEPS = 3


def capture(step: Step, inputs: Sequence[Tensor], state: Sequence[Tensor]) -> Step:
    """A step that copies its inputs into fixed memory, and replays `step` on `state`.

    Its result is overwritten by the next call.
    """
    fixed = [tensor.clone() for tensor in inputs]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(state[0].device):
        # Libraries set themselves up on first use, which cannot be captured.
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            scratch = [tensor.clone() for tensor in state]
            for _ in range(WARM_UP_STEPS):
                step(*fixed, *scratch)
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph):
            terms = step(*fixed, *state)

    def replay(*tensors: Tensor) -> Tensor:
        for target, source in zip(fixed, tensors, strict=False):
            target.copy_(source)
        graph.replay()
        return terms

    return replay
