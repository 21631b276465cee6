"""Error bars for a text classifier that is already trained, beside laplace-torch.

    python benchmarks/trained.py

It runs on one core, needs Debian's fortunes, and downloads its encoder. No test row or unfamiliar
input chooses anything.
"""

import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import pyro_mcd as mcd

DRAWS, BATCH, TOKENS = 100, 128, 32
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
FORTUNES = Path("/usr/share/games/fortunes")
KNOWN_TOPICS, OTHER_TOPICS = (
    ("computers", "food", "law", "politics"),
    ("love", "medicine", "sports"),
)


class Task(NamedTuple):
    net: nn.Module
    x: Tensor
    y: Tensor
    x_test: Tensor
    y_test: Tensor
    unfamiliar: Tensor


def _train(head: nn.Module, features: Tensor, y: Tensor) -> None:
    adam = torch.optim.Adam(head.parameters(), 0.02, weight_decay=1e-4)
    for _ in range(300):
        for rows in torch.randperm(len(y)).split(BATCH):
            adam.zero_grad()
            nn.functional.cross_entropy(head(features[rows]), y[rows]).backward()
            adam.step()


class TokensToLogits(nn.Module):
    """So that both libraries get the same plain tensor. Padding is the token 0."""

    def __init__(self, classifier: Any) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, tokens: Tensor) -> Tensor:
        return self.classifier(input_ids=tokens, attention_mask=tokens != 0).logits


def minilm() -> Task:
    """A frozen encoder, whose head tells four topics apart. Three others are unfamiliar."""
    import transformers

    tokenise = transformers.AutoTokenizer.from_pretrained(ENCODER)
    options = {"max_length": TOKENS, "truncation": True, "padding": "max_length"}

    def sayings(topic: str, count: int) -> Tensor:
        texts = (FORTUNES / topic).read_text().split("\n%\n")
        texts = np.random.default_rng(0).permutation(texts)[:count].tolist()
        return tokenise(texts, return_tensors="pt", **options).input_ids

    known = torch.stack([sayings(topic, 190) for topic in KNOWN_TOPICS], 1).flatten(0, 1)
    labels = torch.arange(len(known)) % len(KNOWN_TOPICS)
    kind = transformers.AutoModelForSequenceClassification
    classifier = kind.from_pretrained(ENCODER, num_labels=len(KNOWN_TOPICS)).eval()
    classifier.bert.requires_grad_(False)
    x, y = known[:480], labels[:480]
    features = classifier.bert(input_ids=x, attention_mask=x != 0).pooler_output
    _train(classifier.classifier, features, y)
    unfamiliar = torch.cat([sayings(topic, 70) for topic in OTHER_TOPICS])
    return Task(TokensToLogits(classifier).eval(), x, y, known[480:], labels[480:], unfamiliar)


# From inputs to the classes' probabilities and, if the method has it, the mutual information.
Predict = Callable[[Tensor], tuple[np.ndarray, np.ndarray | None]]


def plain(task: Task) -> Predict:
    @torch.no_grad()
    def predict(x: Tensor) -> tuple[np.ndarray, None]:
        return torch.cat([task.net(rows) for rows in x.split(BATCH)]).softmax(1).numpy(), None

    return predict


def ours(task: Task) -> Predict:
    posterior = mcd.adopt(task.net, task.x, task.y, loss="cross-entropy", curvature=True)

    def predict(x: Tensor) -> tuple[np.ndarray, np.ndarray]:
        prediction = posterior.predict(x, DRAWS)
        return prediction.probs, prediction.mutual_information

    return predict


def laplace_torch(task: Task) -> Predict:
    """Its defaults: the last layer, Kronecker factors, the evidence's prior, and the probit."""
    from laplace import Laplace

    laplace = Laplace(task.net, "classification")
    laplace.fit(DataLoader(TensorDataset(task.x, task.y), BATCH))
    laplace.optimize_prior_precision(pred_type="glm")
    return lambda x: (torch.cat([laplace(rows) for rows in x.split(BATCH)]).numpy(), None)


def rows_of(task: Task) -> Iterator[str]:
    methods = {"the network alone": plain, "laplace-torch": laplace_torch, "`adopt`": ours}
    x, count = torch.cat([task.x_test, task.unfamiliar]), len(task.x_test)
    for name, method in methods.items():
        start = time.perf_counter()
        predict, fitted = method(task), time.perf_counter()
        (probs, information), done = predict(x), time.perf_counter()
        loss = -np.log(probs[range(count), task.y_test]).mean()
        doubts = torch.special.entr(torch.tensor(probs)).sum(1), information
        is_new = np.arange(len(x)) >= count
        areas = ["" if d is None else f"{roc_auc_score(is_new, d):.3f}" for d in doubts]
        times = f"{fitted - start:.1f} | {done - fitted:.1f}"
        yield f"| {name} | {loss:.3f} | {' | '.join(areas)} | {times} |"


def main() -> None:
    warnings.simplefilter("ignore", mcd.Notice)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print("| | Log loss | AUROC, entropy | AUROC, information | Fit, s | Predict, s |")
    for row in rows_of(minilm()):
        print(row, flush=True)


if __name__ == "__main__":
    main()
