"""What both architectures have in common."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from tta_jax.models._preprocessing import pair


def square_patch(size: Any) -> int:
    """The side of a patch, from a configuration's one number or two."""
    height, width = pair(size)
    if height != width:
        raise ValueError(f"patch_size={size} is not supported; patches must be square")
    return height


def early_norms(params: Mapping[str, Any]) -> Callable[[tuple[str, ...]], bool]:
    """Selects the norms that SAR and DeYO adapt: not the final one, nor the last quarter of blocks."""
    blocks = sorted(
        (name for name in params if "block_" in name), key=lambda n: [*map(int, re.findall(r"\d+", n))]
    )
    frozen = {"final_norm", *blocks[len(blocks) - len(blocks) // 4 :]}
    return lambda path: path[0] not in frozen and len(path) > 1 and path[-2].endswith("norm")
