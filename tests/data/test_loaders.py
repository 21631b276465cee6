import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
)

import pyro_mcd as mcd
from pyro_mcd.data.reading import read_rows

X = torch.randn(60, 2, generator=torch.Generator().manual_seed(0))
Y = 2 * X[:, 0] + 0.1 * torch.randn(60, generator=torch.Generator().manual_seed(1))
ROWS, ORDER, NET = TensorDataset(X, Y), X[:, 1].argsort(), nn.Linear(2, 1)


def adopted(*rows):
    return mcd.adopt(NET, *rows, curvature=True, tau=100.0)


@pytest.fixture(scope="module")
def posterior():
    return adopted(X, Y)


class Yielding(IterableDataset):
    def __init__(self, order=lambda: range(60)):
        self.order = order

    def __iter__(self):
        return (ROWS[row] for row in self.order())


class Shared(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return (ROWS[row] for row in range(worker.id, 60, worker.num_workers))


class Endless:
    def __iter__(self):
        while True:
            yield from torch.randperm(60).tolist()


class Undoing(DataLoader):
    def __iter__(self):
        return ((-x, y) for x, y in super().__iter__())


class Slicing(DataLoader):
    """It makes no use of its sampler."""

    def __iter__(self):
        return (ROWS[rows] for rows in self.collate_fn(60).split(7))


def sorting(rows):
    return default_collate(sorted(rows, key=lambda row: float(row[1])))


@pytest.mark.parametrize(
    "loader",
    [
        DataLoader(ROWS, 7, drop_last=True),
        DataLoader(ROWS, 7, sampler=torch.arange(60)),
        DataLoader(ROWS, batch_sampler=[range(50), range(50, 60)]),
        DataLoader(ROWS, None, sampler=BatchSampler(range(60), 7, False)),
        DataLoader(ROWS, 7, sampler=DistributedSampler(ROWS, 1, 0, shuffle=False)),
        DataLoader(Yielding(), 7, drop_last=True),
        Undoing(TensorDataset(-X, Y), 7),
        Slicing(ROWS, collate_fn=torch.arange),
        pytest.param(DataLoader(Shared(), 7, num_workers=2), marks=pytest.mark.slow),
    ],
)
def test_predictions_come_in_the_data_sets_order(posterior, loader):
    np.testing.assert_allclose(posterior.predict(loader, 2).mean, NET(X).detach()[:, 0], atol=1e-5)


@pytest.mark.parametrize(
    ("loader", "cause"),
    [
        (DataLoader(ROWS, 7, shuffle=True), "shuffle=False"),
        (DataLoader(ROWS, 7, sampler=ORDER.tolist()), "once and in order"),
        (DataLoader(ROWS, 7, sampler=range(10, 60)), "Subset"),
        (DataLoader(ROWS, 7, sampler=Endless()), "once and in order"),
        (DataLoader(ROWS, batch_sampler=ORDER.split(7)), "once and in order"),
        (DataLoader(ROWS, batch_sampler=BatchSampler(range(60), 7, True)), "once and in order"),
        (DataLoader(ROWS, None, sampler=ORDER.split(7)), "once and in order"),
        (DataLoader(ROWS, 7, collate_fn=sorting), "collate_fn sorts"),
        (DataLoader(ROWS, 7, collate_fn=lambda rows: default_collate(rows[1:])), "drops rows"),
        (DataLoader(Yielding(lambda: torch.randperm(60)), 7), "data set shuffles"),
        (Slicing(ROWS, collate_fn=torch.randperm), "shuffles"),
    ],
)
def test_a_loader_that_would_mix_up_predictions_is_refused(posterior, loader, cause):
    with pytest.raises(ValueError, match=cause):
        posterior.predict(loader)


@pytest.mark.parametrize(
    ("loader", "rows"),
    [
        (DataLoader(ROWS, 25, shuffle=True, drop_last=True), 60),
        (DataLoader(ROWS, 25, sampler=RandomSampler(ROWS, True, 1500)), 60),
        (DataLoader(ROWS, 25, sampler=RandomSampler(ROWS, True, 6)), 60),
        (DataLoader(ROWS, 25, sampler=Endless()), 60),
        (DataLoader(ROWS, 25, sampler=DistributedSampler(ROWS, 3, 1)), 60),
        (DataLoader(ROWS, 25, sampler=SubsetRandomSampler(range(20))), 20),
        (DataLoader(ROWS, 25, sampler=WeightedRandomSampler([1] * 30 + [5] * 10, 15)), 40),
        (DataLoader(ROWS, batch_sampler=[range(20), range(10, 30)]), 30),
        (DataLoader(ROWS, None, sampler=BatchSampler(RandomSampler(ROWS, True), 25, True)), 60),
        pytest.param(DataLoader(Yielding(), 7, num_workers=2), 60, marks=pytest.mark.slow),
    ],
)
def test_each_distinct_row_counts_once(loader, rows):
    posterior, at = adopted(loader), torch.tensor([2.0, 2.0, 1.0])
    design = torch.cat([X[:rows], torch.ones(rows, 1)], 1)
    precision = 100 * design.T @ design + posterior.curvature.prior_precision * torch.eye(3)
    exact = float(at @ precision.inverse() @ at) ** 0.5
    assert posterior.model.data_size == rows
    assert posterior.predict(at[None, :2], 4000).epistemic_std == pytest.approx(exact, rel=0.05)


def test_rows_that_cannot_be_counted_are_refused():
    many = TensorDataset(X.repeat(20, 1), Y.repeat(20))
    with pytest.raises(ValueError, match="draws 2 rows in an epoch"):
        adopted(DataLoader(many, 2, sampler=RandomSampler(many, True, 2)))


def test_training_in_order_is_noticed_whatever_the_sampler(fixed):
    with pytest.warns(mcd.Notice, match="does not shuffle"):
        mcd.fit(DataLoader(ROWS, batch_sampler=[range(30), range(30, 60)]), **fixed)


class Augmented(Dataset):
    def __init__(self, noise, x=X, y=Y):
        self.noise, self.x, self.y = noise, x, y

    def __len__(self):
        return 60

    def __getitem__(self, row):
        return self.x[row] + 0.01 * self.noise(), self.y[row]


def identity(rows, size=7, **options):
    options = options or {"sampler": np.random.permutation(60).tolist()}
    data = read_rows(DataLoader(rows, size, **options), None)
    return data.digest, data.fixed_rows(4).x.tolist()


@pytest.mark.parametrize(
    "noise", [lambda: 0, lambda: torch.randn(2), np.random.normal, random.random]
)
def test_a_digest_knows_each_row_through_shuffling_and_augmentation(noise):
    expected, edited = identity(Augmented(noise)), X.clone()
    edited[41, 1] += 1
    assert identity(Augmented(noise), 9) == expected
    assert identity(Augmented(noise, edited))[0] != expected[0]
    assert identity(Augmented(noise, y=Y.flip(0)))[0] != expected[0]


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_inputs_that_never_repeat_leave_the_targets_to_know_the_rows_by(workers):
    def found(seed, y=Y):
        rows = Augmented(np.random.default_rng(seed).normal, y=y)
        return identity(rows, shuffle=True, num_workers=workers)

    assert found(0) == found(1) != found(0, Y + 1)


def test_a_digest_leaves_the_generators_as_they_were():
    data = read_rows(DataLoader(ROWS, 7, shuffle=True), None)
    before = np.random.get_state()[1].tolist(), random.getstate(), torch.get_rng_state().tolist()
    assert data.digest
    after = np.random.get_state()[1].tolist(), random.getstate(), torch.get_rng_state().tolist()
    assert after == before


@pytest.mark.parametrize("noise", [np.random.normal, np.random.default_rng(0).normal])
def test_a_fit_on_augmented_rows_resumes(fixed, tmp_path, noise):
    def history(**options):
        loader = DataLoader(Augmented(noise), 20, sampler=WeightedRandomSampler(Y.abs() + 1, 60))
        return mcd.fit(loader, **fixed | {"steps": 3}, **options).history

    first = history(checkpoint=tmp_path / "c")
    assert history(checkpoint=tmp_path / "c").equals(first)
    assert not history().equals(first)
