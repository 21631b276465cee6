"""The SVI loop: progress, interrupts and divergence, around a `Trainer`."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyro
import torch
from numpy.typing import NDArray

from pyro_mcd._utils.global_state import seeded, spawn_seed, threads
from pyro_mcd._utils.progress import progress_bar
from pyro_mcd._utils.turns import yield_to_threads
from pyro_mcd.inference.engine.acceleration import run_verified
from pyro_mcd.inference.engine.step import Step
from pyro_mcd.inference.engine.trainer import NotBatchableError, Trainer
from pyro_mcd.inference.replica import Record, Replica
from pyro_mcd.inference.run import Run
from pyro_mcd.inference.schedule import Schedule
from pyro_mcd.models.network import SLOW_VMAP_WARNING

# The host reads the losses this often, and waits for a GPU at no other time.
STEPS_PER_CHECK, EXPENSIVE_STEPS_PER_CHECK = 100, 10


# It looks at the replicas, given the step and their recent terms, and says whether they are to
# stop. A resumed fit asks again about the step at which it stands.
Monitor = Callable[[Sequence[Replica], int, NDArray[np.float64]], bool]


def train(
    replicas: Sequence[Replica],
    schedules: Schedule | Sequence[Schedule],
    run: Run,
    *,
    label: str = "fit",
    monitor: Monitor | None = None,
) -> list[Record]:
    """Train replicas of one shape in place: together if they can be, else one after another.

    After an interrupt the list holds the replicas that took a step, marked as interrupted.
    """
    if isinstance(schedules, Schedule):
        schedules = [schedules] * len(replicas)
    first, schedule = replicas[0], schedules[0]
    with progress_bar(schedule.steps, label, run.progress) as bar:
        if first.is_pure and not (first.is_expensive(schedule.batch_size) or first.epochs):
            with suppress(NotBatchableError):
                return _train_together(replicas, schedules, run, bar, monitor)
        bar.reset(total=schedule.steps * len(replicas))
        batch_size = min(schedule.batch_size, *(replica.size for replica in replicas))
        records: list[Record] = []
        for replica, own in zip(replicas, schedules, strict=True):
            try:
                own = replace(own, batch_size=batch_size)
                records += _train_together([replica], [own], run, bar, monitor)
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


def _train_together(
    replicas: Sequence[Replica],
    schedules: Sequence[Schedule],
    run: Run,
    bar: Any,
    monitor: Monitor | None,
) -> list[Record]:
    start, interrupted, first, shown = time.perf_counter(), False, replicas[0], bar.n
    for replica in replicas:
        replica.model.train()
    allowed, checkpoint = torch.get_num_threads(), run.checkpoint
    conditions = partial(_conditions, first, schedules[0].batch_size)
    with conditions(first.seed):
        trainer = Trainer(replicas, schedules, run, allowed)
        compile_seconds = -time.perf_counter()
        trainer.step = trainer.fastest_step(bar.set_postfix_str)
        compile_seconds += time.perf_counter()
        initial = [tensor.clone() for tensor in trainer.state if trainer.step is not trainer.eager]
        if checkpoint is not None:
            checkpoint.restore(first.seed, trainer)

    def work(step: Step) -> None:
        if step is not trainer.step:
            trainer.step = step
            trainer.resume(torch.empty(0, len(replicas), 2), initial)
            for replica in replicas:
                replica.model.stop_warming_up(None)
            if checkpoint is not None:
                checkpoint.record(first.seed, trainer)
                checkpoint.write()
        bar.set_postfix_str("", False)
        bar.update(shown + trainer.steps_taken - bar.n)
        _take_steps(trainer, schedules[0], run, bar, monitor)

    def verify(step: Step) -> bool:
        with conditions(first.seed):
            return trainer.verify(step)

    try:
        run_verified(work, trainer.step, trainer.eager, verify, "training")
    except KeyboardInterrupt:
        interrupted = True
        if not trainer.steps_taken:
            raise
    finally:
        if checkpoint is not None:
            checkpoint.write()
    if run.shard is not None and not interrupted:
        # The running statistics, as under `DistributedDataParallel`.
        run.shard.copy_from_first(trainer.state[3:])
    trainer.svi.write_back()
    for replica in replicas:
        replica.model.eval()
    terms = trainer.terms()
    finite = trainer.state[0].view(len(replicas), -1).isfinite().all(1).tolist()
    seconds = time.perf_counter() - start - compile_seconds
    return [
        Record(
            terms[:, index],
            trainer.step.mode,
            seconds / len(replicas),
            compile_seconds / len(replicas),
            interrupted,
            _failure(terms[:, index], finite[index], schedules[index]),
            tuple(trainer.svi.per_example),
        )
        for index in range(len(replicas))
    ]


def _conditions(replica: Replica, batch_size: int, seed: int) -> AbstractContextManager[None]:
    # Torch's threads cost a small step more than they save, so they go to its replicas instead.
    return step_conditions(1 if replica.is_small(batch_size) else None, seed, replica.y.device)


def _take_steps(
    trainer: Trainer, schedule: Schedule, run: Run, bar: Any, monitor: Monitor | None
) -> None:
    """To the end, or until the monitor stops them or every replica has diverged."""
    first, total, batch_size = trainer.replicas[0], schedule.steps, schedule.batch_size
    every = EXPENSIVE_STEPS_PER_CHECK if first.is_expensive(batch_size) else STEPS_PER_CHECK
    # Scoring an expensive network every few steps would cost more than training it.
    epoch = min(first.size // batch_size, total // 10, STEPS_PER_CHECK)
    watched, alive = every * max(1, epoch // every), np.isfinite(trainer.terms()).all((0, 2))
    while not _stops(monitor, trainer, watched) and (done := trainer.steps_taken) < total:
        steps = min(every, total - done)
        # A seed for each run of steps lets a resumed run draw what an unbroken one would.
        with _conditions(first, batch_size, spawn_seed(first.seed, done, 0)):
            trainer.advance(steps)
        recent = trainer.terms(done)
        alive &= np.isfinite(recent).all((0, 2))
        if not alive.any():
            break
        log_likelihood, kl = recent[:, alive].mean((0, 1))
        bar.set_postfix_str(f"log-likelihood {log_likelihood:.4g}, KL {kl:.4g}", False)
        bar.update(steps)
        if run.checkpoint is not None:
            run.checkpoint.record(first.seed, trainer)
        yield_to_threads()


def _stops(monitor: Monitor | None, trainer: Trainer, since: int) -> bool:
    step, replicas = trainer.steps_taken, trainer.replicas
    if monitor is None or not step or (step % since and step < trainer.steps):
        return False
    trainer.svi.write_back()
    share = trainer.noise_warmup()
    with ExitStack() as stack:
        for replica in replicas:
            stack.enter_context(replica.model.warming_up(share.cpu().squeeze()))
        stops = monitor(replicas, step, trainer.terms(max(0, step - since)))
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
