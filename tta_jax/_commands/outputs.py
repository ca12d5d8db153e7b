"""What `adapt` writes: the model, which may be shared, and the files that may not."""

import dataclasses
import json
from collections.abc import Collection, Sequence
from pathlib import Path

from _dp_io import figures, files, privacy_record
from _dp_io.privacy_record import PrivacyRecord
from tta_jax._commands import predicting, stream_plot
from tta_jax._commands.predicting import Prediction
from tta_jax._core.parameters import PyTree
from tta_jax.models._classifier import Classifier
from tta_jax.models._loading import home_of


def require_apart(out: Path | None, model: str | Path | None, *sensitive: str | Path | None) -> None:
    """Raises if a sensitive file would be shared with the new model, or with an adapted source."""
    if out is not None:
        files.require_apart(out, *sensitive)
    if model is not None and ((home := Path(home_of(model))) / privacy_record.FILE_NAME).is_file():
        files.require_apart(home, *sensitive)


def write_model(out: Path, classifier: Classifier, params: PyTree, privacy: PrivacyRecord) -> None:
    with files.staged(out) as draft:
        classifier._fill(draft, params, privacy.to_dict())
        privacy.write(draft)


@dataclasses.dataclass(frozen=True)
class Outputs:
    out: Path
    predictions: Path | None
    report: Path | None

    @property
    def names(self) -> list[str]:
        return [str(path.absolute()) for path in (self.out, self.predictions, self.report) if path]

    def require_new(self) -> None:
        """Raises unless every output can be written."""
        files.require_new(self.out)
        if self.predictions:
            files.require_new(self.predictions)
        if self.report:
            figures.require_possible(self.report)

    def write(
        self,
        classifier: Classifier,
        params: PyTree,
        privacy: PrivacyRecord,
        predictions: Sequence[Prediction],
        *,
        begun: Collection[str] = (),
    ) -> None:
        """`begun` has the `names` that this run set out to write before it was killed. They may be there."""

        def is_there(path: Path) -> bool:
            return str(path.absolute()) in begun and path.exists()

        if not (is_there(self.out) and _states(self.out, privacy)):
            write_model(self.out, classifier, params, privacy)
        if self.predictions and not is_there(self.predictions):
            predicting.write_csv(self.predictions, predictions)
        if self.report and not is_there(self.report):
            stream_plot.write(self.report, predictions)


def _states(folder: Path, privacy: PrivacyRecord) -> bool:
    path = folder / privacy_record.FILE_NAME
    return path.is_file() and files.read_json(path) == json.loads(files.to_json(privacy.to_dict()))
