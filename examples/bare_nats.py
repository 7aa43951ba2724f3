"""A job from a bare NATS client, with nothing of Mutoscope imported.

python examples/bare_nats.py "$(jq -r .nats_url data/stack.json)" cat.jpg "slow zoom in" cat.mp4
"""

import asyncio
import base64
import json
import sys
from pathlib import Path

import nats


async def main(url: str, photo: str, prompt: str, out: str) -> None:
    request = {"image": base64.b64encode(Path(photo).read_bytes()).decode(), "prompt": prompt}
    async with await nats.connect(url) as bus:
        message = await bus.request("mutoscope.v1.animate.local", json.dumps(request).encode(), 60)
    reply = json.loads(message.data)
    if "error" in reply:
        sys.exit(f"{reply['error']['code']}: {reply['error']['message']}")
    Path(out).write_bytes(base64.b64decode(reply["video"]))
    print(f"{reply['worker']} made {out} in {reply['timings']['work_s']:.2f} s.")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
