"""The student as a frozen graph."""

import shutil
import subprocess
import sys
import zipfile

import pytest
import torch

from fleet import environment
from mutoscope.cli import app
from mutoscope.diffusion import frozen_graph
from mutoscope.models.builtin import export
from mutoscope.models.builtin.export import GRAPH, own_graph
from mutoscope.models.builtin.model import SHIPPED
from mutoscope.models.builtin.sampling import example_inputs
from mutoscope.models.builtin.unet import MotionUNet
from mutoscope.models.builtin.weights import load_weights
from mutoscope.models.spec import find_model
from watching import film

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
LOAD = "import sys, mutoscope.diffusion.frozen_graph as graph; graph.load_exported(sys.argv[1])"


class Skipped(torch.nn.Module):
    def forward(self, x, _):
        return x


@pytest.fixture
def student(device):
    return load_weights(MotionUNet(), SHIPPED, "student").to(device)


def assert_equal(network, student):
    torch.manual_seed(0)
    device = student.planes.device
    tolerance = 1e-4 if device.type == "cpu" else 1e-2  # cuDNN convolves in TF32
    for _ in range(4):  # TorchScript optimises itself after the first calls
        inputs = [torch.randn_like(each) for each in example_inputs(device)]
        torch.testing.assert_close(network(*inputs), student(*inputs), rtol=1e-3, atol=tolerance)


@pytest.mark.parametrize("device", DEVICES)
def test_torchscript_changes_nothing(student, device):
    assert_equal(frozen_graph.scripted(student, example_inputs(torch.device(device))), student)


@pytest.mark.parametrize("device", DEVICES)
def test_an_export_changes_nothing_has_no_pickle_and_is_served_with_no_compiler(
    student, device, tmp_path, monkeypatch
):
    if device == "cpu":  # one block of each kind compiles in half the time
        student.whole = student.whole[:0]
        student.coarse_down = student.coarse_up = student.fine_up = Skipped()
        monkeypatch.setattr(export, "load_weights", lambda *_: student)
    app(["model", "export", "--out", str(tmp_path), "--device", device], standalone_mode=False)
    with zipfile.ZipFile(graph := tmp_path / GRAPH) as package:
        assert not [n for n in package.namelist() if n.endswith((".pkl", ".pt", ".pickle"))]
    subprocess.check_call([sys.executable, "-c", LOAD, graph], env=environment(CXX="none"))

    for compiler in ("torch.compile", "torch.export.export"):
        monkeypatch.setattr(compiler, lambda *_, **__: pytest.fail("it compiled"))
    monkeypatch.setenv("CXX", "none")
    (model := find_model(str(tmp_path))).load(device)
    assert film(model, "sway").video and not isinstance(model.pipeline.student, torch.nn.Module)
    assert_equal(model.pipeline.student, student)

    shutil.copy(tmp_path / "teacher.safetensors", tmp_path / "student.safetensors")
    assert own_graph(tmp_path, torch.device(device)) is None  # it holds other weights now
