"""Conversion of napari's layers to the inputs of a job."""

import math
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self
from uuid import UUID

import numpy as np

import histomode as hm
from histomode._napari.views import Layout

SOURCE_KEY = "histomode_source"


@dataclass(frozen=True)
class SourceFile:
    """The file that a layer was read from, with a `signature` of the file and of the pixels in memory."""

    path: Path
    series: int | None
    signature: tuple[int, int, int]

    @classmethod
    def from_image(cls, image: hm.Image, path: Path, series: int | None) -> Self:
        status = path.stat()
        checksum = zlib.crc32(image.data.ravel("K")) if isinstance(image.data, np.ndarray) else 0
        return cls(path.absolute(), series, (status.st_size, status.st_mtime_ns, checksum))

    def matches(self, image: hm.Image) -> bool:
        """Return whether neither the file nor `image` has changed since it was read."""
        return self.path.exists() and self.from_image(image, self.path, self.series) == self


@dataclass(frozen=True, eq=False)
class LayerSource:
    """The `image`, with all its channels, of which a layer's full-resolution `data` is a view."""

    name: str
    image_id: UUID
    image: hm.Image
    layout: Layout
    data: Any
    file: SourceFile | None

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # Duplicating a layer copies its metadata, and an open file cannot be copied.


@dataclass(frozen=True, eq=False)
class LayerInput:
    """A snapshot of an image layer, for use off the UI thread.

    Attributes
    ----------
    image : Image
        With the layer's current spacing. Its data may be read on demand.
    transform : dict
        The layer arguments that align another layer with this one.
    source : LayerSource or None
        None unless the layer has the data that this plugin gave it.
    """

    name: str
    image: hm.Image
    layout: Layout
    transform: dict[str, Any]
    source: LayerSource | None

    @classmethod
    def from_layer(cls, layer: Any, axes: str = "") -> Self:
        """Take the snapshot. `axes` names the axes of a layer that has no source."""
        transform = {
            name: getattr(layer, name) for name in ("scale", "translate", "rotate", "shear", "units", "axis_labels")
        } | {"affine": layer.affine.affine_matrix}
        if source := get_source(layer):
            image, layout = source.image, source.layout
        else:
            axes = (axes or guess_axes(layer)).upper().removesuffix("S") + "S" * layer.rgb
            image = hm.Image(get_full_resolution(layer), axes)
            layout = Layout(axes, repeats={"C": image.sizes["C"]} if "C" in axes else {})
        sizes_um = dict(zip(layout.axes, map(_convert_to_um, layer.scale, layer.units, strict=True), strict=False))
        spacing_um = tuple(sizes_um[axis] for axis in image.spatial_axes)
        if spacing_um != (image.spacing_um or (None,) * len(spacing_um)):
            image = replace(image, spacing_um=spacing_um if any(spacing_um) else None, spacing_source="given")
        return cls(source.name if source else layer.name, image, layout, transform, source)

    def add_channels(self, others: dict[str, Any]) -> Self:
        """Append the pixels of `others`, by layer name, as channels of this single-channel image."""
        for name, data in others.items():
            if data.shape != self.image.data.shape:
                raise hm.InputError(
                    f"the layer {name!r} has the shape {data.shape}, but {self.name!r} has "
                    f"{self.image.data.shape}; channels must have the same shape"
                )
        channels = {self.name: self.image.data} | others
        data = np.stack([np.asarray(plane) for plane in channels.values()])
        image = replace(self.image, data=data, axes="C" + self.image.axes, channel_names=tuple(channels))
        return replace(self, image=image, source=None)

    def make_job_arguments(self, options: dict[str, Any]) -> dict[str, Any]:
        """Return `options` with the `image` argument of a job.

        That is the file if it still has the layer's pixels, so that a slide is processed in tiles and a saved
        result records its input.
        """
        if (source := self.source) and source.file and source.file.matches(source.image):
            arguments = {"image": source.file.path, "series": source.file.series}
            if self.image.spacing_um == source.image.spacing_um:
                return arguments | options
            if not isinstance(self.image.data, np.ndarray) and (size_um := self._get_rescaled_pixel_size()):
                return arguments | {"pixel_size_um": size_um} | options
        return options | {"image": self.load_image()}

    def load_image(self, size_limit_gb: float = 4.0) -> hm.Image:
        """Return the image with its pixels in memory."""
        data = self.image.data
        size_gb = math.prod(data.shape) * data.dtype.itemsize / 1e9
        if not isinstance(data, np.ndarray) and size_gb > size_limit_gb:
            raise hm.InputError(
                f"loading the layer needs {size_gb:.3g} GB, over the limit of {size_limit_gb:g} GB; crop it, "
                "or open its file with the histomode reader and run a job that processes files in tiles"
            )
        data = np.asarray(data)
        if self.image.sizes.get("S") == 4:
            return replace(self.image, data=data[..., :3], mask=data[..., 3] > 0)
        return replace(self.image, data=data)

    def _get_rescaled_pixel_size(self) -> float | None:
        """Return the pixel size if ``pixel_size_um`` alone turns the file's spacing into the layer's."""
        size_um = (self.image.spacing_um or (None,))[-1]
        assert self.source
        is_equal = self.source.image.with_pixel_size(size_um).spacing_um == self.image.spacing_um
        return size_um if is_equal else None


def get_full_resolution(layer: Any) -> Any:
    return layer.data[0] if layer.multiscale else layer.data


def get_source(layer: Any) -> LayerSource | None:
    """Return the source of `layer`, unless its data has been replaced."""
    source = layer.metadata.get(SOURCE_KEY)
    return source if source and source.data is get_full_resolution(layer) else None


def guess_axes(layer: Any) -> str:
    """Return the layer's axis labels if they name histomode's axes, and otherwise the last of TCZYX."""
    initials = "".join(label[:1] for label in layer.axis_labels).upper()
    if len(set(initials) & set("TCZYX")) == layer.ndim:
        return initials
    return ("TZYX" if layer.ndim < 5 else "TCZYX")[-layer.ndim :]


def get_channel_names(image: hm.Image) -> list[str]:
    """Return the names by which a job selects the channels along C. No pixel is read."""
    if "C" not in image.axes:
        return []
    return list(hm.Image(np.empty(image.sizes["C"]), "C", channel_names=image.channel_names).channels())


def _convert_to_um(scale: float, unit: Any) -> float | None:
    """A scale without a unit of length is not a pixel size."""
    size = abs(float(scale)) * unit
    return float(f"{size.m_as('micrometer'):.9g}") if size.check("[length]") else None
