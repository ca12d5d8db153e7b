"""Private test-time adaptation of a deployed classifier (DP-TTA, arXiv 2606.01908)."""

from ._commands.adapt import adapt_folder
from ._commands.evaluating import evaluate_folder
from ._commands.predicting import predict_folder
from ._default.factory import default_adapter
from ._published.factory import adapter
from ._published.fisher import fisher_information
from ._published.methods import come, deyo, eata, sar, tent
from .models._classifier import load_classifier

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
