"""The messages of Core ML's Model.proto and MIL.proto that hold a program, with only the fields that are read."""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field is name=number:type, with * if it is repeated. A map is a list of entries with a key and a value.
_MESSAGES = {
    "Model": "version=1:int32 description=2:Description program=502:Program",
    "Description": "inputs=1:Feature* functions=20:Signature* default_function=21:string metadata=100:Metadata",
    "Signature": "name=1:string inputs=2:Feature*",
    "Metadata": "entries=100:TextEntry*",
    "TextEntry": "key=1:string value=2:string",
    "Feature": "name=1:string type=3:FeatureType",
    "FeatureType": "image=4:Image array=5:Array",
    "Image": "width=1:int64 height=2:int64",
    "Array": "shape=1:int64*",
    "Program": "functions=2:FunctionEntry*",
    "FunctionEntry": "key=1:string value=2:Function",
    "Function": "inputs=1:NamedType* opset=2:string blocks=3:BlockEntry*",
    "BlockEntry": "key=1:string value=2:Block",
    "Block": "inputs=1:NamedType* outputs=2:string* operations=3:Operation*",
    "Operation": "type=1:string inputs=2:InputEntry* outputs=3:NamedType* blocks=4:Block* attributes=5:ValueEntry*",
    "InputEntry": "key=1:string value=2:Argument",
    "Argument": "bindings=1:Binding*",
    "Binding": "name=1:string value=2:Value",
    "ValueEntry": "key=1:string value=2:Value",
    "NamedType": "name=1:string type=2:Type",
    "Type": "tensor=1:TensorType state=5:StateType",
    "StateType": "wrapped=1:Type",
    "TensorType": "dtype=1:int32 rank=2:int64 dimensions=3:Dimension*",
    "Dimension": "constant=1:Size",
    "Size": "size=1:uint64",
    "Value": "type=2:Type immediate=3:Immediate blob=5:Blob",
    "Blob": "file=1:string offset=2:uint64",
    "Immediate": "tensor=1:TensorValue",
    "TensorValue": (
        "floats=1:Floats ints=2:Ints bools=3:Bools strings=4:Strings longs=5:Longs doubles=6:Doubles raw=7:Raw"
    ),
    "Floats": "values=1:float*",
    "Ints": "values=1:int32*",
    "Bools": "values=1:bool*",
    "Strings": "values=1:string*",
    "Longs": "values=1:int64*",
    "Doubles": "values=1:double*",
    "Raw": "values=1:bytes",
}
# By DataType. A palette's index of one bit has no dtype of ours.
DTYPES = {
    1: "bool", 2: "string", 10: "float16", 11: "float32", 12: "float64", 13: "bfloat16", 21: "int8", 22: "int16",
    23: "int32", 24: "int64", 25: "int4", 31: "uint8", 32: "uint16", 33: "uint32", 34: "uint64", 35: "uint4",
    36: "uint2", 37: "uint8", 38: "uint6", 39: "uint3", 40: "float8e4m3fn", 41: "float8e5m2",
}  # fmt: skip
ONE_BIT = 37


@cache
def model_class() -> Any:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="coreml.proto", package="coreml", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for text in fields.split():
            key, number, kind = text.rstrip("*").replace("=", ":").split(":")
            label = kinds.LABEL_REPEATED if text.endswith("*") else kinds.LABEL_OPTIONAL
            field = message.field.add(name=key, number=int(number), label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".coreml.{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("coreml.Model"))
