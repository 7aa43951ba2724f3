"""Converts to sRGB from a colour space that is given by its primaries and its transfer curve."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Values = NDArray[np.float64]
Primaries = tuple[float, ...]
"""The x and y of white, red, green and blue."""

D65, ILLUMINANT_C = (0.3127, 0.3290), (0.310, 0.316)
BT709 = (*D65, 0.64, 0.33, 0.30, 0.60, 0.15, 0.06)
ADOBE_RGB = (*D65, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06)
PRIMARIES: dict[int, Primaries] = {  # by their code points in ITU-T H.273
    4: (*ILLUMINANT_C, 0.67, 0.33, 0.21, 0.71, 0.14, 0.08),  # NTSC of 1953
    5: (*D65, 0.64, 0.33, 0.29, 0.60, 0.15, 0.06),  # PAL
    6: (*D65, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07),  # NTSC
    7: (*D65, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07),
    8: (*ILLUMINANT_C, 0.681, 0.319, 0.243, 0.692, 0.145, 0.049),  # film
    9: (*D65, 0.708, 0.292, 0.170, 0.797, 0.131, 0.046),  # BT.2020
    10: (1 / 3, 1 / 3, 1, 0, 0, 1, 0, 0),  # XYZ
    11: (0.314, 0.351, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),  # DCI-P3
    12: (*D65, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),  # Display P3
    22: (*D65, 0.63, 0.34, 0.295, 0.605, 0.155, 0.077),  # EBU 3213
}
GAMMAS = {4: 2.2, 5: 2.8, 8: 1.0, 17: 2.6}
PQ, HLG = 16, 18
BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)
BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
WHITE_NITS, HLG_PEAK_NITS = 203, 1000  # a sheet of paper in an HDR picture, by ITU-R BT.2408
KNEE = 0.5  # HDR light is kept as it is up to here, and the rest is squeezed in below white
LIGHT_STEPS = 2**14 - 1  # a fifth of an sRGB level apart, at worst
STRIP_PIXELS = 2**16


class Space(NamedTuple):
    """`transfer` is an H.273 code point, which a `gamma` overrides. The defaults are sRGB."""

    primaries: Primaries = BT709
    transfer: int = 13
    gamma: float | None = None
    is_full_range: bool = True

    @classmethod
    def from_cicp(cls, primaries: int, transfer: int, is_full_range: bool = True) -> "Space":
        """The camera curves of BT.709 and its kin are shown as sRGB, as browsers show AVIF."""
        hdr = transfer if transfer in (PQ, HLG) else cls().transfer
        return cls(PRIMARIES.get(primaries, BT709), hdr, GAMMAS.get(transfer), is_full_range)


def is_gamut(primaries: Primaries) -> bool:
    """Whether these are three colours with their white between them."""
    if len(primaries) != 8 or not all(-1 <= value <= 2 for value in primaries):
        return False
    white, *corners = _xyz(primaries)
    matrix = np.transpose(corners)
    is_triangle = abs(np.linalg.det(matrix)) > 1e-3
    return bool(is_triangle and white[1] > 0.1 and (np.linalg.solve(matrix, white) > 0).all())


def to_srgb(picture: Image.Image, space: Space) -> Image.Image:
    if space == Space():
        return picture
    signal = np.arange(256) / 255 if space.is_full_range else (np.arange(256) - 16) / 219
    light_of = _curve(space)(signal.clip(0, 1)).astype(np.float32)
    matrix = np.linalg.solve(_to_cones(BT709), _to_cones(space.primaries)).T.astype(np.float32)
    pixels = np.array(picture.convert("RGB"))
    flat = pixels.reshape(-1, 3)
    for start in range(0, len(flat), STRIP_PIXELS):
        strip = flat[start : start + STRIP_PIXELS]
        light = light_of.take(strip)
        if space.transfer == HLG:  # it records the scene, and leaves the contrast to the screen
            light *= (light @ BT2020_LUMINANCE)[:, None] ** 0.2 * (HLG_PEAK_NITS / WHITE_NITS)
        light = light @ matrix
        if space.transfer in (PQ, HLG):
            light *= _shoulder(np.maximum.reduce(list(light.T)))[:, None]
        strip[:] = _srgb_levels().take((light.clip(0, 1) * LIGHT_STEPS + 0.5).astype(np.intp))
    return Image.fromarray(pixels)


def _xyz(primaries: Primaries) -> Values:
    x, y = np.reshape(primaries, (4, 2)).T
    return np.stack([x, y, 1 - x - y], axis=1)


def _to_cones(primaries: Primaries) -> Values:
    """From linear RGB to cone responses in which white is (1, 1, 1): Bradford's adaptation."""
    white, *corners = _xyz(primaries) @ BRADFORD.T
    matrix = np.transpose(corners)
    return matrix * np.linalg.solve(matrix, white) / white[:, None]


def _curve(space: Space) -> Callable[[Values], Values]:
    if (gamma := space.gamma) is not None:
        return lambda signal: signal**gamma
    return {PQ: _pq, HLG: _hlg}.get(space.transfer, _srgb)


def _srgb(signal: Values) -> Values:
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _pq(signal: Values) -> Values:
    root = signal ** (32 / 2523)
    share = (np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)
    return share * 10_000 / WHITE_NITS


def _hlg(signal: Values) -> Values:
    high = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return np.where(signal <= 0.5, signal**2 / 3, high)


def _shoulder(brightest: NDArray[np.float32]) -> NDArray[np.float32]:
    """One gain for all three channels, so that a highlight keeps its hue."""
    light = np.maximum(brightest, KNEE)
    return (1 - (1 - KNEE) ** 2 / (light + 1 - 2 * KNEE)) / light


@cache
def _srgb_levels() -> NDArray[np.uint8]:
    between_levels = _srgb((np.arange(255) + 0.5) / 255)
    return np.searchsorted(between_levels, np.linspace(0, 1, LIGHT_STEPS + 1)).astype(np.uint8)
