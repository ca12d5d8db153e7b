"""Private test-time adaptation of a deployed classifier (DP-TTA, arXiv 2606.01908)."""

from ._commands.adapt import Adaptation, adapt_folder
from ._commands.comparing import Comparison, compare_folder
from ._commands.evaluating import Evaluation, evaluate_folder
from ._commands.metrics import ClassScore, Estimate
from ._commands.predicting import Prediction, predict_folder
from ._core.adapter import Adapter, AdapterState
from ._default.factory import default_adapter
from ._live.live_adapter import LiveAdapter
from ._methods.factory import adapter
from ._methods.fisher import fisher_information
from ._methods.method import Method
from ._methods.published import come, deyo, eata, sar, tent
from ._verdict.verdict import Verdict
from .models._classifier import Classifier
from .models._loading import load_classifier
from .models._pytorch.from_torch import TorchClassifier, from_torch

__all__ = [
    "Adaptation",
    "Adapter",
    "AdapterState",
    "ClassScore",
    "Classifier",
    "Comparison",
    "Estimate",
    "Evaluation",
    "LiveAdapter",
    "Method",
    "Prediction",
    "TorchClassifier",
    "Verdict",
    "adapt_folder",
    "adapter",
    "come",
    "compare_folder",
    "default_adapter",
    "deyo",
    "eata",
    "evaluate_folder",
    "fisher_information",
    "from_torch",
    "load_classifier",
    "predict_folder",
    "sar",
    "tent",
]
