"""`make demo`: starts a stack, animates a photo through it, and stops it again."""

import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from mutoscope import MutoscopeError
from mutoscope.models.builtin.model import EXAMPLE_PHOTOS
from mutoscope.stack.nats_server import find_nats_server

MUTOSCOPE = [sys.executable, "-m", "mutoscope"]
PHOTO = EXAMPLE_PHOTOS / "astronaut.jpg"
CLIPS = {
    "out/zoom.mp4": "zoom in on her face",
    "out/pan.mp4": "pan to the left, quickly",
    "out/parallax.gif": "strong 3D parallax",
}


def announce(*arguments: str) -> list[str]:
    print(f"\n$ mutoscope {shlex.join(arguments)}", flush=True)
    return [*MUTOSCOPE, *arguments]


def animate(*where: str) -> None:
    photo = PHOTO.relative_to(Path.cwd()) if PHOTO.is_relative_to(Path.cwd()) else PHOTO
    for out, prompt in CLIPS.items():
        if subprocess.call(announce("animate", str(photo), prompt, "-o", out, *where)):
            sys.exit(1)


def main() -> None:
    try:
        find_nats_server()
    except MutoscopeError:
        print("There is no nats-server, so this demo runs without the bus.")
        animate("--local", "--no-compile")
        return
    with tempfile.TemporaryDirectory(prefix="mutoscope-") as data:
        stack = subprocess.Popen(announce("up", "--data", data, "--port", "0"))
        try:
            while not Path(data, "stack.json").exists():
                if stack.poll() is not None:
                    sys.exit(1)
                time.sleep(0.1)
            animate("--data", data)
            subprocess.run(announce("status", "--data", data), check=True)
        finally:
            stack.terminate()
            stack.wait()


if __name__ == "__main__":
    main()
    print("\nThe videos are in out/.")
