"""ATen's operators in the shared vocabulary. A new one is a word in one of these tables."""

import re
from string import ascii_letters
from typing import Any, NamedTuple

from graphstore.ir.graph import ELEMENTWISE_NODE, Tensor

_SAME_ORDER = {
    "MatMul": "matmul mm bmm mv dot vdot inner _int_mm linalg_matmul",
    "Einsum": "einsum tensordot",
    "Reshape": "view reshape _unsafe_view view_as reshape_as unflatten ravel view_as_real view_as_complex atleast_1d "
               "atleast_2d atleast_3d _reshape_alias",
    "Flatten": "flatten", "Squeeze": "squeeze", "Unsqueeze": "unsqueeze",
    "Identity": "alias detach contiguous lift_fresh positive resolve_conj resolve_neg item _local_scalar_dense "
                "requires_grad",
    "graphstore::Copy": "clone lift_fresh_copy _convert_weight_to_int4pack _convert_weight_to_int4pack_for_cpu",
    "graphstore::Overwrite": "copy fill zero",
    "Dropout": "dropout native_dropout feature_dropout alpha_dropout feature_alpha_dropout",
    "Transpose": "transpose permute t movedim moveaxis swapaxes swapdims numpy_T mT mH adjoint matrix_H",
    "Cast": "to _to_copy", "CastLike": "type_as",
    "Expand": "expand expand_as broadcast_to broadcast_tensors meshgrid",
    "Tile": "repeat tile repeat_interleave",
    "Concat": "cat concat concatenate stack hstack vstack dstack column_stack complex",
    "Split": "split split_with_sizes chunk unbind tensor_split unsafe_split unsafe_chunk hsplit vsplit dsplit",
    "Slice": "slice select narrow flip roll diagonal as_strided unfold im2col real imag rot90 channel_shuffle "
             "diag fft_fftshift fft_ifftshift",
    "Gather": "embedding index_select index _unsafe_index take", "GatherElements": "gather take_along_dim",
    "Compress": "masked_select",
    "ScatterND": "masked_scatter index_copy index_fill diag_embed fill_diagonal",
    "Pad": "pad constant_pad_nd slice_backward select_backward diagonal_backward "
           + " ".join(f"{k}_pad{n}d" for k in ("reflection", "replication") for n in "123"),
    "Trilu": "tril triu", "OneHot": "one_hot", "DepthToSpace": "pixel_shuffle", "SpaceToDepth": "pixel_unshuffle",
    "Col2Im": "col2im", "Shape": "sym_size sym_stride sym_storage_offset", "Size": "sym_numel",
    "Range": "arange linspace logspace fft_fftfreq fft_rfftfreq tril_indices triu_indices",
    "HannWindow": "hann_window", "HammingWindow": "hamming_window", "BlackmanWindow": "blackman_window",
    "graphstore::Fill": "zeros ones full empty empty_strided empty_permuted eye scalar_tensor zeros_like ones_like "
                        "full_like empty_like new_zeros new_ones new_full new_empty new_empty_strided",
    "RandomNormal": "randn normal", "RandomUniform": "rand randint randperm uniform exponential",
    "Bernoulli": "bernoulli",
    "RandomNormalLike": "randn_like", "RandomUniformLike": "rand_like randint_like", "Multinomial": "multinomial",
    "Softmax": "softmax _softmax _safe_softmax", "LogSoftmax": "log_softmax _log_softmax",
    "ReduceSum": "sum nansum count_nonzero", "ReduceMean": "mean nanmean", "ReduceProd": "prod",
    "ReduceMax": "max amax any choose_qparams", "ReduceMin": "min amin all", "ArgMax": "argmax", "ArgMin": "argmin",
    "ReduceL2": "norm linalg_vector_norm linalg_norm", "ReduceLogSumExp": "logsumexp",
    "graphstore::Variance": "var std var_mean std_mean", "LpNormalization": "_weight_norm",
    "CumSum": "cumsum", "CumProd": "cumprod", "LogCumSumExp": "logcumsumexp", "graphstore::CumMax": "cummax cummin",
    "TopK": "topk sort msort argsort kthvalue median nanmedian mode", "NonZero": "nonzero nonzero_static argwhere",
    "graphstore::SearchSorted": "searchsorted",
    "Unique": "unique _unique2 unique_dim unique_consecutive histc bincount",
    "MaxPool": " ".join(f"max_pool{n}d max_pool{n}d_with_indices" for n in "123"),
    "AveragePool": "avg_pool1d avg_pool2d avg_pool3d", "MaxUnpool": "max_unpool2d max_unpool3d",
    "GlobalAveragePool": " ".join(f"adaptive_avg_pool{n}d _adaptive_avg_pool{n}d" for n in "123"),
    "GlobalMaxPool": "adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d",
    "Resize": " ".join(f"upsample_nearest{n}d _upsample_nearest_exact{n}d" for n in "123")
              + " upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d"
              + " _upsample_bilinear2d_aa _upsample_bicubic2d_aa",
    "GridSample": "grid_sampler grid_sampler_2d grid_sampler_3d", "AffineGrid": "affine_grid_generator",
    "QuantizeLinear": "quantize_per_tensor quantize_per_channel quantize_per_token",
    "DequantizeLinear": "dequantize_per_tensor dequantize_per_channel dequantize_per_token",
    "SoftmaxCrossEntropyLoss": "cross_entropy_loss", "NegativeLogLikelihoodLoss": "nll_loss nll_loss_nd nll_loss2d "
    "nll_loss_forward nll_loss2d_forward",
    **{f"graphstore::{loss}Loss": names for loss, names in {
        "MSE": "mse_loss", "L1": "l1_loss", "Huber": "huber_loss smooth_l1_loss", "KLDiv": "kl_div",
        "BCE": "binary_cross_entropy", "BCEWithLogits": "binary_cross_entropy_with_logits",
        "PoissonNLL": "poisson_nll_loss", "SoftMargin": "soft_margin_loss", "HingeEmbedding": "hinge_embedding_loss",
        "MarginRanking": "margin_ranking_loss", "MultiMargin": "multi_margin_loss",
        "MultiLabelMargin": "multilabel_margin_loss multilabel_margin_loss_forward",
        "CosineEmbedding": "cosine_embedding_loss", "TripletMargin": "triplet_margin_loss", "CTC": "ctc_loss _ctc_loss",
    }.items()},
    "graphstore::CosineSimilarity": "cosine_similarity", "graphstore::PairwiseDistance": "pairwise_distance dist",
    "graphstore::CDist": "cdist _cdist_forward _euclidean_dist", "graphstore::PDist": "pdist _pdist_forward",
    "graphstore::FFT": "_fft_c2c _fft_r2c _fft_c2r " + " ".join(
        f"fft_{kind}fft{axes}" for kind in ("", "i", "r", "ir", "h", "ih") for axes in ("", "2", "n")
    ),
    "graphstore::STFT": "stft", "graphstore::ISTFT": "istft",
    "graphstore::TriangularSolve": "linalg_solve_triangular",
    "graphstore::PackedMatMul": "_weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu "
                                "_weight_int4pack_mm_with_scales_and_zeros _dyn_quant_matmul_4bit",
    "graphstore::ElementwiseGrad": " ".join(f"{name}_backward" for name in (
        "threshold gelu silu sigmoid tanh elu leaky_relu hardtanh hardsigmoid hardswish softplus mish logit glu "
        "log_sigmoid hardshrink softshrink native_dropout rrelu_with_noise _prelu_kernel"
    ).split()),
    "graphstore::SoftmaxGrad": "_softmax_backward_data _log_softmax_backward_data",
    "graphstore::NormalizationGrad": "native_layer_norm_backward native_batch_norm_backward batch_norm_backward "
        "native_group_norm_backward cudnn_batch_norm_backward _fused_rms_norm_backward",
    "graphstore::ScatterGrad": "embedding_dense_backward embedding_backward unfold_backward " + " ".join(
        f"max_pool{n}d_with_indices_backward adaptive_max_pool{n}d_backward {k}_pad{n}d_backward "
        f"upsample_nearest{n}d_backward _upsample_nearest_exact{n}d_backward" for n in "123"
        for k in ("reflection", "replication")
    ),
    "graphstore::EmbeddingBagGrad": "_embedding_bag_backward _embedding_bag_dense_backward",
    "graphstore::AveragePoolGrad": "avg_pool2d_backward avg_pool3d_backward",
    "graphstore::SpreadGrad": "_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward " + " ".join(
        f"{name}_backward" for name in (
            "mse_loss smooth_l1_loss huber_loss binary_cross_entropy soft_margin_loss multi_margin_loss nll_loss "
            "nll_loss2d multilabel_margin_loss"
        ).split()
    ),
    "graphstore::ResizeGrad": "upsample_linear1d_backward upsample_bilinear2d_backward upsample_trilinear3d_backward "
                              "upsample_bicubic2d_backward",
    "graphstore::ConvGrad": "convolution_backward",
    "Det": "det linalg_det", "com.microsoft::Inverse": "inverse linalg_inv linalg_inv_ex",
    "Add": "add", "Sub": "sub rsub subtract", "Mul": "mul multiply square outer kron", "Pow": "pow float_power",
    "Div": "div divide true_divide floor_divide floordiv truediv", "Mod": "remainder fmod mod",
    "Neg": "neg negative", "Sign": "sign sgn", "Where": "where masked_fill",
    "Equal": "eq", "Greater": "gt greater", "GreaterOrEqual": "ge greater_equal", "Less": "lt less",
    "LessOrEqual": "le less_equal",
    "And": "logical_and __and__ __iand__ and_", "Or": "logical_or __or__ __ior__ or_", "Xor": "logical_xor __xor__ xor",
    "Not": "logical_not", "BitwiseAnd": "bitwise_and", "BitwiseOr": "bitwise_or", "BitwiseXor": "bitwise_xor",
    "BitwiseNot": "bitwise_not", "BitShift": "bitwise_left_shift bitwise_right_shift __lshift__ __rshift__",
    "Max": "maximum fmax", "Min": "minimum fmin", "Clip": "clamp clip clamp_min clamp_max hardtanh relu6",
    "Swish": "silu", "LeakyRelu": "leaky_relu rrelu", "PRelu": "prelu _prelu_kernel", "SwiGLU": "glu",
    "ThresholdedRelu": "threshold", "Shrink": "hardshrink softshrink", "Affine": "addcmul addcdiv",
    **{name: name.lower() for name in (
        "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Expm1 Floor Gelu HardSigmoid "
        "HardSwish IsInf IsNaN Log Log1p Mish Reciprocal Relu Round Selu Sigmoid Sin Sinh Softplus Sqrt Tan "
        "Tanh"
    ).split()},
    ELEMENTWISE_NODE: "rsqrt ne atan2 erfc erfinv exp2 log2 log10 logit log_sigmoid logaddexp lerp trunc frac hypot "
                      "isfinite isneginf isposinf nan_to_num copysign lgamma digamma sinc xlogy angle polar deg2rad "
                      "rad2deg signbit heaviside ldexp conj diff isin sym_max sym_min sym_float sym_int sym_not "
                      "sym_sum sym_ite _sym_sqrt lshift rshift pos log_sigmoid_forward special_expm1 special_erf "
                      "special_expit special_log1p special_xlogy i0 _conj not_equal isclose",
}  # fmt: skip

_NORM = "input weight bias"
_BY_NAME = {
    ("Gemm", "input weight bias"): "linear",
    ("Gemm", "mat1 mat2 self"): "addmm",
    ("Gemm", "batch1 batch2 self"): "baddbmm",
    ("Gemm", "mat vec self"): "addmv",
    ("com.microsoft::GemmFloat8", "self mat2 bias scale_a scale_b"): "_scaled_mm",
    # The rows are already sorted by expert, so no operand tells how many experts a token takes.
    ("graphstore::GroupedMatMul", "self mat2 - bias offs"): "_grouped_mm",
    ("graphstore::GroupedMatMul", "input weight - - offs"): "grouped_mm_fallback",
    ("graphstore::Bilinear", "input1 input2 weight bias"): "bilinear",
    ("graphstore::Bilinear", "i1 i3 i2"): "_trilinear",
    ("graphstore::EmbeddingBag", "weight indices offsets per_sample_weights"): "embedding_bag _embedding_bag "
                                                                               "_embedding_bag_forward_only",
    ("graphstore::SearchSorted", "boundaries self"): "bucketize",
    ("graphstore::AttentionGrad", "grad_out query key value attn_mask out logsumexp"):
        "_scaled_dot_product_flash_attention_for_cpu_backward _scaled_dot_product_flash_attention_backward",
    ("graphstore::AttentionGrad", "grad_out query key value attn_bias out logsumexp"):
        "_scaled_dot_product_cudnn_attention_backward",
    ("graphstore::AttentionGrad", "grad_out_ query key value attn_bias out logsumexp"):
        "_scaled_dot_product_efficient_attention_backward",
    ("ScatterND", "self - src"): "slice_scatter select_scatter diagonal_scatter as_strided_scatter",
    ("Conv", "input weight bias"): "conv1d conv2d conv3d convolution _convolution",
    ("ConvTranspose", "input weight bias"): "conv_transpose1d conv_transpose2d conv_transpose3d",
    ("Attention", "query key value attn_mask"): "scaled_dot_product_attention "
                                                "_scaled_dot_product_flash_attention_for_cpu",
    ("Attention", "query key value attn_bias"): "_scaled_dot_product_flash_attention "
        "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention",
    ("LayerNormalization", _NORM): "layer_norm native_layer_norm",
    ("RMSNormalization", _NORM): "rms_norm _fused_rms_norm",
    ("GroupNormalization", _NORM): "group_norm native_group_norm",
    ("InstanceNormalization", _NORM): "instance_norm",
    ("BatchNormalization", _NORM + " running_mean running_var"): "batch_norm native_batch_norm cudnn_batch_norm "
        "_native_batch_norm_legit _native_batch_norm_legit_no_training _native_batch_norm_legit_functional "
        "_batch_norm_with_update _batch_norm_with_update_functional _batch_norm_no_update",
    ("ScatterElements", "self index src"): "scatter scatter_add scatter_reduce",
    ("ScatterElements", "self index source"): "index_add",
    ("ScatterND", "self - values indices"): "index_put _unsafe_index_put",
}  # fmt: skip


class Translation(NamedTuple):
    costed_as: str
    # The argument for each input slot. With none, the tensors keep their order.
    slots: tuple[str, ...] = ()


TRANSLATIONS = {name: Translation(costed_as) for costed_as, names in _SAME_ORDER.items() for name in names.split()} | {
    name: Translation(costed_as, tuple(slots.split()))
    for (costed_as, slots), names in _BY_NAME.items()
    for name in names.split()
}


# What an operator's name says, and the shared one takes as attributes.
_IMPLIED: dict[str, dict[str, Any]] = {"linear": {"transB": 1}, "relu6": {"min": 0.0, "max": 6.0}}


def translation_of(name: str) -> Translation | None:
    """An in-place operator, or the copying form of a view, costs what the plain one does. arcsin is asin."""
    spellings = (name, name.removesuffix("_"), name.removesuffix("_copy"), name.replace("arc", "a", 1))
    return next((TRANSLATIONS[spelling] for spelling in spellings if spelling in TRANSLATIONS), None)


def adapt(name: str, costed_as: str, values: dict[str, Any], inputs: list[Tensor], output: Tensor | None) -> str:
    """Changes `values`, and returns the operator to cost the node as, which its arguments may decide.

    Raises LookupError or ValueError for an overload with other arguments.
    """
    ranks = [len(tensor.declared_shape or ()) for tensor in inputs]
    values |= _IMPLIED.get(name.removesuffix("_"), {})
    _describe_window(name, costed_as, values, ranks)
    _describe_mode(name, costed_as, values)
    if costed_as == "Transpose":
        values["perm"] = _permutation(name, values, ranks[0])
    elif costed_as == "graphstore::FFT":
        values |= _transformed_axes(name, values, ranks[0])
    elif name == "tensordot":
        values["equation"] = _tensordot(values, ranks[0], ranks[1])
    elif name == "_trilinear" and values["sumdim"] != [2, 3]:
        raise ValueError("not the product that bilinear is lowered to")
    return _operator_for(name, costed_as, values, inputs, output)


def _describe_window(name: str, costed_as: str, values: dict[str, Any], ranks: list[int]) -> None:
    if costed_as in ("Conv", "ConvTranspose"):
        for ours, theirs in (("strides", "stride"), ("dilations", "dilation")):
            values[ours] = _per_axis(values.pop(theirs, [1]), ranks[1] - 2)
        values["group"] = values.pop("groups", 1)
    elif costed_as in ("MaxPool", "AveragePool", "graphstore::AveragePoolGrad"):
        axes = int(re.findall(r"\d", name)[0])
        values["kernel_shape"] = _per_axis(values.pop("kernel_size"), axes)
        # With no stride, a pool steps by a whole window.
        values["strides"] = _per_axis(values.get("stride") or values["kernel_shape"], axes)


def _describe_mode(name: str, costed_as: str, values: dict[str, Any]) -> None:
    if costed_as in ("Resize", "graphstore::ResizeGrad"):
        values["mode"] = next(mode for mode in ("nearest", "linear", "cubic") if mode in name)
    elif costed_as == "GridSample":
        values["mode"] = ("linear", "nearest", "cubic")[_integers(values["interpolation_mode"])[0]]
    elif costed_as == "BatchNormalization":
        values["training_mode"] = int(bool(values.pop("training", "with_update" in name)))
    elif costed_as.startswith("Scatter") and ("add" in name or values.get("accumulate") or values.get("reduce")):
        values["reduction"] = values.get("reduce", "add")
    elif costed_as.endswith("Loss"):
        values["reduction"] = ("none", "mean", "sum")[_integers(values.get("reduction", 1))[0]]


def _operator_for(
    name: str, costed_as: str, values: dict[str, Any], inputs: list[Tensor], output: Tensor | None
) -> str:
    if costed_as == "Conv" and values.get("transposed"):
        return "ConvTranspose"
    if costed_as.startswith("Global") and any(size != 1 for size in _listed(values["output_size"])):
        return "ReduceMean" if "avg" in name else "ReduceMax"
    if costed_as in ("ReduceMax", "ReduceMin") and len(inputs) == 2:
        return costed_as.removeprefix("Reduce")
    if costed_as in ("Cast", "CastLike") and output and inputs[0].dtype == output.dtype:
        return "Identity"
    if name == "where" and len(inputs) == 1 and output and output.dtype == "int64" and not values:
        return "NonZero"
    return costed_as


def _transformed_axes(name: str, values: dict[str, Any], rank: int) -> dict[str, Any]:
    lengths = _listed(values.get("s") or values.get("n") or [])
    count = 2 if name.endswith("2") else (len(lengths) or rank) if name.endswith("n") else 1
    found = {"axes": _listed(values.pop("dim", list(range(-count, 0))))}
    # A real signal's transform keeps half of its last axis.
    if re.search("_rfft|_ihfft|r2c", name) and values.get("onesided", True):
        found["halved_from"] = lengths[-1:]
    return found


def _per_axis(value: Any, axes: int) -> list[int]:
    sizes = _listed(value)
    return sizes * axes if len(sizes) == 1 else sizes


def _permutation(name: str, values: dict[str, Any], rank: int) -> list[int]:
    axes = list(range(rank))
    if "dims" in values:
        return [axes[axis] for axis in _integers(values.pop("dims"))]
    if "source" in values:
        sources, targets = ([axes[a] for a in _integers(values[key])] for key in ("source", "destination"))
        rest = [axis for axis in axes if axis not in sources]
        for target, source in sorted(zip(targets, sources)):
            rest.insert(target, source)
        return rest
    if name == "numpy_T" or rank < 2:
        return axes[::-1]
    first, second = _integers(list(values.values())) or (-2, -1)
    axes[first], axes[second] = axes[second], axes[first]
    return axes


def _listed(value: Any) -> list[int]:
    return value if isinstance(value, list) else [value]


def _integers(value: Any) -> list[int]:
    if not all(isinstance(item, int) for item in _listed(value)):
        raise ValueError("not whole numbers")
    return _listed(value)


def _tensordot(values: dict[str, Any], left_rank: int, right_rank: int) -> str:
    left, right = list(ascii_letters[:left_rank]), list(ascii_letters[left_rank : left_rank + right_rank])
    for ours, theirs in zip(_integers(values["dims_self"]), _integers(values["dims_other"])):
        right[theirs] = left[ours]
    kept = [letter for letter in left + right if (letter in left) != (letter in right)]
    return f"{''.join(left)},{''.join(right)}->{''.join(kept)}"
