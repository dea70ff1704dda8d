"""Writes the PyTorch files beside this script. It needs torch and onnxscript; the tests do not."""

from pathlib import Path

import onnx
import torch
from torch import nn


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(8, 4, batch_first=True)
        self.rnn = nn.RNN(4, 4, nonlinearity="relu", batch_first=True)

    def forward(self, x):
        return self.rnn(self.gru(self.lstm(x)[0])[0])[0][:, -1]


class Streaming(nn.Module):
    """Its forget gates are biased, so that its memory builds up over hundreds of frames."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 8, 2, batch_first=True)
        self.head = nn.Linear(8, 2, bias=False)
        for bias in self.lstm.bias_hh_l0, self.lstm.bias_hh_l1:
            bias.data[8:16] = torch.linspace(0, 5, 8)

    def forward(self, x, h, c):
        y, (h, c) = self.lstm(x, (h, c))
        return self.head(y), h, c


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(3, 4)
        self.outer = nn.Linear(4, 4)

    def forward(self, x):
        h = torch.zeros(x.size(0), 4)
        for t in range(x.size(1)):
            h = torch.tanh(self.inner(x[:, t]) + self.outer(h))
        return h


def save(name, model, example, **settings):
    """Without the exporter's stack traces, which hold the paths of the machine that it ran on."""
    path = Path(__file__).with_name(f"pytorch_{name}.onnx")
    torch.onnx.export(model.eval(), example, path, external_data=False, **settings)
    graph = (written := onnx.load(path)).graph
    for items in [written, graph], graph.node, graph.value_info, graph.input, graph.output:
        for item in (*items, *graph.initializer):
            item.ClearField("metadata_props")
            item.ClearField("doc_string")
    onnx.save(written, path)


torch.manual_seed(0)
x = torch.zeros(1, 6, 3)
state = torch.zeros(2, 1, 8)
open_axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch", 1: "time"}}, "dynamo": False}
save("stack", Stack(), (x,), **open_axes)
save("scripted", torch.jit.script(Scripted()), (x,), **open_axes)
ports = {"input_names": ["x", "h", "c"], "output_names": ["y", "next_h", "next_c"]}
save("streaming", Streaming(), (x[:, :1], state, state.clone()), dynamo=True, **ports)
