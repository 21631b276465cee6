"""Running a step on CUDA as one graph launch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyro_mcd.inference.engine.compiler import Function

WARM_UP_STEPS = 3


class Launch:
    """A step that copies its inputs into fixed memory, and runs the graph of `step` on `state`.

    Its result is overwritten by the next call.
    """

    def __init__(self, step: Function, inputs: Sequence[Tensor], state: Sequence[Tensor]) -> None:
        # The graph holds only addresses, so all that the step reads must be kept alive.
        self._step, self._state, self._device = step, state, state[0].device
        self._inputs = [tensor.clone() for tensor in inputs]
        with torch.cuda.device(self._device):
            self._graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            # This also puts the current stream back after a failed capture, which torch does not.
            with torch.cuda.stream(side):
                # Libraries set themselves up on first use, which cannot be captured.
                scratch = [tensor.clone() for tensor in state]
                for _ in range(WARM_UP_STEPS):
                    step(*self._inputs, *scratch)
                self._capture(side)
            torch.cuda.current_stream().wait_stream(side)

    def _capture(self, stream: torch.cuda.Stream) -> None:
        generator = torch.cuda.default_generators[self._device.index]
        before = generator.clone_state()
        try:
            # Left to itself, torch captures on a stream of the first device that it ever used.
            with torch.cuda.graph(self._graph, stream=stream):
                self._terms = self._step(*self._inputs, *self._state)
        except BaseException:
            # Torch 2.11 leaves the generator in the midst of the capture, where it cannot draw.
            generator.graphsafe_set_state(before)
            raise

    def __call__(self, *tensors: Tensor) -> Tensor:
        with torch.cuda.device(self._device):
            for target, source in zip(self._inputs, tensors, strict=False):
                target.copy_(source)
            self._graph.replay()
        return self._terms
