"""`bayesian` under other libraries' trainers, and on their networks."""

import copy
import os
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import distributed, nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import pyro_mcd as mcd

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The network's own dropout")]
close = torch.testing.assert_close
GUIDES = "dropout", "mean-field"


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 3))


def rows(count=32):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(1))
    return x, x[:, :3].argmax(1)


def gradients(net, loss):
    return torch.autograd.grad(loss, [p for p in net.parameters() if p.requires_grad])


def test_lightning_trains_it_as_a_plain_loop_does_and_restores_it(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self, guide):
            super().__init__()
            self.net = mcd.bayesian(mlp(), guide)

        def training_step(self, batch):
            return cross_entropy(self.net(batch[0]), batch[1]) + self.net.kl() / 32

        def validation_step(self, batch):
            self.log("loss", self.training_step(batch))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.03)

    def trainer(epochs, **options):
        off = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
        options |= dict.fromkeys(off, False) | {"default_root_dir": tmp_path, "accelerator": "cpu"}
        return lightning.Trainer(max_epochs=epochs, **options)

    (x, y), path = rows(), tmp_path / "saved.ckpt"
    loader, plain = DataLoader(TensorDataset(x, y), batch_size=8), Module("map")
    (first := trainer(2, accumulate_grad_batches=4)).fit(Module("map"), loader)
    first.save_checkpoint(path)
    trainer(4, accumulate_grad_batches=4).fit(resumed := Module("map"), loader, ckpt_path=path)
    adam = plain.configure_optimizers()
    for _ in range(4):
        adam.zero_grad()
        plain.training_step((x, y)).backward()
        adam.step()
    close(resumed.state_dict(), plain.state_dict())

    for guide in GUIDES:
        (mixed := trainer(10, precision="bf16-mixed")).fit(module := Module(guide), loader, loader)
        mixed.save_checkpoint(path)
        drawn = Module.load_from_checkpoint(path, guide=guide).net.sample(x, draws=10)
        close(drawn, module.net.sample(x, draws=10))
        assert (drawn.mean(0).argmax(1) == y).float().mean() > 0.8


def bert(task="BertForSequenceClassification"):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 12}
    config = transformers.BertConfig(num_hidden_layers=1, initializer_range=0.3, **sizes)
    return getattr(transformers, task)(config)


def lora():
    """Its frozen embedding is tied to its frozen head."""
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["query", "value"], init_lora_weights=False)
    return peft.get_peft_model(bert("BertForMaskedLM"), config)


def sentences(by_token=False):
    tokens = torch.randint(1, 12, (16, 5), generator=torch.Generator().manual_seed(0))
    labels = tokens if by_token else tokens[:, 0] % 2
    return {"input_ids": tokens, "token_type_ids": tokens % 2, "labels": labels}


def trained_by_trainer(net, batch, folder, resume=None, **options):
    transformers = pytest.importorskip("transformers")

    class BayesianTrainer(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            outputs = model(**inputs)
            loss = outputs.loss + self.model.kl() / len(self.train_dataset)
            return (loss, outputs) if return_outputs else loss

    data = [{"text": "unused"} | {k: v[row] for k, v in batch.items()} for row in range(16)]
    usual = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.01, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, **usual | options)
    trainer = BayesianTrainer(net, arguments, train_dataset=data, eval_dataset=data)
    trainer.train(resume and str(folder / resume))
    return trainer


@pytest.mark.parametrize("make", [bert, lora])
def test_trainer_with_accumulation_takes_the_steps_of_a_plain_loop(tmp_path, make):
    batch, (net, plain) = sentences(make is lora), (mcd.bayesian(make(), "map") for _ in "ab")
    trainer = trained_by_trainer(
        net,
        batch,
        tmp_path,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=4,
        gradient_checkpointing=True,
        optim="sgd",
        lr_scheduler_type="constant",
        max_grad_norm=0,
    )
    sgd = torch.optim.SGD(plain.parameters(), 0.01)
    for _ in range(4):
        sgd.zero_grad()
        (plain(**batch).loss + plain.kl() / 16).backward()
        sgd.step()
    close(net.state_dict(), plain.state_dict())
    expected = plain(**batch).loss + plain.kl() / 16
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize(("make", "guide"), [(bert, "dropout"), (lora, "mean-field")])
def test_trainer_resumes_from_its_safetensors(tmp_path, make, guide):
    batch, (whole, resumed) = sentences(make is lora), (mcd.bayesian(make(), guide) for _ in "ab")
    trained_by_trainer(whole, batch, tmp_path, bf16=True)
    trained_by_trainer(resumed, batch, tmp_path, "checkpoint-2", bf16=True)
    close(resumed.state_dict(), whole.state_dict())
    assert (whole.summary()["noise"] == "per example").sum() >= 4

    saved = pytest.importorskip("safetensors.torch").load_file
    fresh = mcd.bayesian(make(), guide)
    fresh.load_state_dict(saved(tmp_path / "checkpoint-4/model.safetensors"))
    drawn = fresh.sample(**batch, draws=3)
    assert type(drawn) is type(make()(**batch))
    assert (drawn.loss.shape, drawn.logits.shape[:2]) == ((3,), (3, 16))
    close(drawn.logits, whole.sample(**batch, draws=3).logits, atol=0.1, rtol=0)


def test_trainer_predicts_with_a_language_model_that_keeps_a_cache(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 12}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    with warnings.catch_warnings(action="ignore", category=mcd.Notice):  # Of its own RMS norms.
        net, tokens = mcd.bayesian(model, "map"), sentences()["input_ids"]
    trainer = trained_by_trainer(net, {"input_ids": tokens, "labels": tokens}, tmp_path)
    logits = torch.from_numpy(trainer.predict(trainer.eval_dataset).predictions)
    close(net.sample(tokens, draws=2, use_cache=True).logits[1], logits)


def ranked_net():
    """Only the KL reaches its spare layer."""
    net = mlp()
    net[0].spare = nn.Linear(2, 2)
    return mcd.bayesian(net, "map")


def three_steps(run, net, x, y):
    sgd = torch.optim.SGD(net.parameters(), 0.1)
    for _ in range(3):
        sgd.zero_grad()
        (net.kl() / 32 + cross_entropy(run(x), y)).backward()
        sgd.step()
    return net.state_dict()


def train_as_rank(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    (x, y), found = (part[rank::2] for part in rows()), {}
    for finds in (False, True):
        for name, net in [("map", ranked_net()), *((g, mcd.bayesian(mlp(), g)) for g in GUIDES)]:
            parallel = nn.parallel.DistributedDataParallel(net, find_unused_parameters=finds)
            found[name, finds] = three_steps(parallel, net, x, y)
    found["noise"] = mcd.bayesian(mlp(), drop_rate=0.5)(rows()[0]).detach()
    found["generator"] = torch.get_rng_state()
    torch.save(found, folder / f"{rank}.pt")
    distributed.destroy_process_group()


def test_two_processes_train_as_one_with_noise_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(Path(__file__).parent), *sys.path]))
    code = "import sys, pathlib, test_trainers as t; t.train_as_rank({}, pathlib.Path(sys.argv[1]))"
    ranks = [subprocess.Popen([sys.executable, "-c", code.format(r), tmp_path]) for r in (0, 1)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert (first.pop("noise") - second.pop("noise")).abs().mean() > 0.1
    close(first, second)
    net = ranked_net()
    alone = three_steps(net, net, *rows())
    close([first["map", False], first["map", True]], [alone, alone])


class Branching(nn.Sequential):
    def forward(self, x):
        output = self[0](x)
        return 2 * output if output.sum() > -1e9 else output


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[0], x, use_reentrant=False)


@pytest.mark.parametrize(
    ("guide", "kind", "whole"),
    [
        ("mean-field", Branching, False),
        ("dropout", nn.Sequential, True),
        ("mean-field", Checkpointed, True),
    ],
)
def test_compiled_it_has_the_eager_gradients(guide, kind, whole):
    net, (x, y) = mcd.bayesian(kind(nn.Sequential(nn.Dropout(0.5), mlp())), guide), rows()

    def loss():
        return cross_entropy(net(x), y) + net.kl() / 32

    torch.compiler.reset()
    if whole:
        net(x)
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=whole)
    for seed in range(3):
        found = []
        for run in (compiled, loss):
            torch.manual_seed(seed)
            found.append(gradients(net, run()))
        close(*found)
    assert ("per example" in set(net.summary()["noise"])) == (kind is not Checkpointed)


class Graphs(nn.Module):
    def __init__(self, geometric, layer):
        super().__init__()
        self.kind, self.size = geometric.nn.Linear(-1, 2), nn.Linear(8, 1)
        self.first, self.second = layer(-1, 8), layer(8, 8)
        self.pool = geometric.nn.global_mean_pool

    def forward(self, graphs):
        graphs.x = self.first(graphs.x, graphs.edge_index).relu()  # As many networks do.
        nodes = self.second(graphs.x, graphs.edge_index).relu()
        return {"kind": self.kind(self.pool(nodes, graphs.batch)), "size": self.size(nodes)}


@pytest.mark.filterwarnings("ignore:The parameters .* belong to no known layer")
@pytest.mark.parametrize("layer", ["GCNConv", "SAGEConv", "GATConv"])
def test_a_graph_network_learns_and_each_draw_is_one_function(tmp_path, layer):
    geometric = pytest.importorskip("torch_geometric")
    y, ring = torch.arange(24) % 2, torch.tensor([[0, 1, 2, 3], [1, 2, 3, 0]])
    graphs = [geometric.data.Data(torch.randn(4, 3) + 2 * kind - 1, ring) for kind in y]
    joined, plain = (
        geometric.data.Batch.from_data_list,
        Graphs(geometric, getattr(geometric.nn, layer)),
    )
    with pytest.raises(ValueError, match="run the network once"):
        mcd.bayesian(plain)
    plain(joined(graphs))
    net, batch = mcd.bayesian(plain), joined(graphs)
    table = net.summary()
    assert set(table.treatment[table.layer == "Linear"]) == {"random"}
    adam = torch.optim.Adam(net.parameters(), 0.03)
    for _ in range(30):
        adam.zero_grad()
        (cross_entropy(net(batch.clone())["kind"], y) + net.kl() / 1000).backward()
        adam.step()

    drawn = net.sample(batch, draws=10)
    assert (drawn["kind"].shape, drawn["size"].shape) == ((10, 24, 2), (10, 96, 1))
    prediction = mcd.Prediction.from_outputs(drawn["kind"], "categorical")
    assert np.mean(prediction.labels == y.numpy()) > 0.9
    assert prediction.mutual_information.max() > 0
    close(net.sample(joined(graphs[5:6]), draws=10)["kind"], drawn["kind"][:, 5:6])
    twins = geometric.data.Data(torch.ones(4, 3), ring)
    assert net(joined([twins]))["size"].std() < 1e-6

    files = pytest.importorskip("safetensors.torch")
    files.save_file(net.state_dict(), tmp_path / "saved")
    (fresh := mcd.bayesian(plain)).load_state_dict(files.load_file(tmp_path / "saved"))
    for other in (fresh, copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        close(other.sample(batch, draws=10), drawn)
