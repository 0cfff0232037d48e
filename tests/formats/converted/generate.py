"""Writes models.tar.xz: the same models through each format's own converter, with their weights then set to zero.

It needs torch, onnxscript, onnxruntime, openvino, coremltools, jax and flax.
"""

import tarfile
import tempfile
from itertools import count
from pathlib import Path
from xml.etree import ElementTree

import coremltools
import jax
import jax_models
import numpy as np
import onnx
import onnxruntime
import openvino
import torch
import torch_models
from coremltools.optimize import coreml as optimize

# Anything smaller may be a list of sizes.
WEIGHT_BYTES = 96


def write_onnx(path, model, example):
    proto = torch.onnx.export(model, (example,), verbose=False).model_proto
    for tensor in proto.graph.initializer:
        if len(tensor.raw_data) >= WEIGHT_BYTES:
            tensor.raw_data = bytes(len(tensor.raw_data))
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces
    onnx.save(proto, path.with_suffix(".onnx"))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_suffix(".ort"))
    onnxruntime.InferenceSession(path.with_suffix(".onnx"), options)


def write_openvino(path, converted):
    openvino.save_model(converted, path.with_suffix(".xml"))
    weights = np.fromfile(path.with_suffix(".bin"), np.uint8)
    for data in ElementTree.parse(path.with_suffix(".xml")).iterfind(".//layer[@type='Const']/data"):
        if (size := int(data.get("size"))) >= WEIGHT_BYTES:
            weights[int(data.get("offset")) :][:size] = 0
    weights.tofile(path.with_suffix(".bin"))


def write_core_ml(path, converted):
    converted.save(str(path.with_suffix(".mlpackage")))
    (weights,) = path.with_suffix(".mlpackage").rglob("weight.bin")
    weights.write_bytes(bytes(weights.stat().st_size))


def to_core_ml(model, example, shape=None, target=coremltools.target.iOS18):
    inputs = [coremltools.TensorType("x", shape or example.shape, dtype=np.float32 if example.ndim > 2 else np.int32)]
    traced = torch.jit.trace(model, example)
    return coremltools.convert(traced, inputs=inputs, minimum_deployment_target=target, skip_model_load=True)


def write_compressed(folder, model, example):
    """Only the matrices of more than 2,048 weights are compressed."""
    new, old = to_core_ml(model, example), to_core_ml(model, example, target=coremltools.target.iOS16)
    blocks = optimize.OpLinearQuantizerConfig(dtype="int4", granularity="per_block", block_size=32)
    for name, compress, converted, config in (
        ("int8", optimize.linear_quantize_weights, new, optimize.OpLinearQuantizerConfig()),
        ("int4", optimize.linear_quantize_weights, new, blocks),
        ("palette", optimize.palettize_weights, new, optimize.OpPalettizerConfig(mode="uniform", nbits=4)),
        ("palette_ios16", optimize.palettize_weights, old, optimize.OpPalettizerConfig(mode="uniform", nbits=4)),
        ("sparse", optimize.prune_weights, new, optimize.OpMagnitudePrunerConfig(target_sparsity=0.75)),
    ):
        write_core_ml(folder / f"transformer_{name}", compress(converted, optimize.OptimizationConfig(config)))
    write_core_ml(folder / "transformer_open", to_core_ml(model, example, (1, coremltools.RangeDim(1, 32, default=16))))


def quantized_openvino():
    """As NNCF leaves a layer: 4-bit weights in groups of 32, and a FakeQuantize before them."""
    ops, kinds = openvino.opset13, openvino.Type
    x = ops.parameter([1, 64], kinds.f32)
    weights, zeros = (ops.convert(ops.constant(np.ones((8, 2, n), "u1"), kinds.u4), kinds.f16) for n in (32, 1))
    scaled = ops.multiply(ops.subtract(weights, zeros), ops.constant(np.full((8, 2, 1), 0.5, "f2")))
    matrix = ops.convert(ops.reshape(scaled, [8, 64], False), kinds.f32)
    low, high = (ops.constant(np.full((1, 64), bound, "f4")) for bound in (-3, 3))
    return openvino.Model([ops.matmul(ops.fake_quantize(x, low, high, low, high, 256), matrix, False, True)], [x])


def write_stablehlo(folder, name, model, example):
    params, apply = (
        jax.eval_shape(model.init, jax.random.key(0), example),
        jax.jit(lambda params, x: model.apply(params, x)),
    )
    texts = {name: jax.export.export(apply)(params, example).mlir_module()}
    if name in ("resnet18", "transformer"):
        batch = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("b"), *example.shape[1:]), example.dtype)
        texts[f"{name}_open"] = jax.export.export(apply)(params, batch).mlir_module()
        texts[f"{name}_unnamed"] = apply.lower(params, example).as_text()
    if name == "transformer":
        # Constants that are equal, or all one number, would be merged or folded.
        numbers = count(1)
        values = jax.tree.map(lambda w: next(numbers) * np.eye(1, w.size, dtype="f4").reshape(w.shape), params)
        texts[f"{name}_closed"] = jax.export.export(jax.jit(lambda x: model.apply(values, x)))(example).mlir_module()
    for each, text in texts.items():
        (folder / f"{each}.mlir").write_text(text)


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for name, model, example in torch_models.models():
            write_onnx(folder / name, model, example)
            write_openvino(folder / name, openvino.convert_model(model, example_input=example, input=[*example.shape]))
            write_core_ml(folder / name, to_core_ml(model, example))
            if name in ("mobilenet", "assorted"):
                write_openvino(folder / f"{name}_open", openvino.convert_model(model, example_input=example))
            if name == "transformer":
                write_compressed(folder, model, example)
        write_openvino(folder / "quantized", quantized_openvino())
        for name, model, example in jax_models.models():
            write_stablehlo(folder, name, model, example)
        with tarfile.open(Path(__file__).with_name("models.tar.xz"), "w:xz") as archive:
            for path in sorted(folder.iterdir()):
                archive.add(path, path.name, filter=anonymous)
