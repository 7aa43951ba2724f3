"""Finds a picture's subject: the first principal component of DINOv2's patch features."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate, normalize

from mutoscope.models.builtin.composition import Kind, Subject
from mutoscope.models.builtin.field import GRID, feather

PATCHES, PATCH_PIXELS = 12, 14  # along a side; the mask is coarse, so more would buy nothing
SIDE = PATCHES * PATCH_PIXELS
CLEAR_EDGE, ONE_THING = 0.45, 0.65  # chosen on a dozen pictures
MEAN, SPREAD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]


def fix_resolution(encoder: Any) -> None:
    """Resamples the position codes once, which the encoder would otherwise do for each picture."""
    embeddings = encoder.embeddings
    like = torch.empty(1, 1 + PATCHES**2, encoder.config.hidden_size)
    codes = embeddings.interpolate_pos_encoding(like, SIDE, SIDE)
    embeddings.position_embeddings = nn.Parameter(codes, requires_grad=False)


def to_pixels(picture: Image.Image) -> Tensor:
    """The encoder's input, [1, 3, SIDE, SIDE], whatever the picture's shape."""
    small = picture.resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=2)
    channels = torch.from_numpy(np.array(small)).permute(2, 0, 1) / 255
    return ((channels - MEAN) / SPREAD)[None].contiguous()


def patch_features(encoder: Any, pixels: Tensor) -> Tensor:
    """[PATCHES * PATCHES, width]"""
    features: Tensor = encoder(pixels.to(encoder.dtype)).last_hidden_state[0, 1:].float()
    return features


def find_subject(features: Tensor, pixels: Tensor) -> Subject:
    features = normalize(features, dim=1)
    centred = features - features.mean(0)
    component = torch.linalg.eigh(centred @ centred.T)[1][:, -1].view(1, 1, PATCHES, PATCHES)

    # A component has no sign of its own. A subject tends to be central, and to have detail.
    line = torch.linspace(-1, 1, PATCHES)
    central = -torch.maximum(line.abs()[:, None], line.abs())
    grey = pixels.mean(1, keepdim=True)
    edges = grey.diff(dim=2, prepend=grey[:, :, :1]).abs() + grey.diff(prepend=grey[..., :1]).abs()
    detail = avg_pool2d(edges, PATCH_PIXELS).sqrt()
    if (component * (_standard(central) + 0.7 * _standard(detail))).sum() < 0:
        component = -component

    guess = _standard(component) - 0.2
    mask = feather((interpolate(guess, size=GRID, mode="bilinear")[0] > 0).float())
    return Subject(_kind(features, guess.flatten() > 0), mask[0].numpy(), guess[0, 0].numpy())


def _kind(features: Tensor, inside: Tensor) -> Kind:
    """A component always splits a picture in two. Only a real subject ends in a sharp change."""
    places = torch.cartesian_prod(*[torch.arange(float(PATCHES))] * 2)
    across = (torch.cdist(places[inside], places[~inside]) < 1.1).float()
    change = (across * (1 - features[inside] @ features[~inside].T)).sum() / across.sum()
    if change > CLEAR_EDGE:
        return "clear"
    likeness = torch.cosine_similarity(features[inside].mean(0), features[~inside].mean(0), dim=0)
    return "fills" if likeness < ONE_THING else "none"


def _standard(values: Tensor) -> Tensor:
    return (values - values.mean()) / (values.std() + 1e-6)
