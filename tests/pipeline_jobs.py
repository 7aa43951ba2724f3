"""One job through a small pipeline: as a worker runs it, and by a direct call."""

import numpy as np
import pytest
import torch
from PIL import Image

from mutoscope.models import Reporter, Task
from mutoscope.models.params import read_params
from mutoscope.models.spec import find_model
from mutoscope.protocol.setup import Setup
from samples import PHOTO

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PLAIN = {"compile": False, "precision": "float32", "project_once": False}


def loaded(folder, device="cpu", **setup):
    model = find_model(f"diffusers:{folder}", Setup(**PLAIN | setup))
    model.load(device)
    model.warm_up()
    return model


def picture(shape):
    return Image.open(PHOTO).resize(shape[:2])


def task_for(model, shape, prompt="a cat runs", **params):
    return Task(
        picture(shape), prompt, 5, *shape, read_params(model, {"steps": 2} | params, shape[:2])
    )


def ours(model, shape, reporter=None, **params):
    clip = model.animate(task_for(model, shape, **params), reporter or Reporter())
    return np.stack(list(clip.frames))


def direct(pipeline, shape, **arguments):
    pipeline.set_progress_bar_config(disable=True)
    output = pipeline(
        image=picture(shape), width=shape.width, height=shape.height, num_frames=shape.frames,
        generator=torch.manual_seed(5), output_type="pil", **{"num_inference_steps": 2} | arguments,
    )  # fmt: skip
    return np.stack(output.frames[0])
