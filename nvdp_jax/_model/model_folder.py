"""Writing and reading the folder of a model."""

from pathlib import Path
from typing import Any, NamedTuple

from _dp_io import files, formats
from _dp_io.privacy_record import PrivacyRecord
from _dp_nn import tensor_map
from nvdp_jax._model import stored_settings
from nvdp_jax._model.certified_sender import CertifiedSender
from nvdp_jax._model.receiver import FOLDER, Receiver
from nvdp_jax._published import paper_networks
from nvdp_jax._published.paper_sender import PaperSender
from nvdp_jax.encoders import _load
from nvdp_jax.encoders._vectors import AnyEncoder, GivenVectors

Sender = CertifiedSender | PaperSender

_SENDER = "sender.safetensors"
_ENCODER = "encoder"


class Contents(NamedTuple):
    settings: stored_settings.ModelSettings
    encoder: AnyEncoder
    sender: Sender
    receiver: Receiver | None


def write(folder: Path, contents: Contents, privacy: PrivacyRecord) -> None:
    settings, encoder, sender, receiver = contents
    with files.staged(folder) as draft:
        draft.mkdir()
        stored_settings.write(draft / stored_settings.MODEL_FILE, settings, sender.to_dict())
        tensor_map.write_variables(draft / _SENDER, sender.variables)
        if not isinstance(encoder, GivenVectors):
            encoder.write(draft / _ENCODER)
        if receiver:
            receiver.save(draft / FOLDER)
        privacy.write(draft)


def read(folder: Path) -> Contents:
    if not folder.is_dir():
        raise FileNotFoundError(f"model {folder} does not exist or is not a folder")
    if not (path := folder / stored_settings.MODEL_FILE).is_file():
        raise FileNotFoundError(f"{folder} has no {path.name}; give the whole folder that `nvdp train` wrote")
    stored = stored_settings.read(path)
    settings = formats.decode(stored, stored_settings.ModelSettings, source=path)
    has_receiver = settings.label_column is not None
    for part, needed in {_ENCODER: settings.vector_width is None, FOLDER: has_receiver}.items():
        if needed and not (folder / part).is_dir():  # or the encoder's path would be taken for a Hub id
            raise FileNotFoundError(f"{folder} has no {part} folder")
    receiver = Receiver.load(folder) if has_receiver else None
    encoder: Any = settings.vector_width and GivenVectors(settings.vector_width)
    encoder = encoder or _load.load(folder / _ENCODER, max_tokens=settings.max_tokens, trained=True)
    with formats.parsing(path):
        if (last_layer := max(settings.encoder_layers)) > encoder.depth:
            raise ValueError(f"the encoder has no layer {last_layer}")
        if receiver and receiver.model_id != settings.model_id:
            raise ValueError(f"its model id is not that of {folder / FOLDER}")
        kind = PaperSender if stored["mechanism"]["name"] in paper_networks.NAMES else CertifiedSender
    return Contents(settings, encoder, kind.read(stored, path, folder / _SENDER, encoder), receiver)
