"""Private embeddings: release texts, speech or any vectors, with a local differential privacy certificate."""

from nvdp_jax._bounds import Bounds, Cap, published_bounds
from nvdp_jax._certificate import calibrate_bounds, certified_epsilon
from nvdp_jax._divergence import renyi_divergence
from nvdp_jax._evaluation import Evaluation
from nvdp_jax._fitting import fit
from nvdp_jax._model import Model
from nvdp_jax._posterior import Posterior, Sample, clip_posterior, sample
from nvdp_jax._receiver import Receiver
from nvdp_jax._release import release
from nvdp_jax._release_file import Release
from nvdp_jax._training import train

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
