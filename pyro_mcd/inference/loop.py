"""The SVI loop: progress, interrupts and divergence, around a `Trainer`."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import pyro
import torch
from numpy.typing import NDArray

from pyro_mcd._utils.global_state import seeded, spawn_seed, threads
from pyro_mcd._utils.notices import notify
from pyro_mcd._utils.progress import progress_bar
from pyro_mcd._utils.turns import yield_to_threads
from pyro_mcd.inference.engine.agreement import trains_as_eagerly
from pyro_mcd.inference.engine.choice import runner_for
from pyro_mcd.inference.engine.native.program import OutOfRangeError
from pyro_mcd.inference.engine.trainer import Engine, NotBatchableError, Trainer
from pyro_mcd.inference.replica import Record, Replica
from pyro_mcd.inference.schedule import Schedule
from pyro_mcd.models.bnn import SLOW_VMAP_WARNING

# The host reads the losses this often, and waits for a GPU at no other time.
STEPS_PER_CHECK, EXPENSIVE_STEPS_PER_CHECK = 100, 10


class Snapshots(Protocol):
    """Where trainers keep their progress, each under its seed."""

    def restore(self, seed: int, trainer: Trainer) -> None: ...
    def record(self, seed: int, trainer: Trainer) -> None: ...
    def write(self) -> None: ...


class Monitor(Protocol):
    def check(self, replicas: Sequence[Replica], step: int, terms: NDArray[np.float64]) -> bool:
        """Look at the replicas, given their recent terms, and say whether they are to stop.

        A resumed fit asks again about the step at which it stands.
        """


def train(
    replicas: Sequence[Replica],
    schedules: Schedule | Sequence[Schedule],
    engine: Engine,
    *,
    progress: bool | None = False,
    label: str = "fit",
    checkpoint: Snapshots | None = None,
    monitor: Monitor | None = None,
) -> list[Record]:
    """Train replicas of one shape in place: together if they can be, else one after another.

    After an interrupt the list holds the replicas that took a step, marked as interrupted.
    """
    if isinstance(schedules, Schedule):
        schedules = [schedules] * len(replicas)
    first, schedule = replicas[0], schedules[0]
    expensive = engine.is_expensive(first, schedule.batch_size)
    # Torch's threads cost a small step more than they save, so they go to its replicas instead.
    small = engine.is_small(first, schedule.batch_size)
    conditions = partial(step_conditions, 1 if small else None)
    with progress_bar(schedule.steps, label, progress) as bar:
        every = EXPENSIVE_STEPS_PER_CHECK if expensive else STEPS_PER_CHECK
        run = partial(
            _train_rightly,
            engine=engine,
            conditions=conditions,
            bar=bar,
            every=every,
            checkpoint=checkpoint,
            monitor=monitor,
        )
        if first.is_pure and not (expensive or first.epochs):
            try:
                return run(replicas, schedules)
            except NotBatchableError:
                pass
        bar.reset(total=schedule.steps * len(replicas))
        batch_size = min(schedule.batch_size, *(replica.size for replica in replicas))
        records: list[Record] = []
        for replica, own in zip(replicas, schedules, strict=True):
            try:
                records += run([replica], [replace(own, batch_size=batch_size)])
            except KeyboardInterrupt:
                if not records:
                    raise
                records[-1] = replace(records[-1], interrupted=True)
            if records[-1].interrupted:
                break
        return records


@contextmanager
def step_conditions(thread_count: int | None, seed: int, device: torch.device) -> Iterator[None]:
    """All the global state that steps need. It is put back before other threads get a turn."""
    with (
        threads(thread_count),
        _denormals_flushed(),
        seeded(seed, device),
        pyro.validation_enabled(False),
        pyro.poutine.block(),
        torch.enable_grad(),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", SLOW_VMAP_WARNING)
        yield


@contextmanager
def _denormals_flushed() -> Iterator[None]:
    """The prior shrinks unused weights without end, and CPUs are slow on such tiny numbers."""
    was_flushing = bool(torch.tensor(1e-30, dtype=torch.float32) * 1e-10 == 0)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)


class _MismatchError(Exception):
    """A compiled step has parted from the eager one, and training is back at its start."""


def _train_rightly(*args: Any, engine: Engine, **options: Any) -> list[Record]:
    try:
        return _train_together(*args, engine=engine, **options)
    except _MismatchError as error:
        notify(
            f"The compiled step cannot be trusted, so training starts again without it: {error}."
        )
    return _train_together(*args, engine=replace(engine, compile=False), **options)


def _train_together(
    replicas: Sequence[Replica],
    schedules: Sequence[Schedule],
    *,
    engine: Engine,
    conditions: Callable[[int, torch.device], AbstractContextManager[None]],
    bar: Any,
    every: int,
    checkpoint: Snapshots | None,
    monitor: Monitor | None,
) -> list[Record]:
    start, interrupted, total = time.perf_counter(), False, schedules[0].steps
    for replica in replicas:
        replica.model.train()
    seed, device = replicas[0].seed, replicas[0].y.device
    allowed, shown, fault = torch.get_num_threads(), bar.n, None
    with conditions(seed, device):
        trainer = Trainer(replicas, schedules, engine, allowed)
        compile_seconds = -time.perf_counter()
        trainer.runner = runner_for(trainer, engine, bar.set_postfix_str)
        compile_seconds += time.perf_counter()
        initial = [t.clone() for t in trainer.step.state if trainer.runner.mode != "eager"]
        if checkpoint is not None:
            checkpoint.restore(seed, trainer)
            bar.update(trainer.steps_taken)
    alive = np.isfinite(trainer.terms()).all((0, 2))
    # Scoring an expensive network every few steps would cost more than training it.
    epoch = min(replicas[0].size // schedules[0].batch_size, total // 10, STEPS_PER_CHECK)
    watched = every * max(1, epoch // every)
    try:
        while not _stops(monitor, trainer, watched) and (done := trainer.steps_taken) < total:
            steps = min(every, total - done)
            # A seed for each run of steps lets a resumed run draw what an unbroken one would.
            with conditions(spawn_seed(seed, done, 0), device):
                trainer.advance(steps)
            recent = trainer.terms(done)
            alive &= np.isfinite(recent).all((0, 2))
            if not alive.any():
                break
            log_likelihood, kl = recent[:, alive].mean((0, 1))
            bar.set_postfix_str(f"log-likelihood {log_likelihood:.4g}, KL {kl:.4g}", False)
            bar.update(steps)
            if checkpoint is not None:
                checkpoint.record(seed, trainer)
            yield_to_threads()
        with conditions(seed, device):
            if not trains_as_eagerly(trainer, trainer.runner):
                fault = "by the end it no longer gave what your code gives"
    except OutOfRangeError as error:
        fault = str(error)
    except KeyboardInterrupt:
        interrupted = True
        if not trainer.steps_taken:
            raise
    finally:
        if checkpoint is not None:
            checkpoint.write()
    if fault is not None:
        trainer.resume(torch.empty(0, len(replicas), 2), initial)
        for replica in replicas:
            replica.model.stop_warming_up(None)
        if checkpoint is not None:
            checkpoint.record(seed, trainer)
            checkpoint.write()
        bar.update(shown - bar.n)
        raise _MismatchError(fault)
    if engine.shard is not None and not interrupted:
        # The running statistics, as under `DistributedDataParallel`.
        engine.shard.copy_from_first(trainer.step.state[3:])
    trainer.step.write_back()
    for replica in replicas:
        replica.model.eval()
    terms = trainer.terms()
    finite = trainer.step.state[0].view(len(replicas), -1).isfinite().all(1).tolist()
    seconds = time.perf_counter() - start - compile_seconds
    return [
        Record(
            terms[:, index],
            trainer.runner.mode,
            seconds / len(replicas),
            compile_seconds / len(replicas),
            interrupted,
            _failure(terms[:, index], finite[index], schedules[index]),
            tuple(trainer.step.per_example),
        )
        for index in range(len(replicas))
    ]


def _stops(monitor: Monitor | None, trainer: Trainer, since: int) -> bool:
    step, replicas = trainer.steps_taken, trainer.replicas
    if monitor is None or not step or (step % since and step < trainer.steps):
        return False
    trainer.step.write_back()
    share = trainer.noise_warmup()
    with ExitStack() as stack:
        for replica in replicas:
            stack.enter_context(replica.model.warming_up(share.cpu().squeeze()))
        stops = monitor.check(replicas, step, trainer.terms(max(0, step - since)))
    for replica in replicas if stops and share < 1 else ():
        replica.model.stop_warming_up(share)
    return stops


def _failure(terms: NDArray[np.float64], finite_weights: bool, schedule: Schedule) -> str | None:
    bad = ~np.isfinite(terms)
    if finite_weights and not bad.any():
        return None
    step = int(bad.any(1).argmax()) if bad.any() else len(terms)
    what = "KL" if bad.any() and not bad[step, 0] else "log-likelihood"
    if step == 0 and what == "KL":
        cause = "the lengthscale or the network's starting weights are extreme"
    elif step == 0:
        cause = "the network gives NaN or huge outputs on this data, or tau is extreme"
    else:
        cause = (
            f"the learning rate ({schedule.learning_rate:g}) is too high, or the network "
            "has an operation with no finite gradient, such as a root or logarithm of zero"
        )
    return f"the {what} is not finite at step {step + 1}. The likely cause: {cause}"
