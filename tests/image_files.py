"""Write small test files in each format, independently of histomode."""

import struct
from dataclasses import dataclass
from pathlib import Path

import imagecodecs
import nibabel
import numpy as np
import PIL.Image
import pydicom
import pytest
import tifffile
import zarr
from pydicom import uid
from pydicom.encaps import encapsulate

PATIENT_NAME = "Secret^Sam"


def make_noise(shape, dtype=np.uint16, seed=0):
    return np.random.default_rng(seed).integers(1, min(np.iinfo(dtype).max, 4000), shape).astype(dtype)


def make_sequence(**attributes):
    """Return a DICOM sequence with one item."""
    dataset = pydicom.Dataset()
    dataset.update(attributes)
    return [dataset]


def write_dicom(path, pixels, *, photometric="MONOCHROME2", syntax=None, encode=None, **attributes):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.Modality, dataset.PatientName = uid.MRImageStorage, "MR", PATIENT_NAME
    dataset.SOPInstanceUID, dataset.SeriesInstanceUID = uid.generate_uid(entropy_srcs=[path.name]), "1.2.3"
    dataset.set_pixel_data(pixels, photometric, pixels.itemsize * 8, generate_instance_uid=False)
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    if encode:
        frames = pixels if "NumberOfFrames" in dataset else [pixels]
        dataset.PixelData = encapsulate([bytes(encode(frame)) for frame in frames])
        dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OB", True
        dataset.file_meta.TransferSyntaxUID = syntax
    elif syntax:
        dataset.compress(syntax)
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_dicom_series(directory, volume, *, depths=None, prefix="", cosines=(1, 0, 0, 0, 1, 0), **attributes):
    """Write one file per slice. File names and instance numbers are not in position order."""
    directory.mkdir(exist_ok=True)
    normal = np.cross(cosines[:3], cosines[3:])
    for index, plane in enumerate(volume):
        depth = 2.5 * index if depths is None else depths[index]
        geometry = {
            "InstanceNumber": len(volume) - index,
            "ImageOrientationPatient": list(cosines),
            "ImagePositionPatient": np.round((-10, 20, 30) + normal * depth, 4).tolist(),
            "PixelSpacing": [0.5, 0.75],
        }
        write_dicom(directory / f"{prefix}IM{index * 7 % 11}", plane, **geometry | attributes)
    return directory


def write_nifti(path, data, affine=None, *, image_class=nibabel.Nifti1Image, **fields):
    volume = image_class(data, np.diag([0.5, 0.75, 2.5, 1]) if affine is None else affine)
    for name, value in {"descrip": PATIENT_NAME, **fields}.items():
        volume.header[name] = value
    volume.to_filename(path)
    return path


def write_zarr(path, data, axes, scale, *, version=3, channels=(), unit="micrometer"):
    group = zarr.open_group(path, mode="w", zarr_format=version)
    group.create_array("0", data=data)
    axis_records = [{"name": a, "type": "space", "unit": unit} if a in "zyx" else {"name": a} for a in axes]
    dataset = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": scale}]}
    metadata = {
        "multiscales": [{"axes": axis_records, "datasets": [dataset]}],
        "omero": {"channels": [{"label": name} for name in channels]},
    }
    group.attrs.update({"ome": metadata} if version == 3 else metadata)
    return path


def write_lif(path, data, *, outer_dimension=3):
    """Write uint16 `data` of shape (outer, 2, Y, X). `outer_dimension` is 3 for Z or 10 for tiles."""
    channels = "".join(
        f'<ChannelDescription DataType="0" ChannelTag="0" Resolution="16" LUTName="{name}" Min="0" Max="1" '
        f'Unit="" NameOfMeasuredQuantity="" IsLUTInverted="0" BitInc="0" BytesInc="{i * data.strides[1]}"/>'
        for i, name in enumerate(("Blue", "Green"))
    )
    dimensions = "".join(
        f'<DimensionDescription DimID="{number}" NumberOfElements="{data.shape[axis]}" Origin="0" Unit="m" '
        f'Length="{spacing * (data.shape[axis] - 1)}" BitInc="0" BytesInc="{data.strides[axis]}"/>'
        for number, axis, spacing in ((1, 3, 0.25e-6), (2, 2, 0.5e-6), (outer_dimension, 0, 2e-6))
    )
    xml = (
        '<LMSDataContainerHeader Version="2"><Element Name="project"><Children><Element Name="cells"><Data>'
        f"<Image><ImageDescription><Channels>{channels}</Channels><Dimensions>{dimensions}</Dimensions>"
        f'</ImageDescription></Image></Data><Memory Size="{data.nbytes}" MemoryBlockID="MemBlock_1"/>'
        "</Element></Children></Element></LMSDataContainerHeader>"
    )
    header = struct.pack("<IIBI", 0x70, 2 * len(xml) + 5, 0x2A, len(xml)) + xml.encode("utf-16-le")
    block = struct.pack("<IIBQBI", 0x70, 34, 0x2A, data.nbytes, 0x2A, 10) + "MemBlock_1".encode("utf-16-le")
    path.write_bytes(header + block + data.tobytes())
    return path


def write_czi(path, tiles, *, channel_names=(), spacing_um=None):
    """Write uncompressed subblocks. Each tile is (YX or RGB pixels, start index by dimension letter)."""

    def pack_segment(name, payload):
        return struct.pack("<16sqq", name, len(payload), len(payload)) + payload

    header_size = 32 + 512
    body, entries = b"", []
    for index, (pixels, start) in enumerate(tiles):
        sizes = {"X": pixels.shape[1], "Y": pixels.shape[0]}
        start = dict.fromkeys("XYZCT", 0) | {"M": index} | start
        pixel_type = pixels.itemsize - 1 + 3 * (pixels.ndim == 3)  # Gray8, Gray16, Bgr24 or Bgr48.
        entry = struct.pack("<2siq14xi", b"DV", pixel_type, header_size + len(body), len(start))
        for axis, offset in start.items():
            entry += struct.pack("<4siifi", axis.encode(), offset, sizes.get(axis, 1), 0, sizes.get(axis, 1))
        entries.append(entry)
        data = (pixels[..., ::-1] if pixels.ndim == 3 else pixels).tobytes()
        body += pack_segment(b"ZISRAWSUBBLOCK", struct.pack("<8xq240s", len(data), entry) + data)
    channels = "".join(f'<Channel Name="{name}"/>' for name in channel_names)
    distances = "".join(
        f'<Distance Id="{axis}"><Value>{size}e-6</Value></Distance>' for axis, size in (spacing_um or {}).items()
    )
    xml = (
        f"<ImageDocument><Metadata><Information><Image><Dimensions><Channels>{channels}</Channels>"
        f"</Dimensions></Image></Information><Scaling><Items>{distances}</Items></Scaling></Metadata>"
        "</ImageDocument>"
    ).encode()
    directory = pack_segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", len(entries)) + b"".join(entries))
    metadata = pack_segment(b"ZISRAWMETADATA", struct.pack("<i252x", len(xml)) + xml)
    directory_offset = header_size + len(body)
    header = struct.pack("<i48xqq444x", 1, directory_offset, directory_offset + len(directory))
    path.write_bytes(pack_segment(b"ZISRAWFILE", header) + body + directory + metadata)
    return path


def write_svs(path, pixels):
    description = f"Aperio Image Library v12\n64x48 (16x16) RAW|AppMag = 20|MPP = 0.5|Patient = {PATIENT_NAME}"
    tifffile.imwrite(path, pixels, tile=(16, 16), compression="lzw", description=description, metadata=None)


@dataclass(frozen=True)
class Sample:
    path: Path
    data: np.ndarray
    axes: str
    spacing_um: tuple | None = None
    channel_names: tuple = ()
    libraries: str = ""
    """The libraries that reading it may import."""


def make_sample(sample_format, directory):
    """Write a sample file whose name has a space, an accent and an upper-case suffix."""
    path = directory / f"rén al.{sample_format.partition(' ')[0].upper()}"
    rgb, stack = make_noise((48, 64, 3), np.uint8), make_noise((5, 2, 48, 64))
    volume, names = stack[:, 0].copy(), ("DAPI", "GFP")
    match sample_format:
        case "png":
            path.write_bytes(imagecodecs.png_encode(data := make_noise((48, 64, 3))))
            return Sample(path, data, "YXS", libraries="imagecodecs")
        case "jpg":
            path.write_bytes(stream := imagecodecs.jpeg_encode(rgb, level=90))
            return Sample(path, imagecodecs.jpeg_decode(stream), "YXS", libraries="PIL")
        case "bmp":
            path.write_bytes(imagecodecs.bmp_encode(rgb))
            return Sample(path, rgb, "YXS", libraries="PIL")
        case "tif plain":
            tifffile.imwrite(path, volume[0], byteorder=">", resolution=(4e4, 2e4), resolutionunit="centimeter")
            return Sample(path, volume[0], "YX", (0.5, 0.25), libraries="tifffile imagecodecs")
        case "tif pages":
            pages = [PIL.Image.fromarray(plane) for plane in volume]
            pages[0].save(path, save_all=True, append_images=pages[1:], compression="tiff_lzw")
            return Sample(path, volume, "ZYX", libraries="tifffile imagecodecs")
        case "tif imagej":
            metadata = {"axes": "ZCYX", "unit": "um", "spacing": 2, "Labels": list(names) * 5}
            tifffile.imwrite(path, stack, imagej=True, resolution=(4, 2), metadata=metadata)
            return Sample(path, stack, "ZCYX", (2, 0.5, 0.25), names, "tifffile imagecodecs")
        case "ome.tif":
            sizes = {"PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.5, "Name": PATIENT_NAME}
            metadata = {"axes": "TCYX", "Channel": {"Name": list(names)}, **sizes}
            tifffile.imwrite(path, stack, ome=True, tile=(16, 16), compression="zlib", metadata=metadata)
            return Sample(path, stack, "TCYX", (0.5, 0.25), names, "tifffile imagecodecs")
        case "svs":
            write_svs(path, rgb)
            return Sample(path, rgb, "YXS", (0.5, 0.5), libraries="tifffile imagecodecs openslide PIL")
        case "zarr 2" | "zarr 3":
            data = np.ascontiguousarray(stack.swapaxes(0, 1))
            write_zarr(path, data[None], "tczyx", [1, 1, 2, 0.5, 0.25], version=int(sample_format[-1]), channels=names)
            return Sample(path, data, "CZYX", (2, 0.5, 0.25), names, "zarr")
        case "nii" | "nii.gz" | "nii 2":
            version = nibabel.Nifti2Image if sample_format == "nii 2" else nibabel.Nifti1Image
            write_nifti(
                directory / f"a.{sample_format.partition(' ')[0]}", volume[..., None], image_class=version
            ).rename(path)
            # nibabel imports pydicom, and pydicom Pillow.
            return Sample(path, volume, "XYZ", (500, 750, 2500), libraries="nibabel pydicom PIL scipy")
        case "mgz" | "mgh":
            data, written = volume.astype(np.int16), directory / f"a.{sample_format}"
            nibabel.save(nibabel.MGHImage(data, np.diag([0.5, 0.75, 2.5, 1])), written)
            written.rename(path)
            return Sample(path, data, "XYZ", (500, 750, 2500), libraries="nibabel pydicom PIL scipy")
        case "dcm":
            write_dicom(path, volume[0], PixelSpacing=[0.5, 0.75])
            return Sample(path, volume[0], "YX", (500, 750), libraries="pydicom PIL")
        case "series":
            return Sample(write_dicom_series(path, volume), volume, "ZYX", (2500, 500, 750), libraries="pydicom PIL")
        case "lif":
            pytest.importorskip("liffile")
            write_lif(path, stack)
            return Sample(path, stack, "ZCYX", (2, 0.5, 0.25), ("Blue", "Green"), "liffile imagecodecs")
        case "czi":
            pytest.importorskip("czifile")
            tiles = [(stack[z, c], {"Z": z, "C": c}) for z in range(5) for c in range(2)]
            write_czi(path, tiles, channel_names=names, spacing_um={"X": 0.25, "Y": 0.5, "Z": 2})
            return Sample(path, stack.swapaxes(0, 1), "CZYX", (2, 0.5, 0.25), names, "czifile imagecodecs")
    raise ValueError(sample_format)
