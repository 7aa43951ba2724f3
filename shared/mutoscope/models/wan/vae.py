"""Wan's two VAEs, from the weights of diffusers' AutoencoderKLWan, under its names.

A video is [frames, height, width, channels] from end to end, which is how convolutions want it.
It passes through a few frames at a time, and each causal convolution keeps its last two inputs in
a `Past`. Norms are in float32, whatever the rest is in.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import (
    conv2d,
    conv3d,
    conv_transpose2d,
    linear,
    pad,
    scaled_dot_product_attention,
    silu,
)

CHUNK_FRAMES = 4

Past = dict[object, Tensor]
Layer = Callable[[Tensor, Past], Tensor]


def _activate(out: Tensor, rows: Tensor, bias: Tensor, gamma: Tensor) -> None:
    """Adding the bias makes the one float32 copy that it needs where it is not compiled."""
    out.copy_(silu(_normalize(rows + bias, gamma), inplace=True))


def _add(rows: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return (rows + bias).add_(skip).to(rows.dtype)


def _normalize(x: Tensor, gamma: Tensor) -> Tensor:
    """In place."""
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp(min=1e-12)
    return x.mul_(len(gamma) ** 0.5 / length).mul_(gamma)


def _rows(x: Tensor) -> Tensor:
    """Detached, so that a compiled kernel sees a matrix, and not what it is a view of."""
    return x.view(-1, x.shape[-1]).detach()


class Kernels:
    """What layers are built with. Compiled, each of the two kernels is one pass over memory."""

    def __init__(self, device: torch.device, dtype: torch.dtype, compile: Callable[[Any], Any]):
        self.device, self.dtype = device, dtype
        self.activate, self.add = compile(_activate), compile(_add)

    def weight(self, tensor: Tensor) -> Tensor:
        formats = {4: torch.channels_last, 5: torch.channels_last_3d}
        layout = formats.get(tensor.ndim, torch.contiguous_format)
        return tensor.detach().to(self.device, self.dtype).contiguous(memory_format=layout)

    def vector(self, tensor: Tensor) -> Tensor:
        """A parameter, as a compiler takes the length of those for fixed."""
        return nn.Parameter(tensor.detach().flatten().to(self.device, torch.float32), False)


class Pointwise:
    def __init__(self, conv: Any, kernels: Kernels) -> None:
        self._weight, self._bias = map(kernels.weight, (conv.weight.flatten(1), conv.bias))

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x, self._weight, self._bias)


class CausalConv:
    """Sees each frame and the two before it, after `norm` and SiLU if it has a norm.

    On CUDA a bias costs a pass of its own. So one that is `deferred` is left to the next kernel,
    and `bias_before` is the one that was left to this.
    """

    def __init__(
        self,
        conv: Any,
        kernels: Kernels,
        norm: Any = None,
        bias_before: Tensor | None = None,
        deferred: bool = False,
    ) -> None:
        self._weight, self._activate = kernels.weight(conv.weight), kernels.activate
        self._bias = None if deferred else kernels.weight(conv.bias)
        self._padding = (0, conv.kernel_size[1] // 2, conv.kernel_size[2] // 2)
        self._norm = None
        if norm is not None:
            before = torch.zeros_like(norm.gamma) if bias_before is None else bias_before
            self._norm = (kernels.vector(before), kernels.vector(norm.gamma))

    def __call__(self, x: Tensor, past: Past) -> Tensor:
        window, weight = x.new_empty(2 + len(x), *x.shape[1:]), self._weight
        is_first = self not in past
        window[:2] = past.pop(self, 0)
        if self._norm:
            self._activate(_rows(window[2:]), _rows(x), *self._norm)
        else:
            window[2:] = x
        past[self] = window[-2:].clone()
        if is_first and len(x) == 1:  # the other two thirds of the weights would meet zeros
            window, weight = window[2:], weight[:, :, 2:]
        return _conv3d(window, weight, self._bias, padding=self._padding)


class Residual:
    reach = 4

    def __init__(self, block: Any, kernels: Kernels) -> None:
        self._conv1 = CausalConv(block.conv1, kernels, block.norm1, deferred=True)
        self._conv2 = CausalConv(block.conv2, kernels, block.norm2, block.conv1.bias, deferred=True)
        self._bias, self._add = kernels.vector(block.conv2.bias), kernels.add
        changes_width = not isinstance(block.conv_shortcut, nn.Identity)
        self._shortcut = Pointwise(block.conv_shortcut, kernels) if changes_width else None

    def __call__(self, x: Tensor, past: Past) -> Tensor:
        y = self._conv2(self._conv1(x, past), past)
        skip = self._shortcut(x) if self._shortcut else x
        return self._add(_rows(y), self._bias, _rows(skip)).view(y.shape)


class Attention:
    """Within each frame, with one head."""

    reach = 0

    def __init__(self, block: Any, kernels: Kernels) -> None:
        self._gamma = kernels.vector(block.norm.gamma)
        self._to_qkv, self._proj = Pointwise(block.to_qkv, kernels), Pointwise(block.proj, kernels)

    def __call__(self, x: Tensor, past: Past) -> Tensor:
        normed = _normalize(x.to(torch.float32, copy=True), self._gamma).to(x.dtype)
        q, k, v = self._to_qkv(normed).flatten(1, 2)[:, None].chunk(3, dim=-1)
        return x + self._proj(scaled_dot_product_attention(q, k, v)).view(x.shape)


class Upsample:
    """Doubling and then a 3 x 3 convolution is one transposed 4 x 4, with 4/9 of the work."""

    def __init__(self, block: Any, kernels: Kernels) -> None:
        conv = block.resample[1]
        # Which of the three taps meet the same pixel, for each of the four.
        taps = conv.weight.new_tensor([[0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]])
        self._weight = kernels.weight(torch.einsum("ay,bx,oiyx->ioab", taps, taps, conv.weight))
        self._bias = kernels.weight(conv.bias)
        in_time = block.mode == "upsample3d"
        self._time_conv = CausalConv(block.time_conv, kernels) if in_time else None

    def __call__(self, x: Tensor, past: Past) -> Tensor:
        if self._time_conv and self in past:  # a video's first frame stays one
            x = self._time_conv(x, past).unflatten(-1, (2, -1)).movedim(3, 1).flatten(0, 1)
        past[self] = x.new_empty(0)
        y = conv_transpose2d(x.permute(0, 3, 1, 2), self._weight, self._bias, stride=2, padding=1)
        return y.permute(0, 2, 3, 1).contiguous()


class UpBlock:
    """In Wan 2.2's VAE, the block's input is also spread over its larger output."""

    def __init__(self, block: Any, kernels: Kernels) -> None:
        self._layers: list[Layer] = [Residual(each, kernels) for each in block.resnets]
        for upsampler in getattr(block, "upsamplers", None) or [getattr(block, "upsampler", None)]:
            self._layers += [Upsample(upsampler, kernels)] if upsampler else []
        self._shortcut = getattr(block, "avg_shortcut", None)

    def __call__(self, x: Tensor, past: Past) -> Tensor:
        y = x
        for layer in self._layers:
            y = layer(y, past)
        if shortcut := self._shortcut:
            spread = x[..., None].expand(*x.shape, shortcut.repeats)
            spread = spread.reshape(*x.shape[:3], y.shape[-1], shortcut.factor_t, 2, 2)
            spread = spread.permute(0, 4, 1, 5, 2, 6, 3)[:, -(len(y) // len(x)) :]
            y.view(spread.shape).add_(spread)
        return y


class Decoder:
    def __init__(self, vae: Any, kernels: Kernels) -> None:
        decoder, self._patch = vae.decoder, vae.config.patch_size or 1
        self._dtype, self._post_quant_conv = kernels.dtype, Pointwise(vae.post_quant_conv, kernels)
        self._layers: list[Layer] = [
            CausalConv(decoder.conv_in, kernels),
            *_middle(decoder.mid_block, kernels),
            *(UpBlock(block, kernels) for block in decoder.up_blocks),
            CausalConv(decoder.conv_out, kernels, decoder.norm_out),
        ]

    def __call__(self, latents: Tensor) -> Iterator[Tensor]:
        """From [channels, frames, height, width], one frame and then four at a time, unclamped."""
        past: Past = {}
        for x in self._post_quant_conv(latents.permute(1, 2, 3, 0).to(self._dtype)).split(1):
            for layer in self._layers:
                x = layer(x, past)
            x = x.unflatten(-1, (3, self._patch, self._patch)).permute(0, 1, 5, 2, 4, 3)
            yield x.flatten(3, 4).flatten(1, 2)


class Video(NamedTuple):
    """Frames that repeat are held once: `frames[at[t]]` is the one at time t."""

    frames: Tensor
    at: list[int]

    def through(self, layer: Layer, reach: int) -> "Video":
        """A layer that looks `reach` frames back repeats itself once its input has for so long."""
        kept, at = [], []
        for time, number in enumerate(self.at):
            if time <= reach or len(set(self.at[time - reach - 1 : time + 1])) > 1:
                kept.append(number)
            at.append(len(kept) - 1)
        past: Past = {}
        chunks = [kept[start : start + CHUNK_FRAMES] for start in range(0, len(kept), CHUNK_FRAMES)]
        return Video(torch.cat([layer(self.frames[chunk], past) for chunk in chunks]), at)


class Downsample:
    def __init__(self, block: Any, kernels: Kernels) -> None:
        conv = block.resample[1]
        self._weight, self._bias = kernels.weight(conv.weight), kernels.weight(conv.bias)
        conv = block.time_conv if block.mode == "downsample3d" else None
        self._temporal = conv and [kernels.weight(each) for each in (conv.weight, conv.bias)]

    def __call__(self, video: Video) -> Video:
        frames, at = video.through(self._halve, 0)
        windows = [tuple(at[start : start + 3]) for start in range(0, len(at) - 2, 2)]
        if not (self._temporal and windows):
            return Video(frames, at)
        distinct = list(dict.fromkeys(windows))
        stacked = frames[[number for window in distinct for number in window]]
        later = _conv3d(stacked, *self._temporal, stride=(3, 1, 1))
        at = [0, *(1 + distinct.index(window) for window in windows)]
        return Video(torch.cat([frames[:1], later]), at)  # the first frame stays as it is

    def _halve(self, x: Tensor, past: Past) -> Tensor:
        padded = pad(x, (0, 0, 0, 1, 0, 1)).permute(0, 3, 1, 2)
        return conv2d(padded, self._weight, self._bias, stride=2).permute(0, 2, 3, 1).contiguous()


class Encoder:
    """Wan 2.1 and A14B encode a photo and 80 blank frames. Most of that work would be repeats."""

    def __init__(self, vae: Any, kernels: Kernels) -> None:
        encoder, self._patch, self._dtype = vae.encoder, vae.config.patch_size or 1, kernels.dtype
        self._conv_in = CausalConv(encoder.conv_in, kernels)
        self._stages = [_down_block(block, kernels) for block in encoder.down_blocks]
        self._middle = _middle(encoder.mid_block, kernels)
        self._conv_out = CausalConv(encoder.conv_out, kernels, encoder.norm_out)
        self._quant_conv = Pointwise(vae.quant_conv, kernels)

    def __call__(self, video: Video) -> Tensor:
        """The mean of the latents, [channels, frames, height, width]."""
        x = video.frames.to(self._dtype).unflatten(2, (-1, self._patch))
        x = x.unflatten(1, (-1, self._patch)).permute(0, 1, 3, 5, 4, 2).flatten(3)
        video = Video(x, video.at).through(self._conv_in, 2)
        for stage in self._stages:
            video = stage(video)
        for layer in self._middle:
            video = video.through(layer, layer.reach)
        frames, at = video.through(self._conv_out, 2)
        return self._quant_conv(frames).chunk(2, dim=-1)[0][at].permute(3, 0, 1, 2)


def _down_block(block: Any, kernels: Kernels) -> Callable[[Video], Video]:
    if hasattr(block, "resample"):
        return Downsample(block, kernels)
    if not hasattr(block, "resnets"):
        layer = (Residual if hasattr(block, "conv1") else Attention)(block, kernels)
        return lambda video: video.through(layer, layer.reach)
    stages = [_down_block(each, kernels) for each in (*block.resnets, block.downsampler) if each]
    shortcut = block.avg_shortcut

    def with_shortcut(video: Video) -> Video:
        skip = shortcut(video.frames[video.at].permute(3, 0, 1, 2)[None])[0].permute(1, 2, 3, 0)
        for stage in stages:
            video = stage(video)
        return Video(video.frames[video.at].add_(skip), list(range(len(skip))))

    return with_shortcut


def _middle(block: Any, kernels: Kernels) -> list[Residual | Attention]:
    first, second = (Residual(each, kernels) for each in block.resnets)
    return [first, Attention(block.attentions[0], kernels), second]


def _conv3d(x: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
    y = conv3d(x[None].permute(0, 4, 1, 2, 3), weight, bias, **options)
    return y[0].permute(1, 2, 3, 0).contiguous()
