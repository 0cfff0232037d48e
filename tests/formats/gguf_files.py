"""Small GGUF files, written by the `gguf` package."""

import numpy as np
import pytest

gguf = pytest.importorskip("gguf")
Type = gguf.GGMLQuantizationType
VOCAB, HIDDEN, INNER = 600, 256, 512


def llama_tensors(layers=2, **changes):
    """name -> (shape, type). A change of None removes one."""
    layer = {
        "attn_norm": ((HIDDEN,), Type.F32),
        "attn_q": ((HIDDEN, HIDDEN), Type.Q4_K),
        "attn_k": ((128, HIDDEN), Type.Q4_0),
        "attn_v": ((128, HIDDEN), Type.Q6_K),
        "attn_output": ((HIDDEN, HIDDEN), Type.IQ4_XS),
        "ffn_norm": ((HIDDEN,), Type.F32),
        "ffn_gate": ((INNER, HIDDEN), Type.Q2_K),
        "ffn_up": ((INNER, HIDDEN), Type.BF16),
        "ffn_down": ((HIDDEN, INNER), Type.Q5_1),
    } | changes
    tensors = {"token_embd.weight": ((VOCAB, HIDDEN), Type.Q8_0), "output_norm.weight": ((HIDDEN,), Type.F32)}
    for number in range(layers):
        tensors |= {
            f"blk.{number}.{n if n.endswith(('bias', 'scale', 'ssm_a')) else n + '.weight'}": t
            for n, t in layer.items()
            if t
        }
    return tensors


def write_gguf(path, tensors, architecture="llama", keys=None, **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    sizes = {"embedding_length": HIDDEN, "block_count": 2, "feed_forward_length": INNER}
    for key, size in (sizes | {"attention.head_count": 4, "attention.head_count_kv": 2} | (keys or {})).items():
        add = {list: writer.add_array, float: writer.add_float32}.get(type(size), writer.add_uint32)
        add(f"{architecture}.{key}", size)
    writer.add_token_list([f"t{number}" for number in range(VOCAB)])
    writer.add_token_scores([0.0] * VOCAB)
    for name, (shape, kind) in tensors.items():
        writer.add_tensor(name, np.zeros(gguf.quant_shape_to_byte_shape(shape, kind), np.uint8), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
