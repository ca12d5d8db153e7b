"""Private embeddings: release texts, speech or any vectors, with a local differential privacy certificate."""

from ._divergences.renyi import renyi_divergence
from ._model.evaluation import Evaluation
from ._model.model import Model
from ._model.receiver import Receiver
from ._model.release_file import Release
from ._privacy.box import Bounds, calibrate_bounds, clip_posterior, published_bounds
from ._privacy.posteriors import Posterior, Sample
from ._privacy.releasing import certified_epsilon, release, sample
from ._privacy.spherical_cap import Cap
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
