import json
import subprocess
import sys
from pathlib import Path

from fleet import environment
from histories import Twin, make_events
from stacks import Stack

DOCUMENT = Path(__file__).parents[2] / "schemas/openapi.json"


def test_schemathesis_passes(tmp_path):
    """It follows the ids that it finds in answers, so the stack has some of everything."""
    with Stack(tmp_path / "data") as stack:
        assert stack.call("GET", "/openapi.json").json() == json.loads(DOCUMENT.read_text())
        Twin(stack.folder / "store", "clicks").load(make_events(0, 50))
        stack.post(job_id="interactive")
        stack.post(job_id="failed", params={"raises": "oops"})
        stack.until(stack.background(job_id="background"), "succeeded")
        done = subprocess.run(
            [
                Path(sys.executable).with_name("schemathesis"), "--config-file",
                Path(__file__).with_name("schemathesis.toml"), "run", DOCUMENT, "--url", stack.url,
                "--header", f"Authorization: Bearer {stack.key}",
            ],
            cwd=tmp_path, capture_output=True, text=True, env=environment(no_proxy="127.0.0.1"),
        )  # fmt: skip
        assert done.returncode == 0, done.stdout[-20_000:] + done.stderr
        assert "Error handling request" not in stack.log
