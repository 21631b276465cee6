"""What is frozen is shared with the user's network, and left out of files."""

import copy
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import pyro_mcd as mcd

SETTINGS = {"drop_rate": 0.2, "lengthscale": 1.0, "steps": 6, "progress": False, "compile": False}
X = torch.randn(24, 3, generator=torch.Generator().manual_seed(0))
Y = X[:, 0] + X[:, 1].sin()


class Tuned(nn.Module):
    """A frozen trunk, a buffer of the user's, statistics, a count of its steps, and a head."""

    def __init__(self, trunk=0, table=0, head=0):
        super().__init__()
        torch.manual_seed(trunk)
        self.trunk = nn.Linear(3, 37).requires_grad_(False)
        torch.manual_seed(table)
        self.register_buffer("table", torch.randn(37, 5))
        self.register_buffer("steps", torch.zeros(()))
        torch.manual_seed(head)
        self.norm, self.head = nn.BatchNorm1d(5), nn.Linear(5, 1)

    def forward(self, x):
        if self.training:
            self.steps.add_(1)
        return self.head(self.norm(self.trunk(x).tanh() @ self.table)) + self.steps / 100


def means(posterior):
    return posterior.predict(X, draws=4).mean


def holds_the_trunk(path):
    return any(37 in tensor.shape for tensor in load_file(path).values())


def adopted(net, **options):
    return mcd.adopt(net, X, Y, tau=1.0, **options)


@pytest.fixture
def fitted():
    net = Tuned()
    return net, mcd.fit(X, Y, net=net, **SETTINGS)


def test_members_and_their_descendants_share_the_trunk_and_leave_the_network_as_it_was():
    net = Tuned()
    posterior = mcd.fit(X, Y, net=net, ensemble=2, **SETTINGS)
    later = posterior.train_further(X, Y, steps=2)
    for model in [each.model for each in (*posterior.members, *later.members)]:
        assert model.net.trunk.weight.data_ptr() == net.trunk.weight.data_ptr()
    torch.testing.assert_close(net.state_dict(), Tuned().state_dict(), rtol=0, atol=0)
    assert [p.requires_grad for p in net.parameters()] == [False] * 2 + [True] * 4


@pytest.mark.parametrize("edit", [lambda w: w.data[5, 1].add_(1e-6), lambda w: w.data.neg_()])
def test_a_later_edit_of_the_shared_weights_is_refused(fitted, edit, tmp_path):
    net, posterior = fitted
    expected = means(posterior)
    edit(net.trunk.weight)
    for use in (means, lambda p: p.save(tmp_path / "model"), lambda p: p.mean_network()):
        with pytest.raises(ValueError, match=r"'trunk.weight' has changed"):
            use(posterior)
    net.load_state_dict(Tuned().state_dict())
    net.double().requires_grad_()
    np.testing.assert_array_equal(means(posterior), expected)


def test_what_the_user_may_train_or_load_into_does_not_reach_their_network(fitted):
    net, posterior = fitted
    for parameter in posterior.mean_network().parameters():
        parameter.data.zero_()
    own = mcd.bayesian(net)
    own.load_state_dict(mcd.bayesian(Tuned(trunk=1)).state_dict())
    assert own.network.net.trunk.weight.equal(Tuned(trunk=1).trunk.weight)
    assert net.trunk.weight.equal(Tuned().trunk.weight)


def test_a_network_that_rewrites_its_frozen_weights_gets_a_copy_of_them():
    class Decaying(Tuned):
        def forward(self, x):
            self.trunk.weight.data.mul_(0.99 if self.training else 1)
            return super().forward(x)

    posterior = mcd.fit(X, Y, net=(net := Decaying()), **SETTINGS)
    assert net.trunk.weight.equal(Tuned().trunk.weight)
    assert posterior.model.net.trunk.weight.norm() < 0.99 * net.trunk.weight.norm()
    assert np.isfinite(means(posterior)).all()


def test_a_file_holds_what_was_trained_and_checks_the_rest(fitted, tmp_path):
    (_, posterior), path = fitted, tmp_path / "model"
    posterior.save(path)
    assert not holds_the_trunk(path)
    loaded = mcd.load(path, net=Tuned(head=1).requires_grad_())
    np.testing.assert_array_equal(means(loaded), means(posterior))
    loaded.save(path)
    assert not holds_the_trunk(path)
    for other, name in [(Tuned(trunk=1), "trunk.weight"), (Tuned(table=1), "table")]:
        with pytest.raises(ValueError, match=f"its '{name}' has other values"):
            mcd.load(path, net=other)


def test_a_list_keeps_its_statistics_and_whatever_differs_between_its_networks(tmp_path):
    nets = [Tuned(table=seed) for seed in (1, 2)]
    for net in nets:
        net(X)
    (posterior := adopted(nets)).save(path := tmp_path / "model")
    assert not any("trunk" in name for name in load_file(path))
    np.testing.assert_array_equal(means(mcd.load(path, net=Tuned())), means(posterior))


def test_a_checkpoint_resumes_without_the_trunk_or_the_buffer(fitted, tmp_path):
    options = SETTINGS | {"checkpoint": tmp_path / "checkpoint"}
    mcd.fit(X, Y, net=Tuned(), callback=lambda step, scores: True, **options)
    assert not holds_the_trunk(options["checkpoint"])
    resumed = mcd.fit(X, Y, net=Tuned(), **options)
    np.testing.assert_array_equal(means(resumed), means(fitted[1]))


def random_part(posterior):
    table = posterior.summary()
    return [*table.index[table.treatment == "random"]]


def test_a_network_that_is_all_frozen_must_say_which_part_is_meant():
    net = Tuned().requires_grad_(False)
    for use in (mcd.bayesian, lambda net: adopted(net, curvature=True)):
        with pytest.raises(ValueError, match=r"all of the network is frozen.*layers"):
            use(net)
    head = ["head.weight", "head.bias"]
    assert random_part(adopted(net, curvature=True, layers="last")) == head
    assert random_part(mcd.fit(X, Y, net=net, layers="last", **SETTINGS)) == head
    assert len(random_part(adopted(net, curvature=True, layers="all"))) == 4
    net.adapter_layer_names = ("head",)
    assert random_part(adopted(net, curvature=True)) == head
    assert not any(parameter.requires_grad for parameter in net.parameters())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_real_lora_fits_and_is_the_only_random_part_when_it_is_loaded_frozen(tmp_path):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=37, num_hidden_layers=1, num_labels=3, **sizes)
    torch.manual_seed(0)
    base = transformers.BertForSequenceClassification(config)
    lora = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["query"])
    net = peft.get_peft_model(copy.deepcopy(base), lora)
    x, y = {"input_ids": torch.randint(1, 37, (12, 5))}, torch.arange(12) % 3
    trained = [name for name, parameter in net.named_parameters() if parameter.requires_grad]

    imported = {name for name in sys.modules if name.startswith("transformers.models")}
    posterior = mcd.fit(x, y, net=net, ensemble=2, **SETTINGS)  # Two have their code looked at.
    assert imported == {name for name in sys.modules if name.startswith("transformers.models")}
    posterior.save(path := tmp_path / "model")
    fresh = copy.deepcopy(base)
    fresh.classifier.reset_parameters()  # As it is whenever a pretrained trunk gets a new head.
    fresh = peft.get_peft_model(fresh, lora)
    found, expected = (
        each.predict(x, draws=4).probs for each in (mcd.load(path, net=fresh), posterior)
    )
    np.testing.assert_array_equal(found, expected)
    assert not holds_the_trunk(path)

    net.save_pretrained(tmp_path / "adapter")
    frozen = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    curved = mcd.adopt(frozen, x, y, loss="cross-entropy", curvature=True)
    assert (
        random_part(posterior)
        == random_part(curved)
        == random_part(mcd.bayesian(frozen))
        == trained
    )
