import itertools

import pandas as pd
import pytest
from pyro.infer.autoguide import AutoNormal
from torch import nn

import pyro_mcd as mcd
from pyro_mcd.inference.engine.trainer import Trainer
from pyro_mcd.tuning import numbers
from pyro_mcd.tuning.validation import Validator


def interrupt_after(patch, owner, method, calls):
    original, count = getattr(owner, method), itertools.count(1)

    def interrupted(*args):
        result = original(*args)
        if next(count) == calls:
            raise KeyboardInterrupt
        return result

    patch.setattr(owner, method, interrupted)


def check_loads(posterior, x, path, **own):
    assert posterior.interrupted
    posterior.save(path)
    loaded = mcd.load(path, **own)
    assert loaded.interrupted
    pd.testing.assert_frame_equal(*(p.predict(x, 9).to_frame() for p in (loaded, posterior)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "stages"),
    [
        ({}, {"grid", "noise", "length"}),
        ({"guide": "mean-field", "hidden": (3,)}, {"grid", "noise", "length"}),
        ({"guide": AutoNormal, "hidden": (3,)}, {"grid"}),
        ({"net": nn.Linear(3, 1)}, {"grid"}),
    ],
)
def test_what_an_interrupt_leaves_at_any_stage_loads(line, monkeypatch, tmp_path, options, stages):
    monkeypatch.setattr(numbers, "FOUR_FOLD_ROWS", 0)
    x, y = line(30)
    own = {name: v for name, v in options.items() if name in ("net", "guide") and callable(v)}
    advance, run, calls, first_calls = Trainer.advance, Validator.run, [], {}

    def noting_stage(self, stage, *args):
        first_calls.setdefault(stage, len(calls) + 1)
        return run(self, stage, *args)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "advance", lambda *args: calls.append(advance(*args)))
        patch.setattr(Validator, "run", noting_stage)
        mcd.fit(x, y, steps=2, **options)
    assert set(first_calls) == stages
    for call in [*first_calls.values(), len(calls)]:  # The last is the final fit.
        with monkeypatch.context() as patch:
            interrupt_after(patch, Trainer, "advance", call)
            with pytest.warns(mcd.Notice, match="Interrupted"):
                posterior = mcd.fit(x, y, steps=2, **options)
        check_loads(posterior, x, tmp_path / "model", **own)


def test_an_interrupt_while_candidates_are_scored_or_in_further_training(
    line, monkeypatch, tmp_path
):
    x, y = line(30)
    interrupt_after(monkeypatch, Validator, "_score", 1)
    with pytest.warns(mcd.Notice, match="Interrupted"):
        posterior = mcd.fit(x, y, steps=2)
    check_loads(posterior, x, tmp_path / "model")
    interrupt_after(monkeypatch, Trainer, "advance", 1)
    with pytest.warns(mcd.Notice, match="Interrupted after 100"):
        check_loads(posterior.train_further(x, y, steps=101), x, tmp_path / "model")
