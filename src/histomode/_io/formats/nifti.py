"""NIfTI-1 and NIfTI-2, as a single file or as a .hdr and .img pair."""

import contextlib
import math
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
lazy import gzip

import numpy as np
lazy import imagecodecs
lazy import nibabel
lazy from nibabel.arrayproxy import ArrayProxy

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._core.image import Image
from histomode._core.notes import Note
from histomode._io.directories import read_head
from histomode._io.error_translation import MAX_DEFLATE_RATIO, make_corrupt_file_error
from histomode._io.file_format import FileFormat
from histomode._io.header import Header, get_affine_columns

_GEOMETRY_FIELDS = (
    *("pixdim", "xyzt_units", "toffset", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)
_GZIP_SIGNATURE = b"\x1f\x8b"
_GZIP_HEADER = _GZIP_SIGNATURE + b"\x08\0\0\0\0\0\x04\xff"  # Deflate, with no name and no time.
_HEADER_SIZES = {size.to_bytes(4, order): size for size in (348, 540) for order in ("little", "big")}
_MM_PER_UNIT_CODE = {1: 1000.0, 2: 1.0, 3: 0.001}
_FILE_AXES = "XYZTC"
# NIfTI stores X first. `write_nifti` records any other axis order in `descrip`, and the reader restores it.
_AXES_PREFIX = b"histomode axes "


def decompress_head(head: bytes, length: int) -> bytes:
    """Return `head`, or the first `length` bytes of its content if it is the start of a gzip file."""
    if head.startswith(_GZIP_SIGNATURE):
        with contextlib.suppress(zlib.error):
            return zlib.decompressobj(wbits=31).decompress(head, length)
    return head


def _matches_file(path: Path, head: bytes) -> bool:
    head = decompress_head(head, 4)
    return head[:4] in _HEADER_SIZES or (path.suffix.lower() == ".img" and len(_list_files(path)) == 2)


def _list_files(path: Path) -> list[Path]:
    """Return the .hdr and .img files if `path` is one of such a pair, and otherwise ``[path]``."""
    match_case = str.upper if path.suffix.isupper() else str.lower
    pair = [path.with_suffix(match_case(suffix)) for suffix in (".hdr", ".img")]
    return pair if path in pair and all(file.is_file() for file in pair) else [path]


@contextlib.contextmanager
def open_headers(path: Path) -> Iterator[list[Header]]:
    paths = _list_files(path)
    with open_stream(paths[0]) as file:
        block = file.read(4)
        block += file.read(_HEADER_SIZES.get(block, 348) - 4)
    if _HEADER_SIZES.get(block[:4]) == 540:
        fields: Any = nibabel.Nifti2Header(block)
    elif block[344:347] in (b"n+1", b"ni1"):
        fields = nibabel.Nifti1Header(block)
    else:
        fields = nibabel.Nifti1Header.from_header(nibabel.Spm2AnalyzeHeader(block))
        fields["scl_slope"], fields["scl_inter"] = nibabel.Spm2AnalyzeHeader(block).get_slope_inter()
    if len(paths) == 1:
        if block[4:7] != b"n+2" and block[344:347] != b"n+1":
            raise InputError("file is a header without voxels; put its .img file in the same directory")
        fields["vox_offset"] = fields["vox_offset"] or fields.single_vox_offset
    raw_pixdim = type(fields)(block, check=False)["pixdim"]  # The checked header has 1 in place of 0.
    with open_stream(paths[-1]) as file:
        yield [_build_header(fields, file, paths[-1].stat().st_size, raw_pixdim)]


def open_stream(path: Path) -> Any:
    return gzip.open(path) if read_head(path).startswith(_GZIP_SIGNATURE) else path.open("rb")


def read_voxels(voxels: Any, file: Any, file_bytes: int, *, is_scaled: bool = False) -> Array:
    """Load nibabel's proxy `voxels` from `file`, which has `file_bytes` on disk, and verify any checksum."""
    is_compressed = isinstance(file, gzip.GzipFile)
    expected_bytes = voxels.offset + math.prod(map(int, voxels.shape)) * voxels.dtype.itemsize
    if expected_bytes > file_bytes * (MAX_DEFLATE_RATIO if is_compressed else 1):
        raise make_corrupt_file_error(f"header specifies {expected_bytes} bytes, file has {file_bytes}")
    data = np.asarray(voxels) if is_scaled else voxels.get_unscaled()
    while is_compressed and file.read(1 << 20):  # gzip verifies the checksum only at the end.
        pass
    return data


def _build_header(fields: Any, file: Any, file_bytes: int, raw_pixdim: Array) -> Header:
    voxels = ArrayProxy(file, fields, mmap=False)
    if math.prod(voxels.shape[5:]) > 1 or len(voxels.shape) < 2:
        raise InputError(f"shape is {voxels.shape}; an image must have 2 to 5 dimensions")
    sizes = dict(zip(_FILE_AXES, (*voxels.shape, 1, 1, 1), strict=False))
    sample_count = len(voxels.dtype.names or "")
    is_scaled = (voxels.slope, voxels.inter) != (1, 0) and not sample_count
    dtype = np.uint8 if sample_count else np.result_type(voxels.dtype, np.float64 if is_scaled else bool)
    description = bytes(fields["descrip"].item())
    order = description.removeprefix(_AXES_PREFIX).decode() if description.startswith(_AXES_PREFIX) else ""
    axes = "".join(axis for axis in dict.fromkeys(order + _FILE_AXES) if axis in sizes)

    def load_pixels() -> Array:
        data = read_voxels(voxels, file, file_bytes, is_scaled=is_scaled)
        data = data.reshape(tuple(sizes.values()), order="F").transpose([_FILE_AXES.index(a) for a in axes])
        return data[..., None].view(np.uint8) if sample_count else data

    affine, spacing_mm, spacing_source, notes = _parse_geometry(fields, raw_pixdim)
    if is_scaled:
        text = f"The header's scaling was applied: stored value × {voxels.slope:g} + {voxels.inter:g}."
        notes.append(Note("values_rescaled", text))
    return Header(
        format="NIfTI",
        stored_shape=(*(sizes[axis] for axis in axes), sample_count or 1),
        stored_axes=axes + "S",
        dtype=np.dtype(dtype),
        load_pixels=load_pixels,
        has_alpha=sample_count == 4,
        axis_spacing_um=dict(zip("XYZ", spacing_mm * 1000, strict=True)),
        spacing_source=spacing_source,
        affine_xyz=affine,
        nifti_geometry={name: fields[name].tolist() for name in (*_GEOMETRY_FIELDS, "sizeof_hdr")}
        | {"pixdim": [float(fields["pixdim"][0]), *raw_pixdim[1:].tolist()], "dimensions": len(voxels.shape)},
        notes=tuple(notes),
    )


def _parse_geometry(fields: Any, raw_pixdim: Array) -> tuple[Array | None, Array, str, list[Note]]:
    """Return the affine in mm, the XYZ spacing in mm, the source of the spacing, and notes."""
    unit_code = int(fields["xyzt_units"]) & 7
    mm_per_unit = _MM_PER_UNIT_CODE.get(unit_code, 1.0)
    unit_scale = np.diag([mm_per_unit] * 3 + [1.0])
    affine = unit_scale @ fields.get_best_affine()
    column_norms_mm = np.hypot.reduce(affine[:3, :3])
    # The conversion via str keeps a float32 0.958 from becoming 0.9580000042.
    spacing_mm = np.array([abs(float(str(size))) for size in raw_pixdim[1:4]]) * mm_per_unit
    source, notes = "NIfTI pixdim", []
    # The codes ascend from scanner (1) over aligned (2) to the standard spaces.
    is_qform_native = 0 < fields["qform_code"] < fields["sform_code"]
    if not np.isfinite(affine).all() or not column_norms_mm[:2].all():
        affine = np.diag([*fields["pixdim"][1:4] * mm_per_unit, 1.0])
        notes.append(Note("invalid_affine", "The header's affine is invalid; only pixdim was used."))
    elif is_qform_native and spacing_mm.all() and not np.allclose(spacing_mm, column_norms_mm, rtol=1e-3):
        affine = unit_scale @ fields.get_qform()
        text = "The header's sform scales the image to another space; sizes come from the qform."
        notes.append(Note("sform_ignored", text))
    elif fields["sform_code"] and not np.allclose(spacing_mm, column_norms_mm, rtol=0.01):
        spacing_mm, source = column_norms_mm, "NIfTI sform"
        text = "The header's pixdim and sform disagree about the voxel size; the sform was used."
        notes.append(Note("voxel_size_conflict", text))
    if unit_code not in _MM_PER_UNIT_CODE:
        source += ", with no unit, taken as mm"
    return affine if fields["sform_code"] or spacing_mm[:2].all() else None, spacing_mm, source, notes


def write_nifti(path: Path, image: Image) -> None:
    """Write gzipped NIfTI with a new header that has the image's geometry, and no free text or scaling."""
    data, axes = image.data, image.axes
    if "S" in axes:
        data = np.ascontiguousarray(data).view([(name, np.uint8) for name in "RGB"])[..., 0]
        axes = axes.removesuffix("S")
    file_axes = _FILE_AXES[: max(3, *(_FILE_AXES.index(axis) + 1 for axis in axes))]
    padded_axes = "".join(dict.fromkeys(axes + file_axes))
    data = data.reshape(data.shape + (1,) * (len(padded_axes) - len(axes)))
    data = data.transpose([padded_axes.index(axis) for axis in file_axes])
    geometry = image.nifti_geometry
    if geometry and geometry["dimensions"] == 2 and "Z" not in axes and data.ndim == 3:
        data = data[..., 0]
    needs_nifti2 = max(data.shape) >= 2**15 or (geometry and geometry["sizeof_hdr"] == 540)
    volume: Any = (nibabel.Nifti2Image if needs_nifti2 else nibabel.Nifti1Image)(data, None, dtype=data.dtype)
    fields = volume.header
    if geometry:
        for name in _GEOMETRY_FIELDS:
            fields[name] = geometry[name]
    elif image.affine is not None:
        affine = image.affine[:, np.argsort(get_affine_columns(axes))]
        fields.set_qform(_remove_shear(affine), "scanner")
        fields.set_sform(affine, "scanner")
        fields.set_xyzt_units("mm")
    if [axis for axis in file_axes if axis in axes] != list(axes):
        fields["descrip"] = _AXES_PREFIX + axes.encode()
    # zlib-ng is four times faster than zlib here. Its stream becomes gzip by replacing the header and the checksum.
    with path.open("wb") as file:
        contents = volume.to_bytes()
        file.write(_GZIP_HEADER)
        file.write(memoryview(imagecodecs.zlibng_encode(contents, level=1))[2:-4])
        file.write(struct.pack("<II", imagecodecs.zlibng_crc32(contents), len(contents) % 2**32))


def _remove_shear(affine: Array) -> Array:
    """Turn the slice axis onto the slice normal, as ITK does when it reads a gantry-tilted DICOM series.

    A qform cannot represent shear, and ITK opens a file with a sheared sform only if it has a qform.
    """
    x, y, z = affine[:3, :3].T
    normal = np.cross(x, y)
    unsheared = affine.copy()
    unsheared[:3, 2] = normal * np.copysign(np.linalg.norm(z) / np.linalg.norm(normal), normal @ z)
    return unsheared


FORMAT = FileFormat(
    name="NIfTI",
    suffixes=(".nii", ".nii.gz", ".img"),
    matches_file=_matches_file,
    open_headers=open_headers,
    list_files=_list_files,
    multi_file_markers=(".hdr", ".img"),
)
