"""Real PyTorch training steps, with the bytes that are live during them."""

import weakref
from contextlib import contextmanager

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

DECODER = {
    "hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": 3, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 32, "vocab_size": 1000, "tie_word_embeddings": False,
}  # fmt: skip
# On a CPU, torch drops attention's probabilities by writing them out. A GPU's kernel does not, so that rate is 0.
CONFIGS = {
    "llama": DECODER | {"architectures": ["LlamaForCausalLM"]},
    "qwen3": DECODER | {"architectures": ["Qwen3ForCausalLM"]},
    "mixtral": DECODER | {"architectures": ["MixtralForCausalLM"], "num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt2": {
        "architectures": ["GPT2LMHeadModel"], "n_embd": 128, "n_layer": 3, "n_head": 4, "vocab_size": 1000,
        "attn_pdrop": 0.0,
    },
    "bert": {
        "architectures": ["BertForMaskedLM"], "hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 3,
        "num_attention_heads": 4, "vocab_size": 1000, "attention_probs_dropout_prob": 0.0,
    },
}  # fmt: skip


class LiveBytes(TorchDispatchMode):
    """Follows each storage that an operator returns until it is freed."""

    def __init__(self, held):
        super().__init__()
        self.sizes, self.now, self.peak = {}, 0, 0
        for tensor in held:
            self.follow(tensor)

    def follow(self, tensor):
        storage = tensor.untyped_storage()
        if id(storage) not in self.sizes:
            self.sizes[id(storage)] = storage.nbytes()
            self.now += storage.nbytes()
            self.peak = max(self.peak, self.now)
            weakref.finalize(storage, self.free, id(storage))

    def free(self, key):
        self.now -= self.sizes.pop(key)

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        result = function(*arguments, **named or {})
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor):
                self.follow(leaf)
        return result


def build(config, checkpoint=False, lora=None, targets="all-linear"):
    settings = transformers.AutoConfig.for_model(**config | {"use_cache": False})
    model = getattr(transformers, config["architectures"][0])(settings).to(getattr(torch, config["dtype"])).train()
    if checkpoint:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=lora, target_modules=targets))
    return model


def peak_of_step(model, **inputs):
    """With the weights, the inputs and the gradients."""
    with LiveBytes([*model.parameters(), *model.buffers(), *inputs.values()]) as live:
        model(**inputs).loss.backward()
    return live.peak


@contextmanager
def fake_ranks(count):
    """The first rank of a group whose collectives do nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=count)
    try:
        yield torch.distributed.init_device_mesh("cpu", (count,))
    finally:
        torch.distributed.destroy_process_group()


class Collectives(TorchDispatchMode):
    """Lists each collective with the bytes of its largest operand."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # it comes back as operators on the local tensors
        result = function(*arguments, **named or {})
        for op in ("AllReduce", "AllGather", "ReduceScatter"):
            if "c10d" in function.namespace and op.lower() in function.name().replace("_", ""):
                self.found.append(
                    (op, max(t.nbytes for t in tree_leaves((arguments, result)) if isinstance(t, torch.Tensor)))
                )
        return result
