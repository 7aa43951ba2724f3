"""A model of your own: it fades from the photo to a second picture.

mutoscope up --data data --model examples.crossfade:Crossfade
mutoscope animate cat.jpg "" -o fade.mp4 --data data --param to=@dog.jpg --param ease=2
"""

from typing import Annotated

from msgspec import Meta
from PIL import Image, ImageOps

from mutoscope.models import Clip, Model, Params, Reporter, Task


class Fade(Params):
    to: Image.Image
    ease: Annotated[float, Meta(ge=0.2, le=5, description="Over 1, it starts slowly.")] = 1.0


class Crossfade(Model):
    params = Fade

    def animate(self, task: Task, reporter: Reporter) -> Clip:
        if task.prompt:
            reporter.warn("This model takes no prompt.")
        size = (task.width, task.height)
        first, last = (ImageOps.fit(picture, size) for picture in (task.picture, task.params.to))
        shares = ((n / (task.frames - 1)) ** task.params.ease for n in range(task.frames))
        return Clip((Image.blend(first, last, share) for share in shares), fps=24)
