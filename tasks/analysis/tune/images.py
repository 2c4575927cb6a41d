"""AIPP settings for the image inputs of a model."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from ....data.tables.graph import Binding
from .settings import ConfigFile, Dimension, Setting

_MIN_IMAGE_SIZE = 16
_MIN_DISTINCT_PIXEL_VALUES = 32  # fewer could match a normalization by chance
_MAX_PIXEL_ERROR = 0.01
_YUV_TO_RGB_FIELDS = {  # full-range BT.601, as in JPEG
    "csc_switch": "true",
    **{
        f"matrix_r{row}c{column}": value
        for row, values in enumerate(((256, 0, 359), (256, -88, -183), (256, 454, 0)))
        for column, value in enumerate(values)
    },
    **{f"input_bias_{index}": value for index, value in enumerate((0, 128, 128))},
}


class Normalization(NamedTuple):
    """The model's input is (pixel - mean) / deviation, by channel."""

    means: tuple[float, ...]
    deviations: tuple[float, ...]

    def restore_pixels(self, images: np.ndarray) -> np.ndarray:
        """Return the NHWC pixel values of the NCHW `images`, before rounding."""
        count = images.shape[1]
        return images.transpose(0, 2, 3, 1) * np.array(self.deviations[:count]) + self.means[:count]


_IMAGENET = Normalization((123.675, 116.28, 103.53), (58.395, 57.12, 57.375))
_COMMON_NORMALIZATIONS = (
    *(Normalization((mean,) * 3, (scale,) * 3) for mean, scale in ((0, 1), (0, 255), (127.5, 127.5))),
    Normalization((127.5,) * 3, (128,) * 3),
    _IMAGENET,
    Normalization(_IMAGENET.means[::-1], _IMAGENET.deviations[::-1]),
    Normalization((122.770938, 116.746013, 104.093736), (68.500533, 66.632158, 70.323163)),  # CLIP
    Normalization((103.939, 116.779, 123.68), (1, 1, 1)),  # Caffe
)


def find_normalization(images: np.ndarray) -> Normalization | None:
    """Return the common normalization that produces `images` from 8-bit pixels, if exactly one does."""
    if not np.isfinite(images).all():
        return None
    matches = []
    for normalization in _COMMON_NORMALIZATIONS:
        rounded = (pixels := normalization.restore_pixels(images)).round()
        is_exact = np.abs(pixels - rounded.clip(0, 255)).max() < _MAX_PIXEL_ERROR
        if is_exact and len(np.unique(rounded)) >= _MIN_DISTINCT_PIXEL_VALUES:
            matches.append(normalization)
    return matches[0] if len(matches) == 1 else None


def is_image_input(binding: Binding) -> bool:
    shape = binding.shape
    is_image = len(shape) == 4 and shape[1] in (1, 3) and min(shape[2:]) >= _MIN_IMAGE_SIZE
    return is_image and binding.dtype in ("float32", "float16")


def _format_block(
    index: int, binding: Binding, normalization: Normalization | None, is_yuv: bool, has_static_size: bool
) -> str:
    _, channel_count, height, width = binding.shape
    input_format = "YUV400_U8" if channel_count == 1 else "YUV420SP_U8" if is_yuv else "RGB888_U8"
    fields: dict[str, object] = {
        "aipp_mode": "static",
        "related_input_rank": index,
        "input_format": input_format,
    }
    if has_static_size:
        fields |= {"src_image_size_w": width, "src_image_size_h": height}
    if input_format == "YUV420SP_U8":
        fields |= _YUV_TO_RGB_FIELDS
    means, deviations = normalization or _IMAGENET
    fields |= {f"min_chn_{channel}": means[channel] for channel in range(channel_count)}
    fields |= {
        f"var_reci_chn_{channel}": f"{1 / deviations[channel]:.9f}" for channel in range(channel_count)
    }
    comment = (
        "# These are ImageNet's values. Set min_chn to your mean, and var_reci_chn to 1 / your deviation.\n"
    )
    lines = "".join(f"  {name}: {value}\n" for name, value in fields.items())
    return f"{'' if normalization else comment}aipp_op {{\n{lines}}}\n"


def _convert_to_pixels(
    normalizations: Mapping[str, Normalization], name: str, array: np.ndarray
) -> np.ndarray:
    if name not in normalizations:
        return array
    return normalizations[name].restore_pixels(array).round().clip(0, 255).astype(np.uint8, order="C")


def iterate_aipp_settings(
    images: Mapping[int, Binding], sample: Mapping[str, np.ndarray], has_static_size: bool
) -> Iterator[Setting]:
    """`images` is keyed by input index. `sample` has the data of each input by name, or is empty.

    A configuration is complete only if `sample` reveals the normalization.
    """
    normalizations = {
        binding.name: normalization
        for binding in images.values()
        if binding.name in sample and (normalization := find_normalization(sample[binding.name]))
    }
    is_known = len(normalizations) == len(images)
    names = ", ".join(repr(binding.name) for binding in images.values())
    supports_yuv = all(
        binding.shape[1] == 3 and not binding.shape[2] % 2 and not binding.shape[3] % 2
        for binding in images.values()
    )
    for is_yuv in (False, True) if supports_yuv else (False,):
        text = "".join(
            _format_block(index, binding, normalizations.get(binding.name), is_yuv, has_static_size)
            for index, binding in images.items()
        )
        file = ConfigFile("aipp_nv12.cfg" if is_yuv else "aipp.cfg", text)
        layout = "NV12 images" if is_yuv else "uint8 NHWC pixels in the model's channel order"
        changes = {
            "interface": f"Pass {names} as {layout}, without normalization.",
            "numerics": "AIPP normalizes in float16"
            + (", and NV12 subsamples the colors." if is_yuv else "."),
        }
        prerequisites = [] if is_known else [f"Set your mean and standard deviation in {file.name}."]
        if is_yuv:
            prerequisites.append(f"{file.name} converts JPEG's YUV to RGB; check that the model takes RGB.")
        if prerequisites:
            changes["prerequisite"] = " ".join(prerequisites)
        yield Setting(
            Dimension.INPUT,
            "AIPP from NV12" if is_yuv else "AIPP",
            {"insert_op_conf": file},
            "AIPP reads 8-bit pixels and writes the layout of the convolution directly.",
            changes,
            affects_values=True,
            convert_input=None if prerequisites else partial(_convert_to_pixels, normalizations),
        )
