"""Private embeddings: release texts, speech or any vectors, with a local differential privacy certificate."""

from ._divergences.empirical import Empirical
from ._divergences.renyi import renyi_divergence
from ._estimators.class_shares import Share
from ._model.counting import count
from ._model.evaluation import Evaluation
from ._model.model import Model
from ._model.receiver import Receiver
from ._model.release_file import Release
from ._networks.denoising_attention import DenoisingAttention
from ._networks.nvib import NVIB, kl_dirichlet, kl_gaussian
from ._privacy.box import Bounds, calibrate_bounds, clip_posterior, published_bounds
from ._privacy.mechanisms import Link, PrivacyRecord, Shuffled
from ._privacy.posteriors import Posterior, Sample
from ._privacy.releasing import certified_epsilon, release, sample
from ._privacy.spherical_cap import Cap
from ._published.token_divergences import TokenEmpirical
from ._training.previewing import Preview, preview
from ._training.receiver_head import fit
from ._training.train import train

__all__ = [
    "NVIB",
    "Bounds",
    "Cap",
    "DenoisingAttention",
    "Empirical",
    "Evaluation",
    "Link",
    "Model",
    "Posterior",
    "Preview",
    "PrivacyRecord",
    "Receiver",
    "Release",
    "Sample",
    "Share",
    "Shuffled",
    "TokenEmpirical",
    "calibrate_bounds",
    "certified_epsilon",
    "clip_posterior",
    "count",
    "fit",
    "kl_dirichlet",
    "kl_gaussian",
    "preview",
    "published_bounds",
    "release",
    "renyi_divergence",
    "sample",
    "train",
]
