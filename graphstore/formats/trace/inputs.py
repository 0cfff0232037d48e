"""The usual inputs of each kind of model: text, images, audio, and their combinations."""

import inspect
from typing import Any, NamedTuple

import torch

from graphstore.errors import ModelError
from graphstore.formats.trace.model import setting

_IMAGE_SIDE = 224
# One second at 16 kHz, as samples and as frames of a spectrogram.
_SAMPLES, _FRAMES = 16_000, 100
_CHOICES = 2
MEDIA = ("pixel_values", "input_values", "input_features")


class Input(NamedTuple):
    dtype: Any
    # A size, or a dimension's name.
    axes: tuple[int | str, ...]


class Inputs(NamedTuple):
    tensors: dict[str, Input]
    # The sizes that the config gives, or that are usual for its kind.
    defaults: dict[str, int]


def parameters_of(model: Any) -> list[str]:
    return list(inspect.signature(model.forward).parameters)


def usual_inputs(model: Any) -> list[Inputs]:
    """What to try, in order. A model that reads text may run without its other inputs."""
    accepted, main = parameters_of(model), model.main_input_name
    has_decoder = "decoder_input_ids" in accepted and getattr(model.config, "is_encoder_decoder", False)
    length = "encoder_seq" if has_decoder else "seq"
    text = {"decoder_input_ids": Input(torch.int64, ("batch", "seq"))} if has_decoder else {}
    if main in MEDIA and main in accepted and (has_decoder or "input_ids" not in accepted):
        medium = _medium(model, main, length)
        return [medium._replace(tensors=medium.tensors | text)]
    if "input_ids" not in accepted:
        if found := next((name for name in MEDIA if name in accepted), None):
            return [_medium(model, found, length)]
        raise ModelError(
            f"{type(model).__name__} takes {main!r}, which is not text, images or audio. "
            "Give it example inputs with Store.ingest_torch"
        )
    choices = (_CHOICES,) if type(model).__name__.endswith("MultipleChoice") else ()
    books = setting(model.config, "num_codebooks") if type(model).__name__.startswith("Musicgen") else None
    text = {"input_ids": Input(torch.int64, (f"{books}*batch" if books else "batch", *choices, length))} | text
    if "pixel_values" not in accepted:
        return [Inputs(text, {})]
    image = _medium(model, "pixel_values", length)
    is_optional = inspect.signature(model.forward).parameters["pixel_values"].default is None
    with_image = image._replace(tensors=text | image.tensors)
    return [with_image, Inputs(text, {})] if is_optional else [with_image]


def _medium(model: Any, name: str, length: str) -> Inputs:
    config, defaults = model.config, {}
    bins = setting(config, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "feature_size")
    axes: tuple[int | str, ...]
    if name == "pixel_values":
        vision = getattr(config, "vision_config", None) or config
        side = setting(vision, "image_size", "img_size") or _IMAGE_SIDE
        defaults = dict(zip(("height", "width"), side if isinstance(side, list | tuple) else (side, side)))
        frames = setting(vision, "num_frames")
        axes = (*([frames] if frames else []), setting(vision, "num_channels", "in_channels") or 3, "height", "width")
    elif name == "input_values" and bins and (frames := setting(config, "max_length")):
        axes = (frames, bins)
    elif name == "input_values":
        channels = setting(config, "audio_channels")
        axes, defaults = (*([channels] if channels else []), length), {length: _SAMPLES}
    elif setting(config, "num_mel_bins") and (positions := setting(config, "max_source_positions")):
        # Whisper's window, before a convolution of stride 2.
        axes = (bins, 2 * positions)
    else:
        axes, defaults = (length, bins or setting(config, "hidden_size")), {length: _FRAMES}
    if "encoder_seq" in defaults:
        # Audio is far longer than its text, so the two do not share `seq`.
        axes, defaults = tuple("frames" if axis == length else axis for axis in axes), {"frames": defaults[length]}
    return Inputs({name: Input(model.dtype, ("batch", *axes))}, defaults)
