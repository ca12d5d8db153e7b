"""Turning the paths of clips into the padded waveforms that Wav2Vec2 reads."""

import dataclasses
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from _dp_io import files, messages
from nvdp_jax.encoders._inputs import Inputs, Item, ReaderOptions
from nvdp_jax.encoders._speech import audio_files
from nvdp_jax.encoders._speech.wav2vec2 import Wav2Vec2

_PREPROCESSOR, _PROCESSOR = "preprocessor_config.json", "processor_config.json"
_MOST_FRAMES = 1000  # 20 s; the network has no limit, but attention's cost grows with the square
_PATH_SHOWN = 500  # characters in a warning, since a cell can be of any length
_VARIANCE_FLOOR = 1e-7  # as in transformers


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Clip(Item):
    """A usable clip. It is decoded again for each batch, so that memory does not grow with the table."""

    path: Path


class ClipReader:
    """The `Reader` for speech."""

    def __init__(self, network: Wav2Vec2, options: ReaderOptions) -> None:
        folder = options.source.locate((_PREPROCESSOR, _PROCESSOR))
        audio_files.require_extra()
        self.max_tokens = min(options.max_tokens or options.default_at_most or _MOST_FRAMES, _MOST_FRAMES)
        stored = _read_settings(folder)
        rate, normalise = stored.get("sampling_rate", 16_000), stored.get("do_normalize", True)
        if type(rate) is not int or not audio_files.LOWEST_RATE <= rate <= audio_files.HIGHEST_RATE:
            raise ValueError(f"the sampling_rate of {folder} cannot be {rate!r}")
        if not isinstance(normalise, bool):
            raise ValueError(f"the do_normalize of {folder} cannot be {normalise!r}")
        self._network, self._rate, self._normalise = network, rate, normalise

    def prepare(self, cells: tuple[str, ...]) -> Clip | None:
        """The clip at a path, cut to `max_tokens` frames; None, with a warning, if it is unusable."""
        shown = repr(cells[0][:_PATH_SHOWN])
        try:
            clip, sound = self._decode(Path(cells[0]).absolute())
        except ValueError as error:
            messages.warn(f"cannot read {shown}: {error}")
            return None
        if sound.channels_cancel:
            messages.warn(
                f"the channels of {shown} cancel, so their mean, which the encoder hears, is nearly silent; "
                "save one channel alone"
            )
        return clip

    def _decode(self, path: Path) -> tuple[Clip, audio_files.Sound]:
        most = self._network.most_samples(self.max_tokens)
        sound = audio_files.read(path, rate=self._rate, samples=most + 1)  # the extra sample reveals a cut
        if not (frames := self._network.frames(len(kept := sound.mono[:most]))):
            raise ValueError("it is shorter than one frame")
        key = hashlib.sha256(kept.tobytes()).digest()
        clip = Clip(length=frames, cut=len(sound.mono) > most, key=key, path=path)
        return clip, sound._replace(mono=kept)

    def collate(self, items: Sequence[Clip], mask: np.ndarray) -> Inputs:
        rows, frames = mask.shape
        waveform = np.zeros((rows, self._network.most_samples(frames)), np.float32)
        samples = np.zeros(rows, np.int32)
        for row, item in enumerate(items):
            try:
                found, sound = self._decode(item.path)
            except ValueError:
                found = None
            if found != item:
                raise OSError(f"{item.path} changed or disappeared while it was in use")
            clip = sound.mono.astype(np.float64)
            if self._normalise:
                clip = (clip - clip.mean()) / np.sqrt(clip.var() + _VARIANCE_FLOOR)
            waveform[row, : len(clip)], samples[row] = clip, len(clip)
        return Inputs(mask, np.zeros_like(mask), waveform=waveform, samples=samples)

    def write(self, folder: Path) -> None:
        settings = {
            "feature_extractor_type": "Wav2Vec2FeatureExtractor",
            "sampling_rate": self._rate,
            "do_normalize": self._normalise,
            "return_attention_mask": self._network.feat_extract_norm == "layer",
        }
        files.write_json(folder / _PREPROCESSOR, settings)


def _read_settings(folder: Path) -> dict[str, Any]:
    if (folder / _PROCESSOR).is_file():  # where transformers 5 saves them for a whole processor
        stored = files.read_json(folder / _PROCESSOR)
        if isinstance(nested := stored.get("feature_extractor", stored.get("audio_processor")), dict):
            return nested
    if (folder / _PREPROCESSOR).is_file():
        return files.read_json(folder / _PREPROCESSOR)
    messages.warn(f"{folder} has no {_PREPROCESSOR}; assuming normalised audio at 16 kHz")
    return {}
