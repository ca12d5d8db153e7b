"""Private test-time adaptation of a deployed classifier (DP-TTA, arXiv 2606.01908)."""

from ._commands.adapt import Adaptation, adapt_folder
from ._commands.evaluating import Estimate, Evaluation, evaluate_folder
from ._commands.predicting import Prediction, predict_folder
from ._core.adapter import Adapter, AdapterState
from ._default.factory import default_adapter
from ._methods.factory import adapter
from ._methods.fisher import fisher_information
from ._methods.method import Method
from ._methods.published import come, deyo, eata, sar, tent
from .models._classifier import Classifier, load_classifier

__all__ = [
    "Adaptation",
    "Adapter",
    "AdapterState",
    "Classifier",
    "Estimate",
    "Evaluation",
    "Method",
    "Prediction",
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
