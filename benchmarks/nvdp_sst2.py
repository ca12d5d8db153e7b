"""The receiver's accuracy on SST-2, over noise draws, for each mechanism and epsilon.

python benchmarks/nvdp_sst2.py FOLDER               # FOLDER holds GLUE's train.tsv and dev.tsv
python benchmarks/nvdp_sst2.py FOLDER --held-out    # for choosing settings; never reads dev.tsv
"""

import argparse
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import nvdp_jax
from nvdp_jax import _table
from nvdp_jax.encoders._text import Batch, TextEncoder

Rows = Sequence[Mapping[str, Any]]


class RememberingEncoder(TextEncoder):
    """The encoder is frozen, so every run can share one pass over each table."""

    def __init__(self, id_or_dir: str) -> None:
        super().__init__(id_or_dir)
        self.seen: dict[Any, list[Batch]] = {}

    def encode(self, texts: Sequence[tuple[str, ...] | None], layers: tuple[int, ...]) -> Iterator[Batch]:
        if (key := (tuple(texts), layers)) not in self.seen:
            self.seen[key] = list(super().encode(texts, layers))
        return iter(self.seen[key])


def held_out(rows: Rows) -> tuple[Rows, Rows]:
    """Sets 900 long rows aside. Rows are overlapping phrases, so those sharing four words with them go."""
    words = [row["sentence"].split() for row in rows]
    runs = [{tuple(text[start : start + 4]) for start in range(len(text) - 3)} for text in words]
    long = [index for index, text in enumerate(words) if len(text) >= 12]
    aside = np.random.default_rng(0).permutation(long)[:900]
    taken = set().union(*(runs[index] for index in aside))
    return [row for row, own in zip(rows, runs, strict=True) if not own & taken], [rows[i] for i in aside]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--mechanisms", nargs="+", default=["cap", "gaussian", "nvib"])
    parser.add_argument("--epsilons", nargs="+", type=float, default=[1, 8])
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--held-out", action="store_true")
    options = parser.parse_args()

    training = _table.read(options.folder / "train.tsv").rows
    if options.held_out:
        training, scored = held_out(training)
    else:
        scored = _table.read(options.folder / "dev.tsv").rows
    encoder = RememberingEncoder(options.encoder)

    def measure(name: str, **settings: Any) -> float:
        start = time.process_time()
        model = nvdp_jax.train(training, encoder=encoder, **settings)
        seconds = time.process_time() - start
        found = model.evaluate(scored, draws=options.draws)
        spread = 100 * (found.score_std or 0)
        print(f"{name}: {100 * found.score:.1f} ± {spread:.1f}%, trained in {seconds:.0f} CPU s", flush=True)
        return found.score

    clean = measure("no noise (its time includes encoding)", no_privacy=True)
    for epsilon in options.epsilons:
        for mechanism in options.mechanisms:
            measure(f"{mechanism}, epsilon {epsilon:g}", mechanism=mechanism, release_epsilon=epsilon)
        kept = 1 / (1 + math.exp(-epsilon))
        expected = clean * kept + (1 - clean) * (1 - kept)
        print(f"randomised response on the label, epsilon {epsilon:g}: {100 * expected:.1f}% expected")


if __name__ == "__main__":
    main()
