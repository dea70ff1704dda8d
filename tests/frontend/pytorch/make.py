"""Writes the ONNX files beside this script. It needs torch and onnxscript; the tests do not."""

from pathlib import Path

import onnx
import torch
from torch import nn


class InvertedResidual(nn.Module):
    """A block in the style of MobileNetV3, between a stem and a classifier."""

    def __init__(self):
        super().__init__()
        self.stem = unit(3, 8, 3, nn.Hardswish(), stride=2)
        self.expand = unit(8, 16, 1, nn.Hardswish())
        self.depthwise = unit(16, 16, 5, nn.ReLU6(), groups=16)
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(16, 4, 1),
            nn.ReLU(),
            nn.Conv2d(4, 16, 1),
            nn.Hardsigmoid(),
        )
        self.project = unit(16, 8, 1, nn.Identity())
        self.head = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(8, 5)
        )

    def forward(self, x):
        x = self.stem(x)
        y = self.depthwise(self.expand(x))
        return self.head(x + self.project(y * self.gate(y)))


class UNet(nn.Module):
    """Two levels. One comes back up by a transposed convolution, and one by interpolation."""

    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([unit(3, 4, 3, nn.ReLU()), unit(4, 6, 3, nn.LeakyReLU(0.1))])
        self.bottom = unit(6, 8, 3, nn.SiLU())
        self.transposed = nn.ConvTranspose2d(8, 4, 2, stride=2)
        self.up = nn.ModuleList([unit(10, 4, 3, nn.ReLU()), unit(8, 4, 3, nn.GELU())])
        self.out = nn.Conv2d(4, 2, 1)

    def forward(self, x):
        fine = self.down[0](x)
        coarse = self.down[1](nn.functional.max_pool2d(fine, 2))
        y = self.transposed(self.bottom(nn.functional.max_pool2d(coarse, 2)))
        y = self.up[0](torch.cat([coarse, y], 1))
        y = nn.functional.interpolate(y, size=fine.shape[2:], mode="bilinear")
        return self.out(self.up[1](torch.cat([fine, y], 1))).softmax(1)


def unit(inputs, outputs, kernel, activation, **settings):
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False, **settings)
    norm = nn.BatchNorm2d(outputs)
    norm.running_mean.uniform_(-0.2, 0.2)
    norm.running_var.uniform_(0.1, 0.3)
    return nn.Sequential(conv, norm, activation)


def without_notes(model):
    """The exporter records stack traces, with the paths of the machine that it ran on."""
    graph = model.graph
    for item in (
        model,
        graph,
        *graph.node,
        *graph.value_info,
        *graph.input,
        *graph.output,
        *graph.initializer,
    ):
        item.ClearField("metadata_props")
        item.ClearField("doc_string")
    return model


for name, kind in ("mobile_block", InvertedResidual), ("unet", UNet):
    for exporter, dynamo in ("torchscript", False), ("dynamo", True):
        torch.manual_seed(0)
        path = Path(__file__).with_name(f"{name}_{exporter}.onnx")
        if dynamo:
            settings = {"dynamic_shapes": [{0: "batch"}], "external_data": False}
        else:
            settings = {"dynamic_axes": {"x": {0: "batch"}}}
        example = (torch.zeros(2, 3, 12, 16),)
        torch.onnx.export(
            kind().eval(), example, path, input_names=["x"], dynamo=dynamo, **settings
        )
        onnx.save(without_notes(onnx.load(path)), path)
