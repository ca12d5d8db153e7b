"""Private test-time adaptation of a deployed classifier (DP-TTA, arXiv 2606.01908)."""

from tta_jax._default import default_adapter
from tta_jax._evaluation import evaluate_folder
from tta_jax._fisher import fisher_information
from tta_jax._folder import adapt_folder
from tta_jax._forms import adapter
from tta_jax._methods import come, deyo, eata, sar, tent
from tta_jax._predictions import predict_folder
from tta_jax.models._classifier import load_classifier

__all__ = [
    "adapt_folder",
    "adapter",
    "come",
    "default_adapter",
    "deyo",
    "eata",
    "evaluate_folder",
    "fisher_information",
    "load_classifier",
    "predict_folder",
    "sar",
    "tent",
]
