"""Detectors, a segmenter and a text reader, on scikit-image's photographs."""

import re
from pathlib import Path
from typing import Any
from urllib.error import URLError

import numpy as np
from PIL import Image
from skimage import data

from .case import Array, Case, from_wheel, largest_error, made_once


def planes(picture: Array, height: int = 0, width: int = 0) -> Array:
    """Three planes from 0 to 1, stretched if a size is given."""
    image = Image.fromarray(picture).convert("RGB")
    pixels = np.asarray(image.resize((width, height)) if height else image, "f")
    return np.ascontiguousarray(pixels.transpose(2, 0, 1) / 255)


# ---- torchvision's detectors ----


def seed_detector(name: str) -> Any:
    """Random weights, scaled so that scores spread out and boxes stay near their anchors, as trained ones do."""
    import torch
    import torchvision
    from catalogue.network import condition, settle_batch_norms

    torch.manual_seed(0)
    model = torchvision.models.get_model(name, weights_backbone=None)
    condition(model)
    picture = [torch.from_numpy(planes(data.astronaut()))]
    settle_batch_norms(model, lambda: model.backbone(model.transform(picture)[0].tensors))

    def standardise(layer: Any, mean: float, spread: float) -> None:
        def hook(_layer: Any, _inputs: Any, output: Any) -> Any:
            handle.remove()
            others = [axis for axis in range(output.ndim) if axis != 1]
            gain = spread / (output - output.mean(others, keepdim=True)).std()
            layer.weight *= gain
            layer.bias.copy_((layer.bias - output.mean(others)) * gain + mean)
            return layer(*_inputs)

        handle = layer.register_forward_hook(hook)

    spreads = {"cls_logits": (-7, 1), "cls_score": (0, 1.5), "bbox_pred": (0, 0.2), "bbox_reg": (0, 0.2)}
    for path, layer in model.named_modules():
        if (role := path.rpartition(".")[2]) in spreads:
            standardise(layer, *spreads[role])
    with torch.no_grad():
        model(picture)
    return model


def pasted_frames(boxes: Array) -> Array:
    """The whole pixels that Mask R-CNN stretches each mask over. The least rounding can move an edge by one."""
    centres, halves = (boxes[:, 2:] + boxes[:, :2]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2 * np.float32(30 / 28)
    return np.trunc(np.concatenate([centres - halves, centres + halves], axis=1))


def detections_error(got: list[Array], wanted: list[Array]) -> float:
    """Boxes, labels, scores and any masks. Near-equal scores may swap, so each is held against the nearest box."""
    if got[0].shape != wanted[0].shape or not len(wanted[0]):
        return np.inf
    distances = np.linalg.norm(wanted[0][:, None] - got[0], axis=2) + np.where(wanted[1][:, None] == got[1], 0, 1e9)
    nearest = distances.argmin(axis=1)
    got = [array[nearest] for array in got]
    if len(got) > 3:
        alike = (pasted_frames(got[0]) == pasted_frames(wanted[0])).all(axis=1)
        if alike.mean() < 0.9:
            return np.inf
        got[3], wanted = got[3][alike], [*wanted[:3], wanted[3][alike]]
    return largest_error(got, wanted)


def detector(folder: Path, name: str, outputs: list[str]) -> Case:
    import torch
    import torchvision
    from catalogue import Network, export

    feeds = [{"image": planes(picture)} for picture in (data.coffee(), data.astronaut())]
    try:
        trained, note = torchvision.models.get_model(name, weights="DEFAULT", progress=False), ""
    except URLError:
        trained, note = None, "seeded weights"

    def write(path: Path) -> None:
        model = trained or seed_detector(name)

        def call(image: Any) -> tuple[Any, ...]:
            found = model([image])[0]
            return tuple(found[output] for output in outputs)

        sample, axes = {"image": torch.from_numpy(feeds[0]["image"])}, {"image": {1: "height", 2: "width"}}
        export(Network(model, call, [sample], axes), path, output_names=outputs)

    path = made_once(folder / f"{name}{'' if trained else '_seeded'}.onnx", write)
    return Case(path, feeds, detections_error, note=note)


def mask_rcnn(folder: Path) -> Case:
    return detector(folder, "maskrcnn_resnet50_fpn", ["boxes", "labels", "scores", "masks"])


def retinanet(folder: Path) -> Case:
    return detector(folder, "retinanet_resnet50_fpn", ["boxes", "labels", "scores"])


# ---- Segment Anything ----

# From the names that transformers gives the weights to those of the authors' package.
SAM_NAMES = {
    r"(head|mlps\.\d)\.layers\.0": r"\1.layers.1",
    "proj_in": "layers.0",
    "proj_out": "layers.2",
    "upscale_conv1": "output_upscaling.0",
    "upscale_layer_norm": "output_upscaling.1",
    "upscale_conv2": "output_upscaling.3",
    r"mask_embed\.conv1": "mask_downscaling.0",
    r"mask_embed\.layer_norm1": "mask_downscaling.1",
    r"mask_embed\.conv2": "mask_downscaling.3",
    r"mask_embed\.layer_norm2": "mask_downscaling.4",
    r"mask_embed\.conv3": "mask_downscaling.6",
    "layer_norm": "norm",
    r"\.point_embed\.": ".point_embeddings.",
    r"^shared_image_embedding\..*": "prompt_encoder.pe_layer.positional_encoding_gaussian_matrix",
}


def sam_decoder(folder: Path) -> Case:
    """As the authors' export script writes it, on the embedding that the encoder gives a photograph."""
    import torch
    from catalogue import Network, export
    from segment_anything import sam_model_registry
    from segment_anything.utils.onnx import SamOnnxModel
    from transformers import SamModel

    published = SamModel.from_pretrained("facebook/sam-vit-base").eval()
    sam = sam_model_registry["vit_b"]().eval()

    def embed(path: Path) -> None:
        pixels = sam.preprocess(torch.from_numpy(planes(data.astronaut(), 1024, 1024)) * 255)
        with torch.no_grad():
            np.save(path, published.get_image_embeddings(pixels[None]).numpy())

    embedding = np.load(made_once(folder / "sam_embedding.npy", embed))
    prompts = [
        ([[440, 240], [0, 0]], [1, -1], [512, 512]),
        ([[400, 600], [800, 300], [700, 900], [40, 30], [760, 1020]], [1, 0, 0, 2, 3], [900, 1200]),
    ]
    feeds = [
        {
            "image_embeddings": embedding,
            "point_coords": np.array([points], "f"),
            "point_labels": np.array([labels], "f"),
            "mask_input": np.zeros((1, 1, 256, 256), "f"),
            "has_mask_input": np.zeros(1, "f"),
            "orig_im_size": np.array(size, "f"),
        }
        for points, labels, size in prompts
    ]

    def write(path: Path) -> None:
        weights = {}
        for name, weight in published.state_dict().items():
            for old, new in SAM_NAMES.items():
                name = re.sub(old, new, name)
            weights[name] = weight
        missing = sam.load_state_dict(weights, strict=False).missing_keys
        if unset := [name for name in missing if not name.startswith("image_encoder.")]:
            raise KeyError(f"the published weights lack {unset}")
        model = SamOnnxModel(sam, return_single_mask=False)
        sample = {name: torch.from_numpy(array) for name, array in feeds[1].items()}
        axes = {"point_coords": {1: "num_points"}, "point_labels": {1: "num_points"}}
        export(Network(model, model, [sample], axes), path, output_names=["masks", "iou_predictions", "low_res_masks"])

    return Case(made_once(folder / "sam_decoder.onnx", write), feeds)


# ---- RapidOCR ----


def rapidocr(folder: Path, name: str, *batches: list[Array]) -> Case:
    model = from_wheel(folder, "rapidocr-onnxruntime==1.4.4", f"rapidocr_onnxruntime/models/{name}_infer.onnx")
    return Case(model, [{"x": np.stack(batch) * 2 - 1} for batch in batches])


def text_lines(count: int, width: int) -> list[Array]:
    return [planes(data.page()[top : top + 20], 48, width) for top in range(46, 46 + 18 * count, 18)]


def rapidocr_detector(folder: Path) -> Case:
    return rapidocr(folder, "ch_PP-OCRv4_det", [planes(data.page(), 384, 768)], [planes(data.page(), 736, 1472)])


def rapidocr_classifier(folder: Path) -> Case:
    return rapidocr(folder, "ch_ppocr_mobile_v2.0_cls", text_lines(1, 192), text_lines(4, 320))


def rapidocr_recogniser(folder: Path) -> Case:
    return rapidocr(folder, "ch_PP-OCRv4_rec", text_lines(1, 640), text_lines(4, 920))
