"""Compiles files with Arm's Vela. Run as a script, it takes paths and writes NAME_vela.tflite beside each."""

import copy
import os
import subprocess
import sys

import flatbuffers
import tflite

from graphstore.formats.tflite.flatbuffer import names_of


def compiled(paths):
    """None for a file that Vela gives up on."""
    subprocess.run([sys.executable, __file__, *map(str, paths)], capture_output=True, check=True)
    results = [path.with_name(f"{path.stem}_vela.tflite") for path in paths]
    return [result if result.exists() else None for result in results]


def cpu_operators(path):
    """The sorted names of the main subgraph's operators, but for the NPU's own."""
    model = tflite.Model.GetRootAs(path.read_bytes())
    main = model.Subgraphs(0)
    codes = [model.OperatorCodes(main.Operators(n).OpcodeIndex()) for n in range(main.OperatorsLength())]
    names = [
        (code.CustomCode() or b"").decode() or names_of(tflite.BuiltinOperator)[code.BuiltinCode()] for code in codes
    ]
    return sorted(name for name in names if name != "ethos-u")


def _add_intermediates(path):
    """Vela wants the scales within an integer LSTM, which TFLite's converter gives as five empty tensors."""
    with open(path, "rb") as file:
        model = schema.ModelT.InitFromPackedBuf(file.read(), 0)
    main = model.subgraphs[0]
    for operator in main.operators:
        if model.operatorCodes[operator.opcodeIndex].builtinCode == tflite.BuiltinOperator.UNIDIRECTIONAL_SEQUENCE_LSTM:
            operator.intermediates = list(range(len(main.tensors), len(main.tensors) + 5))
            for number in operator.intermediates:
                main.tensors.append(tensor := copy.deepcopy(main.tensors[operator.outputs[0]]))
                tensor.name, tensor.shape = f"intermediate{number}", [0]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    with open(path, "wb") as file:
        file.write(builder.Output())


if __name__ == "__main__":
    from ethosu.vela import vela
    from tflite_micro.tensorflow.lite.micro.python import schema_py_generated as schema

    for path in sys.argv[1:]:
        # Its compiler is C++ that may abort.
        if not (child := os.fork()):
            try:
                _add_intermediates(path)
                vela.main([path, "--accelerator-config", "ethos-u55-128", "--output-dir", os.path.dirname(path)])
            finally:
                os._exit(0)
        os.waitpid(child, 0)
