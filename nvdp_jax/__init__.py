"""Private embeddings: release texts, speech or any vectors, with a local differential privacy certificate."""

from nvdp_jax._divergences.renyi import renyi_divergence
from nvdp_jax._model.evaluation import Evaluation
from nvdp_jax._model.model import Model
from nvdp_jax._model.receiver import Receiver
from nvdp_jax._model.release_file import Release
from nvdp_jax._privacy.certificate import calibrate_bounds, certified_epsilon
from nvdp_jax._privacy.limits import Bounds, Cap, published_bounds
from nvdp_jax._privacy.posteriors import Posterior, Sample, clip_posterior, sample
from nvdp_jax._privacy.releasing import release
from nvdp_jax._training.receiver_head import fit
from nvdp_jax._training.train import train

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
