"""Regions of interest from QuPath: which are included, which are excluded, and what they contain."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import shapely
import shapely.affinity

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._core.image import Image
from histomode._core.notes import Note
from histomode._core.options import RegionOptions, format_option_name
from histomode._io.geojson import Feature, read_geojson

HOT_SPOT_CLASS = "Hot spot"

_EXCLUDING_WORD = re.compile(r"exclu(d|sion)\w*|excl|ignor\w*|art[ei]fa[ck]t\w*")
_WORD_BOUNDARY = re.compile(r"[\W\d_]+|(?<=[a-z])(?=[A-Z])")
# In QuPath a class that ends in * is ignored. This built-in one marks an area to analyse, not an artefact.
_REGION_CLASS = "Region*"
_DETECTION_CLASSES = (("Vessel",), ("Nucleus",), ("Positive",), ("Negative",))
_UNCLASSIFIED = "Unclassified"


@dataclass(frozen=True)
class Region:
    """One annotation, in the image's pixels. `frame` is None if it applies to every time point."""

    name: str
    geometry: Any
    is_excluded: bool
    frame: int | None = None


@dataclass(frozen=True, eq=False)
class Roi:
    """The regions of one image whose height and width are `shape`."""

    regions: tuple[Region, ...]
    shape: tuple[int, int]
    frame_count: int = 1

    @property
    def names(self) -> list[str]:
        """The included classes, in the order of the file."""
        return list(dict.fromkeys(region.name for region in self.regions if not region.is_excluded))

    @property
    def notes(self) -> list[Note]:
        """A note on the time points that no included region applies to."""
        frames = {region.frame for region in self.regions if not region.is_excluded}
        skipped = [str(n) for n in range(self.frame_count) if frames and not frames & {n, None}]
        text = f"No region is drawn in frames {', '.join(skipped)} (from 0), so nothing is counted there."
        return [Note("frames_without_region", text)] if skipped else []

    def get_included(self, frame: int | None = None, name: str | None = None) -> Any:
        """Return the area that is counted in `frame`, or in any frame, in the class `name`, or in any class."""
        if frame is None and any(region.frame is not None for region in self.regions):
            return shapely.union_all([self.get_included(index, name) for index in range(self.frame_count)])
        regions = [region for region in self.regions if region.frame in (None, frame)]
        included = self._bounds
        if self.names:
            included &= shapely.union_all([r.geometry for r in regions if not r.is_excluded and name in (None, r.name)])
        return included - shapely.union_all([region.geometry for region in regions if region.is_excluded])

    def get_excluded(self, frame: int | None = None, name: str | None = None) -> Any:
        """Return the rest of the image, outside `get_included`."""
        return self._bounds - self.get_included(frame, name)

    def contains(self, objects: Array, name: str | None = None) -> Array:
        """Return which rows of `objects` have their centre in `get_included` of their frame."""
        is_per_frame = any(region.frame is not None for region in self.regions)
        is_inside = np.zeros(len(objects), bool)
        for frame in range(self.frame_count) if is_per_frame else (None,):
            rows = slice(None) if frame is None else objects["frame"] == frame
            shapely.prepare(included := self.get_included(frame, name))
            # The offset assigns a centre on the border between two regions to exactly one of them.
            x, y = (objects[column][rows] + 0.5 + 1e-6 for column in ("x_px", "y_px"))
            is_inside[rows] = shapely.contains_xy(included, x, y + 1e-7)
        return is_inside

    def classify_objects(self, objects: Array) -> Array:
        """Return the class of each row of `objects`: the one of least area, where classes overlap."""
        names = sorted(self.names, key=lambda name: self.get_included(name=name).area)
        conditions = [self.contains(objects, name) for name in names]
        return np.select(conditions, names, "") if names else np.full(len(objects), "")

    def describe(self) -> str:
        """List the included and the excluded classes, each with its number of annotations."""

        def list_classes(is_excluded: bool) -> str:
            counts = Counter(region.name for region in self.regions if region.is_excluded == is_excluded)
            return ", ".join(f"{name} ({count})" for name, count in counts.items())

        return f"included {list_classes(False) or 'the whole image'}; excluded {list_classes(True) or 'none'}"

    def to_json(self) -> dict[str, Any]:
        """Return the exact regions as JSON values."""
        regions = [vars(region) | {"geometry": region.geometry.wkb_hex} for region in self.regions]
        return {"regions": regions, "shape": self.shape, "frame_count": self.frame_count}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Build the regions from `to_json`'s output."""
        regions = (Region(**one | {"geometry": shapely.from_wkb(one["geometry"])}) for one in stored["regions"])
        return cls(tuple(regions), tuple(stored["shape"]), stored["frame_count"])

    @property
    def _bounds(self) -> Any:
        return shapely.box(0, 0, self.shape[1], self.shape[0])


def read_roi(options: RegionOptions, image: Image) -> Roi:
    """Read the file ``options.roi`` for `image`, whose pixels need not be loaded."""
    path, exclusions = Path(options.roi or ""), _parse_exclusions(options.roi_exclude)
    height, width = (size for axis, size in image.sizes.items() if axis in "YX")
    frame_count, (x, y) = image.sizes.get("T", 1), (0, 0) if options.uncropped else image.qupath_origin_px
    regions = [
        Region(
            _name_region(feature),
            shapely.affinity.translate(feature.geometry, x, y),
            _is_excluded(feature, exclusions),
            feature.t,
        )
        for feature in _read_annotations(path)
    ]
    if (last_frame := max(region.frame or 0 for region in regions)) >= frame_count:
        raise InputError(f"{path}: has a region in time point {last_frame}, but the image has {frame_count}")
    # QuPath writes no plane for frame 0. Beside regions of later frames that means frame 0, and otherwise all.
    per_frame_roles = {region.is_excluded for region in regions if region.frame}
    regions = [replace(r, frame=0) if r.frame is None and r.is_excluded in per_frame_roles else r for r in regions]
    roi = Roi(tuple(r if frame_count > 1 else replace(r, frame=None) for r in regions), (height, width), frame_count)
    # Excluded regions that all miss the image are another image's too.
    relevant = [region for region in regions if not (region.is_excluded and roi.names)]
    if not any((region.geometry & shapely.box(0, 0, width, height)).area for region in relevant):
        raise InputError(
            f"{path}: its regions lie outside the image of {width}×{height} pixels; "
            "export those of this image, in full-resolution pixels"
        )
    return roi


def require_known_exclusions(roi_exclude: str, roi_paths: Iterable[str | None]) -> None:
    """Raise InputError if a name in `roi_exclude` matches no region in any of `roi_paths`."""
    paths = set(filter(None, roi_paths))
    features: list[Feature] = []
    for path in sorted(paths):
        with contextlib.suppress(InputError):  # It fails its own rows.
            features += _read_annotations(Path(path))
    unknown = _parse_exclusions(roi_exclude).difference(*map(_list_aliases, features))
    if unknown and (features or not paths):
        known = ", ".join(sorted(set(map(_name_region, features))))
        raise InputError(
            f"{format_option_name('roi_exclude')} has {', '.join(map(repr, sorted(unknown)))}, which matches no "
            f"region; {f'the classes are {known}' if known else f'pass {format_option_name("roi")} too'}"
        )


def _read_annotations(path: Path) -> Sequence[Feature]:
    features = [f for f in read_geojson(path) if f.geometry.area > 0 and f.class_names != (HOT_SPOT_CLASS,)]
    # What was drawn in a missing core is skipped with it. An export need not keep the hierarchy.
    missing = shapely.union_all([feature.geometry for feature in features if feature.is_missing])
    features = [
        feature
        for feature in features
        if missing.is_empty or (feature.geometry & missing).area <= feature.geometry.area / 2
    ]
    # An export of all objects includes cells and our own detections, which are not regions.
    annotations = [feature for feature in features if feature.object_type in ("annotation", "tmaCore")]
    regions = annotations or [f for f in features if f.class_names not in _DETECTION_CLASSES]
    if not regions:
        raise InputError(f"{path}: it contains no polygon; draw regions in QuPath and export them as GeoJSON")
    return regions


def _name_region(feature: Feature) -> str:
    classification, name = ": ".join(feature.class_names), str(feature.name or "")
    return (name or classification if feature.object_type == "tmaCore" else classification or name) or _UNCLASSIFIED


def _parse_exclusions(roi_exclude: str | None) -> set[str]:
    return {_normalise_name(name) for name in (roi_exclude or "").split(",")} - {""}


def _normalise_name(name: str) -> str:
    return re.sub(r"\s*:\s*", ": ", name.strip().casefold()).removesuffix("*")


def _list_aliases(feature: Feature) -> set[str]:
    """Return the names by which `roi_exclude` can select `feature`."""
    names = (*feature.class_names, ": ".join(feature.class_names), str(feature.name or ""), _name_region(feature))
    return set(map(_normalise_name, names))


def _is_excluded(feature: Feature, exclusions: set[str]) -> bool:
    """The class decides, and the name only if there is no class."""
    names = feature.class_names or (str(feature.name or ""),)
    is_ignored_class = any(name.endswith("*") and name != _REGION_CLASS for name in feature.class_names[-1:])
    words = (word.casefold() for name in names for word in _WORD_BOUNDARY.split(name))
    return is_ignored_class or any(map(_EXCLUDING_WORD.fullmatch, words)) or bool(exclusions & _list_aliases(feature))
