"""`bayesian`: a network with a guide inside it, for a training loop of the user's own."""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any, NoReturn, Self

import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from pyro_mcd._utils.checks import check_count
from pyro_mcd._utils.global_state import seeded, spawn_seed
from pyro_mcd._utils.turns import in_turn
from pyro_mcd.family.drawing import draw
from pyro_mcd.family.noise import TorchNoise
from pyro_mcd.fitting.first_call import move_input_rate, uses_in_call
from pyro_mcd.fitting.for_trainers import (
    is_distributed,
    run_as_rank,
    save_each_tensor_once,
    with_signature,
)
from pyro_mcd.fitting.small_kl import SmallKL
from pyro_mcd.fitting.trained import TrainedRows
from pyro_mcd.guides.auto import AutoFamily
from pyro_mcd.guides.family import Family
from pyro_mcd.guides.named import TRAINED
from pyro_mcd.guides.uses import UseRecorder
from pyro_mcd.inference.elbo import kl_terms
from pyro_mcd.inference.layer_uses import PerExample
from pyro_mcd.inference.per_example import LayerUse, UndrawnWeight
from pyro_mcd.likelihoods.base import Likelihood
from pyro_mcd.models.call import Call, form_of
from pyro_mcd.models.frozen import sharing
from pyro_mcd.models.layers import evaluating
from pyro_mcd.models.network import Lengthscale, RandomNetwork
from pyro_mcd.models.once import Once
from pyro_mcd.models.own_prior import Prior
from pyro_mcd.models.probe import REFUSALS
from pyro_mcd.models.recomputing import Recomputing
from pyro_mcd.models.roles import Layers
from pyro_mcd.models.vacancies import Vacancies
from pyro_mcd.posterior.posterior import Posterior
from pyro_mcd.predictive.member import Member
from pyro_mcd.settings.building import build_guide, has_families
from pyro_mcd.settings.settings import DropRate, Guide, Settings

DROP_RATE = 0.1


@torch.inference_mode(False)
def bayesian(
    net: nn.Module,
    guide: Guide = "dropout",
    drop_rate: DropRate | None = None,
    *,
    lengthscale: Lengthscale | None = None,
    prior: Prior | None = None,
    layers: Layers = "all",
    per_example: PerExample = "auto",
) -> "Bayesian":
    r"""Make a network's weights random, to train it in a loop of your own.

    The result is a plain `nn.Module`, and no call to Pyro is needed. For N training rows, this
    loss is `fit`'s objective, the negative ELBO, divided by N:

    .. math::

        \mathrm{mean}_n \left[ -\log p(y_n \mid \mathrm{net}(x_n)) \right] + \mathrm{kl}() / N

    The KL holds the prior, so give the optimiser no weight decay.

    Args:
        net: any module. It is copied, and the guide starts from its weights. Its own dropout is
            skipped, because the guide replaces it.
        guide: "dropout", "mean-field", "concrete-dropout", "mixture" or "map", or the class of
            one of these, or your own subclass of `Family`.
        drop_rate: as for `fit`. It is 0.1 by default.
        lengthscale, prior, layers: as for `BNN`.
        per_example: as for `fit`. Turn it off if your loss compares examples with each other.

    Returns:
        A `Bayesian` module, in training mode.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import torch
        >>> _ = torch.manual_seed(0)
        >>> x = torch.randn(100, 2)
        >>> y = (x[:, 0] > 0).long()
        >>> net = mcd.bayesian(torch.nn.Linear(2, 2), guide="mean-field")
        >>> adam = torch.optim.Adam(net.parameters(), lr=0.05)
        >>> for _ in range(100):
        ...     adam.zero_grad()
        ...     loss = torch.nn.functional.cross_entropy(net(x), y) + net.kl() / len(x)
        ...     loss.backward()
        ...     adam.step()
        >>> net.posterior(x, y, likelihood="categorical").predict([[2.0, 0.0]]).labels
        array([1])
    """
    given: dict[str, Any] = {"guide": guide, "drop_rate": drop_rate, "layers": layers}
    return Bayesian(net, given | {"lengthscale": lengthscale, "prior": prior}, per_example)


class Bayesian(nn.Module):
    """A network that draws its weights in every call. `bayesian` makes one.

    Its `parameters` are all that trains: the guide's, and those of the network that are not random.

    Attributes:
        guide: its `AutoFamily`, which has the weights' distributions.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import torch
        >>> net = mcd.bayesian(torch.nn.Linear(3, 2), drop_rate=0.25)
        >>> [tuple(parameter.shape) for parameter in net.parameters()], net.guide.drop_rates()
        ([(2, 3), (2,)], {'net.weight': 0.25})
    """

    # Or Hugging Face's `Trainer` would add up the KLs of the batches that it accumulates.
    accepts_loss_kwargs = False

    def __init__(self, net: nn.Module, given: dict[str, Any], per_example: PerExample) -> None:
        super().__init__()
        settings = Settings(net=net, **given)
        if settings.curvature:
            raise ValueError("curvature comes after training: pass curvature=True to posterior")
        if not has_families(settings.guide):
            raise ValueError(
                f"bayesian takes one of {list(TRAINED)}, or a subclass of Family, and not "
                f"{settings.shown()['guide']!r}. Pass any other guide to fit."
            )
        if settings.traits.has_drop_rate and settings.drop_rate is None:
            settings = replace(settings, drop_rate=DROP_RATE)
        self._given = {name: getattr(settings, name) for name in given}
        self.network = RandomNetwork(net, settings.lengthscale, settings.prior, given["layers"])
        guide: Any = build_guide(settings, self.network)
        self.guide: AutoFamily = guide
        self.network.weights = Vacancies(self.network.net, self.network.initial_weights())
        self.per_example = per_example
        # For each form of the arguments that has come in training.
        self._uses: dict[Hashable, dict[str, LayerUse]] = {}
        rate = None if isinstance(settings.drop_rate, Mapping) else settings.drop_rate
        may_convolve = any(weight.dim() > 2 for weight in self.network.initial_weights())
        # Kept until a call shows the input layer, if that has a rate of its own.
        self._open_rate = rate if rate and (may_convolve or isinstance(rate, tuple)) else None
        for family in (families := [*guide.families().values()]):
            _forget_start(family)
        has_fixed_prior = settings.prior is None and not self.network.learns_prior
        self._small_kl = SmallKL(families) if has_fixed_prior and SmallKL.suits(families) else None
        save_each_tensor_once(self)
        # peft's wrapper names only some of the arguments that it passes on.
        kind: Any = type(getattr(net, "get_base_model", lambda: net)())
        self.__class__ = with_signature(Bayesian, kind)

    @property
    def config(self) -> Any:
        """:meta private:"""
        return self.network.net.config

    @property
    def gradient_checkpointing_enable(self) -> Any:
        """:meta private:"""
        return self.network.net.gradient_checkpointing_enable

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise TypeError("DataParallel cannot copy random weights: use DistributedDataParallel")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for family in self.guide.families().values():
            start = family.site.start.detach()
            start = fn(start) if any(start.stride()) else fn(start.new_zeros(())).expand_as(start)
            family.site = replace(family.site, start=start)
        return super()._apply(fn, recurse)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the network with new weights. This is what calling the module does.

        In evaluation mode all the rows share one draw. In training mode each example gets its own,
        in those layers for which a trial on the first call's rows shows that to be valid.

        Args:
            args, kwargs: whatever the network takes.

        Returns:
            Whatever the network returns.
        """
        if self._open_rate is not None:
            self._settle_rates(Call.of(args, kwargs))
        if is_distributed():
            return run_as_rank(self, partial(self._forward, args, kwargs))
        return self._forward(args, kwargs)

    def _settle_rates(self, call: Call) -> None:
        torch.compiler.disable(move_input_rate)(self.network, self.guide, call, self._open_rate)
        self._open_rate = None

    def _forward(self, args: Any, kwargs: Any) -> Any:
        if not (self.training and self.per_example):
            return self._run({}, args, kwargs)
        if (form := form_of(args, kwargs)) not in self._uses:
            trial, call = torch.compiler.disable(uses_in_call), Call.of(args, kwargs)
            self._uses[form] = trial(self.network, self.guide, call, self.per_example)
        try:
            return self._run(self._uses[form], args, kwargs)
        except REFUSALS:
            if not self._uses[form]:
                raise
        # It may have taken another path than in the trial. A real fault raises again.
        output = self._run({}, args, kwargs)
        self._uses[form] = {}
        return output

    def _run(self, uses: dict[str, LayerUse], args: Any, kwargs: Any) -> Any:
        network, noise = self.network, TorchNoise()
        weights = [
            UndrawnWeight(family.forward(), uses[site], noise, noise)
            if site in uses
            else draw(family.forward(), noise)
            for site, family in self.guide.families().items()
        ]
        with network.using(weights):
            if not (torch.is_grad_enabled() or torch.compiler.is_compiling()):
                return network.net(*args, **kwargs)
            recomputing = Recomputing(partial(network.using, weights))
            with recomputing:  # Under torch.compile, `as` would not give the mode.
                output = network.net(*args, **kwargs)
        if uses and recomputing.has_checkpoints:
            raise RuntimeError("a checkpoint cannot repeat the noise of each example")
        return output

    def kl(self) -> Tensor:
        """Give the KL divergence of the guide from the prior, for the whole training set.

        It does not depend on any call of `forward`. Where it has no closed form, it is estimated
        from a draw of its own. Layers that `layers` leaves as points add their negative log prior.

        Returns:
            A scalar tensor. Divide it by the number of training rows if your loss is a mean.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import torch
            >>> mcd.bayesian(torch.nn.Linear(3, 2)).kl().shape
            torch.Size([])
        """
        network = self.network
        scales = network.prior_scales()
        if self._small_kl and scales.is_cpu and not torch.compiler.is_compiling():
            terms = [self._small_kl(scales)]
        else:
            terms = kl_terms(self.guide.distributions(), network.priors())
        terms += [-term for term in network.log_priors_of_points()]
        return sum(terms[1:], terms[0])

    @in_turn()
    def sample(self, *args: Any, draws: int = 50, seed: int = 0, **kwargs: Any) -> Any:
        """Run the network under many draws, each of which is one function for all the rows.

        It runs in evaluation mode and keeps no gradients.

        Args:
            args, kwargs: whatever the network takes.
            draws: how many sets of weights to draw.
            seed: the seed of the draws. The same seed gives the same functions for any batch.

        Returns:
            What the network returns, such as a tensor, a tuple or a dict, in which each tensor has
            gained a first axis of draws. Anything else but None becomes a list.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import torch
            >>> mcd.bayesian(torch.nn.Linear(3, 2)).sample(torch.ones(5, 3), draws=20).shape
            torch.Size([20, 5, 2])
        """
        draws, seed = check_count("draws", draws), check_count("seed", seed, minimum=0)
        network, call = self.network, Call.of(args, kwargs)
        if self._open_rate is not None:
            self._settle_rates(call)

        @Once
        def run(drawn: Sequence[Tensor]) -> Any:
            with network.using(drawn):
                return call.made_to(network.net)

        own_noise = seeded(spawn_seed(seed), network.prior_scales().device)
        with torch.no_grad(), evaluating(self), own_noise:
            weights = self.guide.one_by_one(list(network.sites), draws, seed)
            outputs = [run(weights(number)) for number in range(draws)]
        return tree_map(_stacked, *outputs)

    @in_turn()
    @torch.inference_mode(False)
    def posterior(
        self,
        x: Any,
        y: Any = None,
        likelihood: str | Likelihood | None = None,
        *,
        curvature: bool | str = False,
        data_size: int | None = None,
        temperature: float | None = None,
        class_axis: int | None = None,
        ignore_index: int | None = None,
    ) -> Posterior:
        """Give what `fit` would have returned, in the units in which the network was trained.

        The network must return one tensor, or a mapping with "logits". Any parameters of the
        likelihood that are not frozen, such as each output's noise, are fitted to these rows.

        Args:
            x, y: the training rows, as the network took them, or a `DataLoader` of them. Classes
                are the indices of the network's outputs, or one-hot, or text in sorted order.
            likelihood: the one that your loss stands for, as for `fit`. By default it is
                "categorical" for one label and several outputs, "bernoulli" for zeros and ones,
                and otherwise "gaussian".
            curvature: whether to add the curvature of these rows, as `Posterior.with_curvature`
                does. It may instead name a structure.
            data_size: N, the number of training rows, if `x` and `y` are held-out rows instead.
            temperature: the factor that your loss had on `kl`, if any.
            class_axis, ignore_index: as for `fit`.

        Returns:
            A `Posterior`. It is a copy, so this module may go on training.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import torch
            >>> _ = torch.manual_seed(0)
            >>> line, x = torch.nn.Linear(3, 2), torch.randn(1000, 3)
            >>> y = line(x).detach() + torch.tensor([0.1, 1.0]) * torch.randn(1000, 2)
            >>> posterior = mcd.bayesian(line, "mean-field").posterior(x, y)
            >>> print(posterior.predict(x[:1]).aleatoric_std[0].round(1))
            [0.1 1. ]
        """
        with self._at_means():
            net = sharing(self.network.net)
        told: Any = {"class_axis": class_axis, "ignore_index": ignore_index}
        told |= {"likelihood": likelihood, "temperature": temperature}
        settings = Settings(net=net, **self._given, **told)
        rows = TrainedRows(settings, x, y, data_size, self.network.prior_scales().device)

        def members() -> list[Member]:
            model = rows.model(net, settings.lengthscale, self.network.roles)
            if model.learns_prior:
                model.log_prior_scales.data.copy_(self.network.log_prior_scales)
            return [Member(model, copy.deepcopy(self.guide, {id(self.network): model}))]

        rows.fit_likelihood(members, are_held_out=data_size is not None)
        posterior = rows.posterior(members())
        return posterior.with_curvature(x, y, curvature=curvature) if curvature else posterior

    def summary(self) -> pd.DataFrame:
        """Show how each of the network's parameters is treated.

        Returns:
            A DataFrame like that of `Posterior.summary`. After a call in training mode, its column
            `noise` says which parameters are drawn for each example.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import torch
            >>> net = mcd.bayesian(torch.nn.Linear(3, 2), "mean-field")
            >>> output = net(torch.ones(5, 3))
            >>> net.summary()["noise"].tolist()
            ['per example', 'per example']
        """
        uses = [site for each in self._uses.values() for site in each] if self._uses else None
        with self._at_means():
            return self.network.summary_under(self.guide, uses)

    def _at_means(self) -> Any:
        means = self.guide.mean_weights(list(self.network.sites))
        return self.network.weights.bound_to([nn.Parameter(mean.contiguous()) for mean in means])


def _forget_start(family: Family) -> None:
    """Keep only the shape and type of its starting weights, unless it goes on reading them."""
    start = family.site.start
    with UseRecorder() as recorder:
        recorder.watch("start", start)
        family()
    if not (recorder.uses or family.per_example):
        family.site = replace(family.site, start=start.new_zeros(()).expand_as(start))


def _stacked(*draws: Any) -> Any:
    if isinstance(draws[0], Tensor):
        return torch.stack(draws)
    if is_dataclass(draws[0]):
        stacked = copy.copy(draws[0])
        for name in (field.name for field in fields(stacked)):
            parts = (getattr(each, name) for each in draws)
            object.__setattr__(stacked, name, tree_map(_stacked, *parts))
        return stacked
    return None if draws[0] is None else list(draws)
