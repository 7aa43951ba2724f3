"""The built-in U-Net on two gloo ranks."""

import json
import subprocess
import sys

from fleet import environment

RANK = """
import json, sys, torch
from mutoscope.models.builtin.parallel import FORMS
from mutoscope.models.builtin.unet import MotionUNet
from mutoscope.models.builtin.weights import load_weights
from mutoscope.models.builtin.model import SHIPPED

torch.set_grad_enabled(False)
torch.distributed.init_process_group("gloo", sys.argv[1], world_size=2, rank=int(sys.argv[2]))
found = {}
for name, form in FORMS.items():
    for frames in (12, 7):
        torch.manual_seed(0)
        shapes = (3, frames, 2, 16, 16), (3,), (3, 2, 16, 16), (3, 3, 32)
        inputs = list(map(torch.randn, shapes))
        unet = load_weights(MotionUNet(), SHIPPED, "student")
        alone, seen = unet(*inputs), []
        for layer in (unet.whole[0].expand, unet.fine_down.conv):
            layer.register_forward_hook(lambda _, given, __: seen.append(given[0].shape[1]))
        error = (form(unet)(*inputs) - alone).norm() / alone.norm()
        found[f"{name} {frames}"] = [bool(error < 1e-5), *seen]
print(json.dumps(found))
"""


def test_both_forms_equal_one_process_and_each_rank_does_only_its_share(tmp_path):
    env = environment(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    arguments = [sys.executable, "-c", RANK, f"file://{tmp_path}/meeting"]
    ranks = [subprocess.Popen([*arguments, n], stdout=subprocess.PIPE, env=env) for n in "01"]
    for rank, of_seven in zip(ranks, (3, 4), strict=True):
        # Whether it is equal, and the frames that a convolution and a feed-forward layer saw.
        assert json.loads(rank.communicate()[0]) == {
            "context 12": [True, 6, 6],
            "context 7": [True, of_seven, of_seven],
            "sequence 12": [True, 12, 6],
            "sequence 7": [True, 7, of_seven],
        }
