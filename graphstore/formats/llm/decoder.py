"""A whole decoder, from token ids to logits, with the dimensions batch, seq and past."""

from graphstore.formats.llm.attention import attention
from graphstore.formats.llm.parts import Parts
from graphstore.formats.llm.recurrent import gated_delta_net, mamba


def build_decoder(parts: Parts) -> None:
    s = parts.settings
    table, x = parts.look_up("token_embd", "input_ids", s.vocab_size)
    if s.scales_embeddings:
        x = parts.same_shape("Mul", "token_embd", [x], "scale")
    if s.learns_positions:
        _, positions = parts.look_up("position_embd", "position_ids", s.max_position_embeddings)
        x = parts.same_shape("Add", "", [x, positions], "add_positions")
    x = parts.drop("", x, s.embd_pdrop)
    for layer in parts.layers():
        x = _layer(parts, x, layer)
    x = parts.norm("output_norm", x)
    if s.head == "language":
        tied = table if s.tie_word_embeddings else None
        x = parts.project("output", x, s.vocab_size, weight=tied, is_projection=False)
        for op_type in ("Div", "Tanh", "Mul") if s.final_logit_softcapping else ():
            x = parts.same_shape(op_type, "output", [x], f"softcap_{op_type.lower()}")
        if s.has_multipliers:
            x = parts.same_shape("Div", "output", [x], "scale")
    elif s.head == "sequence":
        x = parts.project("cls.output", x, s.num_labels, is_projection=False)
    parts.output(x, "last_hidden_state" if s.head == "none" else "logits")
    parts.graph.outputs.insert(0, parts.graph.outputs.pop())


def _layer(parts: Parts, x: int, layer: int) -> int:
    s = parts.settings

    def add(stream: int, result: int, post_norm: str, block: str) -> int:
        if s.has_post_norms:
            result = parts.norm(post_norm, result)
        if s.has_multipliers:
            result = parts.same_shape("Mul", "", [result], f"scale_{block}")
        result = parts.drop("", result, s.resid_pdrop, f"dropout_{block}")
        return parts.same_shape("Add", "", [stream, result], f"add_{block}")

    normed = x
    if s.has_mixer:
        normed = parts.norm("attn_norm", x) if s.has_pre_norms else x
        x = add(x, _mixer(parts, normed, layer), "post_attention_norm", "attention")
    if not s.has_feed_forward:
        return x
    if not s.use_parallel_residual:
        normed = parts.norm("ffn_norm", x) if s.has_pre_norms else x
    fed = _experts(parts, normed) if s.has_experts(layer) else feed_forward(parts, normed, s.intermediate_size)
    return add(x, fed, "post_ffw_norm", "mlp")


def _mixer(parts: Parts, x: int, layer: int) -> int:
    s = parts.settings
    if s.is_state_space:
        return mamba(parts, x)
    return gated_delta_net(parts, x) if s.is_recurrent(layer) else attention(parts, x, s.window_of(layer))


def feed_forward(parts: Parts, x: int, width: int, suffix: str = "") -> int:
    s, module = parts.settings, f"ffn{suffix}"
    if s.fuses_gate:
        gate, up = parts.split(module, parts.project("ffn_up", x, 2 * width, s.mlp_bias), [width, width])
    elif s.is_gated:
        gate, up = (parts.project(f"ffn_{name}{suffix}", x, width, s.mlp_bias) for name in ("gate", "up"))
    else:
        gate = up = parts.project(f"ffn_up{suffix}", x, width, s.mlp_bias)
    inner = parts.activate(module, gate)
    if s.is_gated:
        inner = parts.same_shape("Mul", module, [inner, up], "gating")
    return parts.project(f"ffn_down{suffix}", inner, s.hidden_size, s.mlp_bias)


def _experts(parts: Parts, x: int) -> int:
    s = parts.settings
    count = s.num_local_experts
    scores = parts.project("ffn_gate_inp", x, count, s.has_expert_biases, is_projection=False)
    if parts.has("exp_probs_b", "bias", s.has_router_bias):
        correction = parts.stored("exp_probs_b", "bias", (count,), role="buffer", ending="")
        scores = parts.same_shape("Add", "ffn_gate_inp", [scores, correction], "correction")
    if s.moe_latent_size:
        latent = parts.project("ffn_latent_down", x, s.moe_latent_size, s.mlp_bias)
        routed = parts.project("ffn_latent_up", _routed(parts, latent, scores), s.hidden_size, s.mlp_bias)
    else:
        routed = _routed(parts, x, scores)
    stated_width = s.shared_expert_intermediate_size or s.moe_shared_expert_intermediate_size
    if not (shared_width := stated_width or s.n_shared_experts * s.moe_intermediate_size):
        return routed
    shared = feed_forward(parts, x, shared_width, "_shexp")
    if s.shared_expert_intermediate_size:
        gate = parts.project("ffn_gate_inp_shexp", x, 1, is_projection=False)
        gate = parts.same_shape("Sigmoid", "ffn", [gate], "shared_gate")
        shared = parts.same_shape("Mul", "ffn", [shared, gate], "gate_shared")
    return parts.same_shape("Add", "ffn", [routed, shared], "add_shared")


def _routed(parts: Parts, x: int, scores: int) -> int:
    s = parts.settings
    count, hidden, width = s.num_local_experts, s.moe_latent_size or s.hidden_size, s.moe_intermediate_size
    inward = 2 * width if s.is_gated else width
    inputs: list[int | None] = [x, scores]
    for part, outputs, depth in (("ffn_gate_up_exps", inward, hidden), ("ffn_down_exps", hidden, width)):
        shape = (count, depth, outputs) if s.transposes_experts else (count, outputs, depth)
        inputs.append(parts.stored(part, "weight", shape, is_projection=True, ending=""))
        inputs.append(parts.stored(part, "bias", (count, outputs), ending="_bias") if s.has_expert_biases else None)
    inputs = inputs if s.has_expert_biases else inputs[:-1]
    values = {"k": s.num_experts_per_tok}
    if s.transposes_experts:
        values["transposed"] = 1
    return parts.node("com.microsoft::MoE", "experts", inputs, [parts.shape(x)], "", **values)[0]
