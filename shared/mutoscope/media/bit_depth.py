"""Brings a Pillow picture of any mode to 8-bit levels, with nothing transparent."""

import numpy as np
from PIL import Image


def to_eight_bits(picture: Image.Image) -> Image.Image:
    """Whatever has transparency comes back as LA or RGBA."""
    if picture.mode.startswith(("I", "F")):
        # Pillow's own conversion clips deep greys to white. A float picture runs from 0 to 1.
        levels = np.nan_to_num(np.asarray(picture, dtype=np.float32))
        if picture.mode.startswith("I;16"):
            bits = getattr(picture, "tag_v2", {}).get(258, (16,))[0]  # a TIFF may use only 12
            white = 2.0**bits - 1
        else:
            whites = (1, 255, 65535, 2**31) if picture.mode == "F" else (255, 65535, 2**31)
            white = next((w for w in whites if levels.max() <= 1.5 * w), levels.max())
        return Image.fromarray((levels * (255 / white)).clip(0, 255).round().astype(np.uint8))
    if picture.has_transparency_data:
        return picture.convert("LA" if picture.mode in ("1", "L", "LA", "La") else "RGBA")
    return (
        picture.convert({"1": "L", "P": "RGB"}[picture.mode]) if picture.mode in "1P" else picture
    )


def split_alpha(picture: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    if picture.mode in ("LA", "RGBA"):
        return picture.convert(picture.mode[:-1]), picture.getchannel("A")
    return picture, None


def on_white(picture: Image.Image, alpha: Image.Image | None) -> Image.Image:
    picture = picture.convert("RGB")
    if alpha is None:
        return picture
    return Image.composite(picture, Image.new("RGB", picture.size, "white"), alpha)
