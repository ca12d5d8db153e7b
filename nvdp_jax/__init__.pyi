"""Private embeddings: release texts, speech or any vectors, with a local differential privacy certificate."""

from ._divergences.renyi import renyi_divergence
from ._model.evaluation import Evaluation
from ._model.model import Model
from ._model.receiver import Receiver
from ._model.release_file import Release
from ._privacy.certificate import calibrate_bounds, certified_epsilon
from ._privacy.limits import Bounds, Cap, published_bounds
from ._privacy.posteriors import Posterior, Sample, clip_posterior, sample
from ._privacy.releasing import release
from ._training.receiver_head import fit
from ._training.train import train

__all__ = [
    "Bounds",
    "Cap",
    "Evaluation",
    "Model",
    "Posterior",
    "Receiver",
    "Release",
    "Sample",
    "calibrate_bounds",
    "certified_epsilon",
    "clip_posterior",
    "fit",
    "published_bounds",
    "release",
    "renyi_divergence",
    "sample",
    "train",
]
