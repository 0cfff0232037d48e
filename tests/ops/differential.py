"""Random operators and short chains, run in ONNX Runtime, with every shape compared.

For a long run: python -m tests.ops.differential 50000

The standard, or onnx's inference, and ONNX Runtime 1.32 disagree on these. graphstore follows the runtime:
- Resize or Upsample of 10 by 0.7: 6, in double precision; in the runtime, 7, in float32.
- ConvTranspose, SAME, with output_padding: adds the padding; in the runtime, at most input times stride.
- Conv with a kernel larger than its input: a size of 1 or less; in the runtime, refuses.
- A pool's last window begins in the padding: kept in older opsets; in the runtime, dropped.
- Slice backwards to INT_MAX: empty; in the runtime, to the start.
- Pad reflects more than the axis holds: allowed; in the runtime, refuses.
- Concat with an empty operand of other sizes: refuses; in the runtime, passes over it.
- PRelu with a slope larger than its input: refuses; in the runtime, broadcasts.
- STFT of a rank-2 signal: needs rank 3; in the runtime, takes it as real.
- Einsum label of size 1 in the first operand: stays 1; in the runtime, broadcasts.

For these it follows the standard:
- A dilated pool or Conv with SAME: input ÷ stride; in the runtime, too few windows, or refuses.
- AveragePool, SAME, kernel shorter than its stride: input ÷ stride; in the runtime, may refuse.
- Resize keeps the aspect ratio, with a negative axis: counts from the end; in the runtime, passes over the axis.
- Einsum with a capital and no ->: allowed; in the runtime, refuses.
- GatherND with unequal batch axes: refuses; in the runtime, may run.
"""

import random
import sys
from collections import Counter
from math import prod

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from graphstore.analysis import analyse
from graphstore.analysis.results import Sizes
from graphstore.formats.onnx.convert import convert_model
from tests.ops.random_operators import GENERATORS, ML, MS, Input

AGREED = ("same shapes", "both refuse", "not supported by the runtime")
MAX_ELEMENTS = 20_000
# What ONNX Runtime says of a legal node that its CPU kernels do not take.
UNSUPPORTED = ("NOT_IMPLEMENTED", "padding values must be non-negative")


class Case:
    def __init__(self, seed):
        self.random = r = random.Random(seed)
        _, ranks, opsets = first = r.choice(GENERATORS)
        r.opset = r.choice(opsets)
        self.nodes, self.constants, self.inputs = [], [], {}
        shape = tuple(r.choice([1, 2, r.randint(1, 6), r.randint(1, 12)]) for _ in range(r.choice(ranks)))
        last, fitting = self.operand(Input(shape)), [first]
        for _ in range(r.choice([1, 1, 2, 3])):
            last = self.add(r.choice(fitting)[0](r, shape), last)
            self.analysis = analyse(convert_model(self.model(declares_shapes=True), None), Sizes())
            self.specs = {t.name: spec for t, spec in zip(self.analysis.graph.tensors, self.analysis.shapes.specs)}
            shape = self.specs[last].shape
            fitting = [entry for entry in GENERATORS if len(shape or ()) in entry[1] and r.opset in entry[2]]
            if (
                not fitting
                or self.specs[last].dtype != "float32"
                or None in shape
                or not 0 < prod(shape) < MAX_ELEMENTS
            ):
                break

    def operand(self, operand):
        name = f"t{len(self.inputs) + len(self.constants)}"
        if operand is None:
            return ""
        if isinstance(operand, Input):
            self.inputs[name] = operand
        else:
            self.constants.append(numpy_helper.from_array(operand, name))
        return name

    def add(self, call, first):
        operands = list(call.operands)
        while operands and operands[-1] is None:
            operands.pop()
        # Now and then one size is off, which most operators must refuse.
        sized = [slot for slot, operand in enumerate(operands) if isinstance(operand, Input) and operand.shape]
        # The runtime does not check GatherND's batch axes as the standard does.
        if sized and not call.attributes.get("batch_dims") and self.random.random() < 0.15:
            slot = self.random.choice(sized)
            shape = list(operands[slot].shape)
            shape[self.random.randrange(len(shape))] += 1
            operands[slot] = operands[slot]._replace(shape=tuple(shape))
        outputs = [f"y{len(self.nodes)}_{slot}" for slot in range(call.outputs)]
        names = [first, *map(self.operand, operands)]
        self.nodes.append(helper.make_node(call.op_type, names, outputs, domain=call.domain, **call.attributes))
        return outputs[0]

    def operand_text(self, name):
        spec = self.specs.get(name)
        return spec and (spec.shape if spec.value is None else spec.value.tolist())

    def model(self, declares_shapes):
        inputs = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape if declares_shapes else None
            )
            for name, (shape, dtype) in self.inputs.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for node in self.nodes for name in node.output]
        graph = helper.make_graph(self.nodes, "case", inputs, outputs, self.constants)
        opsets = [helper.make_opsetid(*pair) for pair in {"": self.random.opset, MS: 1, ML: 1}.items()]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets)

    def run(self):
        """With no declared shapes, the kernels decide, and not the runtime's own copy of onnx's inference."""
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level, options.intra_op_num_threads, options.enable_cpu_mem_arena = 4, 1, False
        model = self.model(declares_shapes=False)
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0
        )
        results = session.run(None, {name: np.zeros(*operand) for name, operand in self.inputs.items()})
        return {info.name: (result.dtype.name, result.shape) for info, result in zip(model.graph.output, results)}


def compare(seed):
    """The verdict on one case, and what to show if it is not one of AGREED."""
    case = Case(seed)
    failures = list(case.analysis.shapes.failures.values())
    described = f"seed {seed}, opset {case.random.opset}: " + "; ".join(
        f"{node.op_type}{[case.operand_text(name) for name in node.input]} {own.attributes.text[:200]}"
        for node, own in zip(case.nodes, case.analysis.graph.nodes)
    )
    try:
        results = case.run()
    except Exception as error:  # it has many classes, with no common base
        if failures:
            return "both refuse", ""
        if any(text in str(error) for text in UNSUPPORTED):
            return "not supported by the runtime", ""
        return "costed, but cannot run", f"{described}\n    {str(error).strip()[-170:]}"
    if failures:
        return "refused, but runs", f"{described}\n    {failures[0]}"
    for name, result in results.items():
        if (ours := (case.specs[name].dtype, case.specs[name].shape)) != result:
            verdict = "unknown" if ours[1] is None or None in ours[1] else "wrong shape"
            return verdict, f"{described}\n    {name} is {result}, not {ours}"
    if case.analysis.costs.totals["flops"] is None:
        return "unknown", f"{described}\n    {case.analysis.costs.first_unknown_reason}"
    return "same shapes", ""


if __name__ == "__main__":
    counts = Counter()
    for seed in range(*map(int, sys.argv[1:])):
        verdict, detail = compare(seed)
        counts[verdict] += 1
        if verdict not in AGREED:
            print(f"{verdict}: {detail}", flush=True)
    print(dict(counts))
    sys.exit(not counts.keys() <= set(AGREED))
