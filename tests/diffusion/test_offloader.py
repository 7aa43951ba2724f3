import copy

import pytest
import torch
from torch import nn

from mutoscope.diffusion.offloader import Offloader, size_bytes

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 64)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Tanh()) for _ in range(5)
        )

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = x + block(x)
        return x


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_however_many_blocks_have_room_the_result_is_the_same(device):
    torch.manual_seed(0)
    network, x = Network(), torch.randn(3, 8, device=device)
    wanted, block_bytes = copy.deepcopy(network).to(device)(x), size_bytes(network.blocks[0])
    offloader, used = Offloader([network], torch.device(device)), []
    for block in network.blocks:
        block[0].register_forward_pre_hook(lambda layer, _: used.append(layer.weight.data_ptr()))
    for room, staying in ((0, 0), (2.5, 2), (9, 5), (1, 1), (-3, 0)):
        offloader.fit(room * block_bytes)
        used.clear()
        assert torch.equal(network(x), wanted)
        at_rest = [block[0].weight.data_ptr() for block in network.blocks]
        were_copied = [a != b for a, b in zip(at_rest, used, strict=True)]
        assert were_copied == [False] * staying + [True] * (5 - staying)
        assert offloader.resident_bytes == staying * block_bytes


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_a_pass_that_is_cut_short_leaves_no_block_behind(device):
    network, x = Network(), torch.randn(3, 8, device=device)
    Offloader([network], torch.device(device)).fit(0)
    wanted, at_rest = network(x), [each.data_ptr() for each in network.parameters()]
    with (
        network.blocks[2][1].register_forward_hook(lambda *_: 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        network(x)
    assert [each.data_ptr() for each in network.parameters()] == at_rest
    assert torch.equal(network(x), wanted)
