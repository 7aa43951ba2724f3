import json
import os
import queue
import shutil
import signal
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import av
import numpy as np
import pytest
from PIL import Image

from mutoscope.media.flow import Flow
from mutoscope.media.layers import Layer
from mutoscope.media.video import ENCODINGS, write_video
from mutoscope.media.warp import warp
from samples import PHOTO, difference, frames_of

PANNING = [np.asarray(Image.open(PHOTO).crop((100 + n, 0, 260 + n, 120))) for n in range(12)]
PAGE = """<video muted autoplay src="clip.%s"></video><script>
const video = document.querySelector("video");
const tell = (facts) => fetch("/", {method: "POST", body: JSON.stringify(facts)});
video.onerror = () => tell({error: video.error.message});
video.onended = () => {
  const canvas = document.createElement("canvas").getContext("2d");
  canvas.drawImage(video, 0, 0);
  const colour = [...canvas.getImageData(20, 20, 1, 1).data].slice(0, 3);
  tell({size: [video.videoWidth, video.videoHeight], seconds: video.duration, colour});
};
</script>"""


@pytest.mark.parametrize("name", ENCODINGS)
def test_each_format_holds_every_frame_and_is_the_same_each_time(name):
    video = write_video(PANNING, 24, ENCODINGS[name])
    assert difference(frames_of(video), PANNING) < 7
    assert video == write_video(PANNING, 24, ENCODINGS[name])


@pytest.mark.parametrize("name", ["gif", "webp"])
def test_an_animated_picture_loops_at_the_right_pace(name, tmp_path):
    (path := tmp_path / "clip").write_bytes(write_video(PANNING, 24, ENCODINGS[name]))
    with Image.open(path) as picture:
        assert picture.info["loop"] == 0
        lasting = [
            (picture.seek(i), picture.load(), picture.info["duration"])[2] for i in range(12)
        ]
    assert sum(lasting) == pytest.approx(500, abs=15)


def test_an_mp4_is_what_phones_play(tmp_path):
    video = write_video([frame[:119, :159] for frame in PANNING], 24, ENCODINGS["mp4"])
    assert video.index(b"moov") < video.index(b"mdat")
    (path := tmp_path / "clip.mp4").write_bytes(video)
    with av.open(path) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, codec.width, codec.height) == (
            "h264",
            "yuv420p",
            160,
            120,
        )


@pytest.mark.parametrize("name", ["mp4", "webm"])
def test_a_browser_plays_it_to_the_end_in_the_right_colours(name, tmp_path):
    colour, still = (200, 60, 30), Flow(np.zeros((2, 2, 4, 4), np.float32), 12)
    frames = warp([Layer(Image.new("RGB", (96, 64), colour), still)], 96, 64)
    (tmp_path / f"clip.{name}").write_bytes(write_video(frames, 24, ENCODINGS[name]))
    (tmp_path / "index.html").write_text(PAGE % name)
    told = queue.Queue()

    class Handler(SimpleHTTPRequestHandler):
        def do_POST(self):
            told.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        browser = subprocess.Popen(
            [
                shutil.which("chromium") or "google-chrome", "--headless", "--disable-gpu",
                "--disable-quic", "--no-first-run", "--disable-background-networking",
                "--disable-component-update", "--disable-sync",
                "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
                *(["--no-sandbox"] if os.geteuid() == 0 else []),
                f"--user-data-dir={tmp_path / 'profile'}", f"http://127.0.0.1:{server.server_port}/",
            ],
            process_group=0,
        )  # fmt: skip
        try:
            facts = told.get(timeout=60)
        finally:
            os.killpg(browser.pid, signal.SIGKILL)
            browser.wait()
            server.shutdown()
    assert facts == {
        "size": [96, 64],
        "seconds": pytest.approx(0.5, abs=0.01),
        "colour": pytest.approx(colour, abs=4),
    }
