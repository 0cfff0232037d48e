"""Configs of decoders for the tests of serving."""

import json

GIB = 2**30
TINY = {
    "model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 256,
    "num_attention_heads": 8, "num_key_value_heads": 2, "dtype": "bfloat16", "max_position_embeddings": 10**9,
}  # fmt: skip
LLAMA_8B = TINY | {
    "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": False,
}  # fmt: skip
# Keys and values of 8 heads of 128 in 32 layers, in 2 bytes each.
LLAMA_8B_TOKEN_BYTES = 2 * 8 * 128 * 32 * 2
MIXTRAL = TINY | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}


def add(store, config, name="llm"):
    path = store.path.with_name(f"{name}.json")
    path.write_text(json.dumps(config))
    store.ingest(path, dims={"seq": 1}, jobs=1)


def only(result):
    (row,) = result.to_dicts()
    return row
