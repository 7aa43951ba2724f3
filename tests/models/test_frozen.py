"""The student as a frozen graph."""

import shutil
import subprocess
import sys
import zipfile

import torch

from fleet import environment
from mutoscope.cli import app
from mutoscope.diffusion import frozen
from mutoscope.models.builtin.exported import GRAPH, own_graph
from mutoscope.models.builtin.model import SHIPPED
from mutoscope.models.builtin.sampling import example_inputs
from mutoscope.models.builtin.unet import MotionUNet
from mutoscope.models.builtin.weights import load_weights

CPU = torch.device("cpu")
SERVE = """
import sys, torch
from mutoscope.models.spec import find_model
def refuse(*_, **__):
    raise SystemExit("it compiled")
torch.compile = torch.export.export = refuse
model = find_model(sys.argv[1])
model.load("cpu")
model.warm_up()
assert not isinstance(model.pipeline.student, torch.nn.Module)
"""


def assert_equals_the_student(network):
    student = load_weights(MotionUNet(), SHIPPED, "student")
    torch.manual_seed(0)
    for _ in range(4):  # TorchScript optimises itself after the first calls
        inputs = [torch.randn_like(each) for each in example_inputs(CPU)]
        torch.testing.assert_close(network(*inputs), student(*inputs), rtol=1e-3, atol=1e-4)


def test_torchscript_changes_nothing():
    student = load_weights(MotionUNet(), SHIPPED, "student")
    assert_equals_the_student(frozen.scripted(student, example_inputs(CPU)))


def test_an_export_changes_nothing_has_no_pickle_and_is_served_with_no_compiler(tmp_path):
    app(["model", "export", "--out", str(tmp_path), "--device", "cpu"], standalone_mode=False)
    assert_equals_the_student(frozen.load_exported(own_graph(tmp_path, CPU)))
    with zipfile.ZipFile(tmp_path / GRAPH) as package:
        assert not [n for n in package.namelist() if n.endswith((".pkl", ".pt", ".pickle"))]
    subprocess.check_call([sys.executable, "-c", SERVE, tmp_path], env=environment(CXX="none"))

    shutil.copy(tmp_path / "teacher.safetensors", tmp_path / "student.safetensors")
    assert own_graph(tmp_path, CPU) is None  # it holds other weights now
