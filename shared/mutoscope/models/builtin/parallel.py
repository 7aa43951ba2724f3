"""The two ways to share one pass of the U-Net among ranks. Each rank gets the whole result."""

from torch import Tensor, nn

from mutoscope.diffusion.attention import TemporalAttention
from mutoscope.diffusion.guidance import Network
from mutoscope.diffusion.parallel import Shares, on_share
from mutoscope.models.builtin.unet import MotionUNet, TemporalBlock


def context_parallel(unet: MotionUNet) -> Network:
    """A rank has only its own frames throughout. Temporal attention fetches the others' keys."""
    attentions = [module for module in unet.modules() if isinstance(module, TemporalAttention)]

    def network(noisy: Tensor, logsnr: Tensor, layout: Tensor, text: Tensor) -> Tensor:
        shares = Shares(noisy.shape[1])
        for attention in attentions:
            attention.exchange = shares.join
        return shares.join(unet(shares.take(noisy), logsnr, layout, text, shares.first))

    return network


def sequence_parallel(unet: MotionUNet) -> Network:
    """Norms and feed-forward layers run on a rank's share, and all else on every frame."""
    blocks = [module for module in unet.modules() if isinstance(module, TemporalBlock)]
    inside = {block.norms[2] for block in blocks}
    for block in blocks:
        block.feed_forward = on_share(block.feed_forward)  # type: ignore[method-assign, assignment]
    for module in unet.modules():
        if isinstance(module, nn.LayerNorm) and module not in inside:
            module.forward = on_share(module.forward)  # type: ignore[method-assign, assignment]
    return unet


FORMS = {"context": context_parallel, "sequence": sequence_parallel}
