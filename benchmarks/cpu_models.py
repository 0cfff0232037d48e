"""python -m benchmarks.cpu_models FOLDER: varied ONNX models to time on this machine, each in float32 and in int8.

It needs torch, timm and onnxruntime. The weights are random, so nothing is downloaded.
"""

import logging
import sys
import warnings
from pathlib import Path

# One of each family, so that leaving a family out leaves out a model's float and int8 forms together.
CONVOLUTIONAL = """
    resnet18 resnext26ts vgg11 densenet121 mobilenetv2_100 mobilenetv3_large_100 efficientnet_b0 regnety_004
    ghostnet_100 dla34 ese_vovnet19b_dw hrnet_w18_small inception_v3 legacy_xception repvgg_a0 rexnet_100
    selecsls42 cs3darknet_m res2net50_48w_2s hgnetv2_b0 dpn68 fasternet_t0 starnet_s1
""".split()
TRANSFORMERS = """
    vit_tiny_patch16_224 convnext_atto mixer_s32_224 pit_ti_224 poolformer_s12 pvt_v2_b0 swin_tiny_patch4_window7_224
    levit_128s xcit_nano_12_p16_224 mobilevit_xxs edgenext_xx_small efficientformer_l1
""".split()


def export(name, path):
    import timm
    import torch

    model = timm.create_model(name, exportable=True).eval()
    for weight in model.parameters():  # or the exporter would merge the layers that start out equal
        weight.data += 0.01 * torch.randn_like(weight)
    image = torch.randn(1, *model.default_cfg["input_size"])
    torch.onnx.export(model, (image,), path, input_names=["image"], opset_version=18, dynamo=False)
    return image.numpy()


def quantize(name, path, image):
    """As ONNX Runtime's guide advises: statically for convolutional models, and dynamically for transformers."""
    from onnxruntime import quantization

    class OneImage(quantization.CalibrationDataReader):
        images = iter([{"image": image}])

        def get_next(self):
            return next(self.images, None)

    target = path.with_name(f"{name}.int8.onnx")
    if name in TRANSFORMERS:
        quantization.quantize_dynamic(path, target, op_types_to_quantize=["MatMul"])
    else:
        quantization.quantize_static(path, target, OneImage(), activation_type=quantization.QuantType.QUInt8)


def make(folder):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    folder.mkdir(parents=True, exist_ok=True)
    for name in CONVOLUTIONAL + TRANSFORMERS:
        if not (folder / f"{name}.int8.onnx").exists():
            quantize(name, path := folder / f"{name}.onnx", export(name, path))
    return folder


if __name__ == "__main__":
    make(Path(sys.argv[1]))
