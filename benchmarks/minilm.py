"""A published transformer encoder, untouched: its accuracy, and its speed beside the peers."""

import re
import time
from pathlib import Path

import numpy as np
import onnx

import hwexport
from benchmarks import peers, vulkan
from benchmarks.common import table
from tests.support.builder import oracle

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
TOKENS = 64
OPTIONS = {"dim": {"sequence_length": TOKENS}, "bits": 16, "weight_bits": 8}
RIVALS = {"ncnn": ["fp32"], "wonnx": ["fp32"], "onnxruntime": ["NHWC"]}
"""Their other settings concern convolutions."""
HERE = Path(__file__).parent


def download(name):
    from huggingface_hub import hf_hub_download  # a kit of the GPU benchmark does without these

    return hf_hub_download(REPOSITORY, name)


def tokenized(sentences):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(download("tokenizer.json"))
    tokenizer.enable_truncation(TOKENS)
    tokenizer.enable_padding(length=TOKENS)
    rows = tokenizer.encode_batch(sentences)
    names = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.array([getattr(row, key) for row in rows]) for name, key in names.items()}


def calibration():
    """The sentences of our licence: a text that never changes, and is unlike the test's."""
    text = " ".join((HERE.parent / "LICENSE").read_text().split())
    return tokenized(re.split(r"(?<=[.;:]) ", text))


def cosines(expected, found, mask):
    a, b = ((x.reshape(*mask.shape, -1) * mask[..., None]).sum(1) for x in (expected, found))
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def for_peers(source, sample, folder):
    """They get the encoder alone, with the embeddings as its input and the mask as a constant."""
    model = onnx.load(source)
    cut = next(node for node in model.graph.node if node.op_type == "ReduceMean").input[0]
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info(cut))
    embedded = oracle(model, {name: x[None] for name, x in sample.items()})[cut][0]
    del model.graph.output[1:], model.graph.input[:]
    model.graph.input.append(onnx.helper.make_tensor_value_info(cut, 1, embedded.shape))
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in sample.items())
    needed = {model.graph.output[0].name}
    nodes = []
    for node in reversed(model.graph.node):
        if needed.intersection(node.output) - {cut}:
            needed.update(node.input)
            nodes.insert(0, node)
    weights = [x for x in model.graph.initializer if x.name in needed]
    graph = onnx.helper.make_graph(nodes, "encoder", model.graph.input, model.graph.output, weights)
    onnx.save(onnx.helper.make_model(graph, opset_imports=model.opset_import), folder / "cut.onnx")
    expected = peers.write_onnx(folder / "cut.onnx", embedded, folder)
    peers.write_ncnn(folder)
    return expected


def main(work):
    source = download("onnx/model.onnx")
    test = tokenized((HERE / "sentences.txt").read_text().splitlines())
    start = time.perf_counter()
    hwexport.quantize(source, work / "model.hwx", calib=calibration(), **OPTIONS)
    seconds = time.perf_counter() - start
    export_seconds = vulkan.export(work)
    report = hwexport.verify(work / "auto", input=test)
    assert report["passed"], report
    (expected,) = oracle(source, {name: x[:, None] for name, x in test.items()}).values()
    (found,) = hwexport.run(work / "auto", test).values()
    each = cosines(expected, found, test["attention_mask"])
    figures = f"{each.min():.5f}", f"{each.mean():.5f}", f"{seconds:.0f}", f"{export_seconds:.0f}"
    header = "Sentences", "Mismatches", "Least cosine", "Mean cosine", "Quantize, s", "Export, s"
    table(header, [(len(each), report["mismatches"], *figures)])

    sample = {name: x[each.argmin()][None] for name, x in test.items()}
    np.savez(work / "sample.npz", **sample)
    prepared = work, for_peers(source, sample, work), export_seconds
    vulkan.compare({"MiniLM": lambda: prepared}, RIVALS)
