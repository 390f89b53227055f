"""Segmentation, restoration, generation, features and classifiers."""

import importlib

import torch

from tests.wild.registry import Wild, model, models, picture, with_statistics


def on_pictures(net, *shape, floor=1.0):
    return Wild(
        with_statistics(net, torch.cat([picture(*shape) for _ in range(4)]), floor=floor),
        lambda: (picture(*shape),),
    )


@models("smp", unet="Unet", fpn="FPN", deeplabv3plus="DeepLabV3Plus", segformer="Segformer")
def segmenter(name):
    import segmentation_models_pytorch as smp

    encoder = "mit_b0" if name == "Segformer" else "mobilenet_v2"
    return on_pictures(getattr(smp, name)(encoder, encoder_weights=None, classes=3), 1, 3, 64, 64)


@models("torchvision", lraspp="lraspp_mobilenet_v3_large")
def torchvision_segmenter(name):
    from torchvision.models import segmentation

    return on_pictures(getattr(segmentation, name)(weights_backbone=None), 1, 3, 64, 64)


@model("torchvision")
def raft():
    from torchvision.models.optical_flow import raft_small

    return Wild(raft_small().eval(), lambda: (picture(1, 3, 128, 128), picture(1, 3, 128, 128), 2))


@models(
    "timm",
    mobilevit="mobilevit_xxs",
    edgenext="edgenext_xx_small",
    ghostnet="ghostnetv2_100",
    levit="levit_conv_128s",
)
def classifier(name):
    import timm

    options = {"img_size": 64} if "levit" in name else {}
    return on_pictures(timm.create_model(name, num_classes=10, **options), 1, 3, 64, 64, floor=0.05)


@models(
    "monai",
    unet=("UNet", (3, 1, 2, (4, 8, 16), (2, 2)), {"num_res_units": 1}),
    segresnet=("SegResNet", (), {"blocks_down": (1, 1), "blocks_up": (1,)}),
    attention_unet=("AttentionUnet", (3, 1, 2, (4, 8), (2,)), {}),
)
def volume_segmenter(name, args, options):
    from monai.networks import nets

    net = getattr(nets, name)(*args, **options)
    return Wild(net.eval(), lambda: (torch.randn(1, 1, 16, 16, 16),))


@models(
    "spandrel",
    esrgan=("ESRGAN", {"num_filters": 8, "num_blocks": 1, "scale": 2}),
    swinir=("SwinIR", {"img_size": 14, "embed_dim": 12, "depths": [2], "num_heads": [2]}),
    nafnet=("NAFNet", {"width": 8, "enc_blk_nums": [1], "dec_blk_nums": [1]}),
    span=("SPAN", {"num_in_ch": 3, "num_out_ch": 3, "feature_channels": 8}),
)
def restorer(name, options):
    architecture = getattr(importlib.import_module(f"spandrel.architectures.{name}"), name)
    return Wild(architecture(**options).eval(), lambda: (picture(1, 3, 20, 24),))


@models(
    "kornia",
    canny=("filters", "Canny", {"hysteresis": False}),
    harris=("feature", "CornerHarris", {"k": 0.04}),
    lab=("color", "RgbToLab", {}),
    hardnet=("feature", "HardNet", {"pretrained": False}),
    sift=("feature", "SIFTDescriptor", {"patch_size": 32}),
)
def operator(part, name, options):
    net = getattr(importlib.import_module(f"kornia.{part}"), name)(**options)
    return Wild(net.eval(), lambda: (picture(1, 1 if part == "feature" else 3, 32, 32),))


@models(
    "vit_pytorch", simple=("simple_vit", "SimpleViT"), cait=("cait", "CaiT"), pit=("pit", "PiT")
)
def transformer(module, name):
    options = {"image_size": 32, "patch_size": 8, "num_classes": 5, "dim": 16, "mlp_dim": 16}
    options |= {"heads": 2, "depth": (1, 1) if name == "PiT" else 1}
    options |= {"cls_depth": 1, "layer_dropout": 0.0} if name == "CaiT" else {}
    net = getattr(importlib.import_module(f"vit_pytorch.{module}"), name)(**options)
    for key, weight in net.named_parameters():
        if key in ("cls_token", "pos_embedding"):
            weight.data *= 0.02  # They start large enough to drown the picture.
    return Wild(net.eval(), lambda: (picture(1, 3, 32, 32),))


@model("diffusers")
def unet():
    from diffusers import UNet2DConditionModel

    net = UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=8,
        attention_head_dim=2,
    )
    return Wild(
        net.eval(), lambda: (torch.randn(1, 4, 8, 8), torch.randint(1000, ()), torch.randn(1, 5, 8))
    )


@model("diffusers")
def sampling_autoencoder():
    from diffusers import AutoencoderKL

    net = AutoencoderKL(block_out_channels=(8,), norm_num_groups=2)
    return Wild(net.eval(), lambda: (picture(1, 3, 16, 16), True))
