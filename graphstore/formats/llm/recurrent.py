"""The layers whose cache does not grow: the gated delta rule and Mamba-2, each with a short convolution."""

from graphstore.formats.llm.parts import TOKENS, Parts
from graphstore.ops.delta_rule import DELTA_RULE, SHORT_CONVOLUTION
from graphstore.ops.state_space import SELECTIVE_SCAN


def gated_delta_net(parts: Parts, x: int) -> int:
    s = parts.settings
    heads = s.linear_num_value_heads
    key_width, value_width = s.linear_num_key_heads * s.linear_key_head_dim, heads * s.linear_value_head_dim

    def project_pair(fused: str, is_fused: bool, widths: dict[str, int]) -> tuple[int, ...]:
        if not parts.has(fused, "weight", is_fused):
            return tuple(parts.project(part, x, width) for part, width in widths.items())
        return parts.split(fused, parts.project(fused, x, sum(widths.values())), [*widths.values()])

    channels = 2 * key_width + value_width
    mixed, gate = project_pair("ssm_in", s.fuses_qkvz, {"ssm_qkv": channels, "attn_gate": value_width})
    strength, step = project_pair("ssm_ba", s.fuses_ba, {"ssm_beta": heads, "ssm_alpha": heads})
    operands = parts.split("ssm", parts.activate("ssm", _convolve(parts, mixed)), [key_width, key_width, value_width])
    decay = parts.same_shape("Mul", "ssm", [_step(parts, step), _per_head(parts, "ssm_a")], "decay")
    strength = parts.same_shape("Sigmoid", "ssm", [strength], "beta")
    state = parts.past("recurrent_state", ("batch", heads, s.linear_key_head_dim, s.linear_value_head_dim), "float32")
    inputs = [*operands, decay, strength, state]
    read = _with_state(parts, DELTA_RULE, "ssm", inputs, value_width, "recurrent_state")
    normed = parts.norm("ssm_norm", read, (s.linear_value_head_dim,))
    return parts.project("ssm_out", _gated(parts, normed, gate), s.hidden_size)


def mamba(parts: Parts, x: int) -> int:
    """It has the delta rule's sizes: its groups are key heads, and the size of its state is their width."""
    s = parts.settings
    heads, groups = s.linear_num_value_heads, s.linear_num_key_heads
    width, group_width = heads * s.linear_value_head_dim, groups * s.linear_key_head_dim
    widths = [width, width + 2 * group_width, heads]
    gate, mixed, step = parts.split("ssm_in", parts.project("ssm_in", x, sum(widths), s.use_bias), widths)
    mixed = _convolve(parts, mixed)
    if s.use_conv_bias:
        bias = parts.stored("ssm_conv1d", "bias", (widths[1],))
        mixed = parts.same_shape("Add", "ssm_conv1d", [mixed, bias], "add_bias")
    mixed = parts.same_shape("Swish", "ssm", [mixed], "act_fn")
    inputs = [*parts.split("ssm", mixed, [width, group_width, group_width]), _step(parts, step)]
    inputs += [_per_head(parts, "ssm_a"), _per_head(parts, "ssm_d")]
    shape = ("batch", heads, s.linear_value_head_dim, s.linear_key_head_dim)
    inputs.append(parts.past("recurrent_state", shape, "float32"))
    read = _with_state(parts, SELECTIVE_SCAN, "ssm", inputs, width, "recurrent_state", chunk_size=s.chunk_size)
    normed = parts.norm("ssm_norm", _gated(parts, read, gate), num_groups=groups)
    return parts.project("ssm_out", normed, s.hidden_size, s.use_bias)


def _convolve(parts: Parts, x: int) -> int:
    channels, kernel = parts.shape(x)[-1], parts.settings.linear_conv_kernel_dim
    # transformers keeps a whole kernel's inputs. llama.cpp keeps the ones that it needs, in float32.
    held, dtype = (kernel - 1, "float32") if parts.settings.has_compact_state else (kernel, None)
    filters = parts.stored("ssm_conv1d", "weight", (channels, 1, kernel))
    recent = parts.past("conv_state", ("batch", channels, held), dtype)
    return _with_state(parts, SHORT_CONVOLUTION, "ssm_conv1d", [x, filters, recent], channels, "conv_state")


def _with_state(
    parts: Parts, operator: str, part: str, inputs: list[int], width: int | str | None, kind: str, **values: int
) -> int:
    """The last of the inputs is the state before this step."""
    past = inputs[-1]
    shapes = [(*TOKENS, width), parts.shape(past)]
    result, present = parts.node(operator, part, [*inputs, parts.history], shapes, "", **values)
    parts.graph.tensors[present].dtype = parts.graph.tensors[past].dtype
    parts.present(kind, present)
    return result


def _per_head(parts: Parts, part: str) -> int:
    return parts.stored(part, "weight", (parts.settings.linear_num_value_heads,), ending="")


def _step(parts: Parts, x: int) -> int:
    bias = parts.stored("ssm_dt", "bias", parts.shape(x)[-1:], ending="_bias")
    return parts.same_shape("Softplus", "ssm", [parts.same_shape("Add", "ssm", [x, bias], "add_bias")], "step")


def _gated(parts: Parts, x: int, gate: int) -> int:
    return parts.same_shape("Mul", "ssm", [x, parts.same_shape("Swish", "ssm", [gate], "gate")], "gating")
