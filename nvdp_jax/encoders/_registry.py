"""The encoders that are written by hand, and can be fine-tuned. Other text encoders run through `_graph/`.

To add one, put two files in `_text/` or `_speech/`: NAME.py with a subclass of `Transformer`, and
NAME_checkpoint.py with its `Architecture`. Then list that here.
"""

from nvdp_jax.encoders._speech.wav2vec2_checkpoint import WAV2VEC2
from nvdp_jax.encoders._text.bert_checkpoint import BERT, ROBERTA

ARCHITECTURES = (BERT, ROBERTA, WAV2VEC2)
