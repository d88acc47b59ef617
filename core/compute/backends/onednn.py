"""oneDNN's matrix products with prepacked weights. This is the only module that calls torch's private operators.

torch's own product repacks the weights on every call, which can triple the time of a decoding step. oneDNN does the
same, in scalar code and without a word, if it wants another layout for a row count than the weights were packed for.
When that happens depends on the CPU and the shape, so `selection.py` times each kernel before it is used.
"""

import torch
from torch import Tensor

from mmtool.core.compute.backends.kernels import Kernel, Product

_STRIDE = _DILATION = (1, 1)
_PADDING = (0, 0)
_NO_POST_OP = ("none", (), "")
_UNIT_SCALE = (1.0, 0)
"""A scale and a zero point that change nothing."""


def _pack_matmul(weight: Tensor, usual_rows: int) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, usual_rows)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda rows, bias: multiply(rows, packed, bias, *_NO_POST_OP)


def _pack_convolution(weight: Tensor, usual_rows: int) -> Product:
    geometry, image_shape = (_PADDING, _STRIDE, _DILATION, 1), [1, weight.shape[1], 1, usual_rows]
    packed = torch.ops.mkldnn._reorder_convolution_weight(weight[:, :, None, None], *geometry, image_shape)
    convolve = torch.ops.mkldnn._convolution_pointwise.default
    return lambda rows, bias: _as_rows(convolve(_as_image(rows), packed, bias, *geometry, *_NO_POST_OP))


def _pack_int8_matmul(weight: Tensor, usual_rows: int) -> Product:
    packed = torch.ops.onednn.qlinear_prepack(weight, [usual_rows, weight.shape[1]])
    rest = (torch.zeros(len(weight), dtype=torch.long), None, *_UNIT_SCALE, torch.float32, *_NO_POST_OP)
    multiply = torch.ops.onednn.qlinear_pointwise.default
    return lambda codes, scales: multiply(codes, *_UNIT_SCALE, packed, scales, *rest)


def _pack_int8_convolution(weight: Tensor, usual_rows: int) -> Product:
    geometry, image_shape = (_STRIDE, _PADDING, _DILATION, 1), [1, weight.shape[1], 1, usual_rows]
    filters, ones = weight[:, :, None, None], torch.ones(len(weight))
    packed = torch.ops.onednn.qconv_prepack(filters, ones, *_UNIT_SCALE, *geometry, image_shape)
    rest = (torch.zeros(len(weight), dtype=torch.long), None, *geometry, *_UNIT_SCALE, torch.float32, *_NO_POST_OP)
    convolve = torch.ops.onednn.qconv_pointwise.default
    return lambda codes, scales: _as_rows(convolve(_as_image(codes), *_UNIT_SCALE, packed, scales, *rest))


def _as_image(rows: Tensor) -> Tensor:
    """A product is a 1 x 1 convolution over one line of pixels, stored channels-last."""
    count, width = rows.shape
    return rows.contiguous().as_strided((1, width, 1, count), (rows.numel(), 1, rows.numel(), width))


def _as_rows(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).reshape(image.shape[3], image.shape[1])


KERNELS: dict[torch.dtype, tuple[Kernel, ...]] = {
    torch.float32: (Kernel("oneDNN matmul", _pack_matmul), Kernel("oneDNN convolution", _pack_convolution)),
    torch.bfloat16: (Kernel("oneDNN matmul", _pack_matmul),),
    torch.int8: (Kernel("oneDNN matmul", _pack_int8_matmul), Kernel("oneDNN convolution", _pack_int8_convolution)),
}
