"""Two pretrained networks from Hugging Face, unmodified, each fitted to a small task.

    python benchmarks/pretrained.py [--only resnet18]

It fails if a network does not learn its task, or if fitting changes the original.
"""

import argparse
import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fashion import DEBIAN_FOLDER, read
from torch import nn

import pyro_mcd as mcd

TRAINING_ROWS, DRAWS, LEAST_ACCURACY = 400, 10, 0.65
SETTINGS = {"likelihood": "categorical", "lengthscale": 1.0, "batch_size": 16}
STEPS = {"resnet18": 200, "distilbert": 60}
FITS: dict[str, dict[str, Any]] = {
    "dropout": {},
    "mean-field": {"guide": "mean-field"},
    "last layer": {"layers": "last"},
}
# The test sentences use the last five words of each list, which training never sees.
PRAISE = "good great superb lovely excellent fine brilliant charming delightful splendid wonderful"
BLAME = "bad poor awful dull terrible weak boring clumsy dreadful lousy horrible"
SUBJECTS = "film meal room book concert service garden lecture journey painting"
FRAMES = ("the {} was {}", "i thought the {} was {}", "such a {1} {0}", "a truly {1} {0}, all told")

Rows = tuple[Any, np.ndarray]


def resnet18() -> tuple[nn.Module, Rows, Rows]:
    """Fashion-MNIST's images, doubled in size and given three channels."""
    import timm

    def rows(part: str) -> Rows:
        images, labels = (values[:TRAINING_ROWS] for values in read(DEBIAN_FOLDER, part))
        return (images.repeat(3, 1).repeat(2, 2).repeat(2, 3) - 0.45) / 0.23, labels

    net = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=10)
    return net, rows("train"), rows("t10k")


def distilbert() -> tuple[nn.Module, Rows, Rows]:
    """Sentences made from templates, which praise or blame."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "distilbert/distilbert-base-uncased"
    tokenizer = AutoTokenizer.from_pretrained(name)

    def rows(words: slice) -> Rows:
        cases = [
            (frame.format(subject, word), label)
            for label, listed in enumerate([BLAME, PRAISE])
            for frame, subject, word in itertools.product(
                FRAMES, SUBJECTS.split(), listed.split()[words]
            )
        ]
        texts, labels = zip(*cases, strict=True)
        tokens = tokenizer(list(texts), padding=True, return_token_type_ids=False)
        return {key: np.array(values) for key, values in tokens.items()}, np.array(labels)

    net = AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)
    return net, rows(slice(-5)), rows(slice(-5, None))


NETWORKS: dict[str, Callable[[], tuple[nn.Module, Rows, Rows]]] = {
    "resnet18": resnet18,
    "distilbert": distilbert,
}


def run(name: str, fits: list[str]) -> None:
    torch.manual_seed(0)
    net, training, (x, y) = NETWORKS[name]()
    original = {key: value.clone() for key, value in net.state_dict().items()}
    for fit in fits:
        posterior = mcd.fit(*training, net=net, steps=STEPS[name], **SETTINGS, **FITS[fit])
        prediction = posterior.predict(x, DRAWS)
        accuracy = np.mean(prediction.labels == y)
        scores = accuracy, -prediction.log_prob(y).mean(), prediction.mutual_information.mean()
        cells = name, fit, posterior.settings.drop_rate or "", *(f"{s:.3f}" for s in scores)
        print("", *cells, "", sep=" | ", flush=True)
        if accuracy < LEAST_ACCURACY:
            raise SystemExit(f"{name} did not learn its task")
    torch.testing.assert_close(net.state_dict(), original, rtol=0, atol=0)
    with tempfile.TemporaryDirectory() as folder:
        posterior.save(Path(folder, "model"))
        loaded = mcd.load(Path(folder, "model"), net=net)
    np.testing.assert_array_equal(loaded.predict(x, DRAWS).probs, prediction.probs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--fits", nargs="+", choices=FITS, default=list(FITS))
    args = parser.parse_args()
    print("| network | fit | chosen rates | accuracy | NLL | mutual information |")
    for name in args.only:
        run(name, args.fits)


if __name__ == "__main__":
    main()
