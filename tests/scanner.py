"""Generate slides and QuPath regions for tests."""

import functools
import itertools
import json
import zlib

import numpy as np
import PIL.Image
import PIL.ImageDraw
import pydicom
import shapely
import tifffile
from image_files import make_sequence, write_dicom

from histomode._jobs.vessels.synthetic import Staining, make_stained_field

GLASS = (246, 245, 243)
BROWN = (140, 90, 50)


@functools.cache
def make_stained_section(vessels_per_mm2=220.0):
    staining = Staining(shading=0, vessels_per_mm2=vessels_per_mm2)
    return make_stained_field(3, (700, 900), 0.5, staining).image.data


def make_slide(shape, tissue, vessels_per_mm2=220.0):
    """Return an RGB image of glass with a stained section at the index `tissue`."""
    pixels = np.full((*shape, 3), GLASS, np.uint8)
    section, (height, width) = make_stained_section(vessels_per_mm2), pixels[tissue].shape[:2]
    padding = [(0, max(0, height - len(section))), (0, max(0, width - section.shape[1])), (0, 0)]
    pixels[tissue] = np.pad(section, padding, mode="symmetric")[:height, :width]
    return pixels


def draw_on(pixels):
    pil_image = PIL.Image.fromarray(pixels)
    return pil_image, PIL.ImageDraw.Draw(pil_image)


def write_slide(path, pixels, pixel_size_um=0.5, factors=(1, 4), tile=256, **layout):
    pil_image = PIL.Image.fromarray(np.asarray(pixels))
    with tifffile.TiffWriter(path) as writer:
        for factor in factors:
            writer.write(
                np.asarray(pil_image.reduce(factor)),
                tile=tile and (tile, tile),
                subfiletype=int(factor > 1),
                resolution=(1e4 / pixel_size_um / factor,) * 2,
                resolutionunit="CENTIMETER",
                metadata=None,
                **layout,
            )
    return path


def encode_tiles(pixels, tile, encode, is_stored):
    """Yield the encoded tiles of `pixels` in TIFF order, with no bytes for a tile that is not stored."""
    for row, column in np.ndindex(-(-len(pixels) // tile), -(-pixels.shape[1] // tile)):
        crop = pixels[row * tile :, column * tile :][:tile, :tile]
        padding = [(0, tile - len(crop)), (0, tile - crop.shape[1]), (0, 0)]
        yield bytes(encode(np.pad(crop, padding, mode="edge"))) if is_stored(row, column) else b""


def write_tiled_pages(path, pages, *, tile=32, encode=zlib.compress, is_stored=None, **first_tags):
    """Write (pixels, tags) pairs as tiled RGB pages. `is_stored` takes the page index, row and column."""
    with tifffile.TiffWriter(path) as writer:
        for index, (pixels, tags) in enumerate(pages):
            predicate = functools.partial(is_stored or (lambda *_: True), index)
            writer.write(
                encode_tiles(pixels, tile, encode, predicate),
                shape=pixels.shape,
                dtype=pixels.dtype,
                tile=(tile, tile),
                metadata=None,
                **{"compression": "zlib", "photometric": "rgb"} | tags | ({} if index else first_tags),
            )
    return path


def write_sparse_slide(path, pixels, origin_px, pixel_size_um=0.5, tile=256):
    """Write a tiled TIFF with `pixels` at `origin_px` (x, y; multiples of `tile`) and no tiles before it."""
    x, y = origin_px
    padded = np.pad(pixels, [(y, 0), (x, 0), (0, 0)])
    return write_tiled_pages(
        path,
        [(padded, {"resolution": (1e4 / pixel_size_um,) * 2, "resolutionunit": "CENTIMETER"})],
        tile=tile,
        is_stored=lambda _, row, column: row * tile >= y and column * tile >= x,
    )


def write_leica_slide(path, pixels, origin_px, pixel_size_um=0.5, factors=(1, 4), tile=256):
    """Write a Leica SCN file with a macro image, and `pixels` at `origin_px` (x, y) of a larger slide.

    `pixels` is YXS for brightfield or CYX for fluorescence.
    """
    is_rgb = pixels.shape[-1] == 3
    planes = [pixels] if is_rgb else list(pixels)
    size_nm = np.array(planes[0].shape[1::-1]) * round(pixel_size_um * 1000)
    offset_nm = np.array(origin_px) * round(pixel_size_um * 1000)
    slide_nm = size_nm + 2 * offset_nm + 64_000
    channels = "".join(f'<channel name="dye {index}"/>' for index in range(len(planes)))
    pages = [(1, 0, np.full((32, 32, 3), GLASS, np.uint8))]
    pages += [(f, channel, plane[::f, ::f]) for f in factors for channel, plane in enumerate(planes)]
    dimensions = [
        f'<dimension sizeX="{page.shape[1]}" sizeY="{len(page)}" r="{factors.index(factor)}" ifd="{ifd}" '
        + ("/>" if is_rgb or not ifd else f'c="{channel}"/>')
        for ifd, (factor, channel, page) in enumerate(pages)
    ]

    def format_image(dimensions, size, offset, illumination):
        return (
            f'<image name="image"><pixels>{"".join(dimensions)}</pixels><view sizeX="{size[0]}" '
            f'sizeY="{size[1]}" offsetX="{offset[0]}" offsetY="{offset[1]}"/><scanSettings>'
            "<objectiveSettings><objective>20</objective></objectiveSettings><illuminationSettings>"
            f"<illuminationSource>{illumination}</illuminationSource></illuminationSettings>"
            f"<channelSettings>{channels}</channelSettings></scanSettings></image>"
        )

    xml = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection sizeX="{slide_nm[0]}" sizeY="{slide_nm[1]}">'
        + format_image(dimensions[:1], slide_nm, (0, 0), "brightfield")
        + format_image(dimensions[1:], size_nm, offset_nm, "brightfield" if is_rgb else "fluorescence")
        + "</collection></scn>"
    )
    with tifffile.TiffWriter(path) as writer:
        for ifd, (factor, _, page) in enumerate(pages):
            writer.write(
                page,
                tile=(tile, tile),
                description=None if ifd else xml,
                resolution=(1e4 / pixel_size_um / factor,) * 2,
                resolutionunit="CENTIMETER",
                metadata=None,
            )
    return path


def write_dicom_slide(directory, levels, *, tile=32, syntax=None, encode=None, sparse=False, part_count=1):
    """Write one instance per level, each given as a CZYXS array, with a pixel size of 0.5 µm.

    A `sparse` level lists its frames in reverse order and omits the first tile.
    """
    directory.mkdir()
    for index, level in enumerate(levels):
        channel_count, plane_count, height, width, sample_count = level.shape
        padded = np.pad(level, [(0, 0), (0, 0), (0, -height % tile), (0, -width % tile), (0, 0)], "edge")
        grid = itertools.product(
            range(channel_count), range(plane_count), range(0, height, tile), range(0, width, tile)
        )
        positions = [position for position in grid if not sparse or any(position[2:])][:: -1 if sparse else 1]
        spacing = [round(0.0005 * levels[0].shape[3] / width, 9)] * 2
        attributes = {
            "SOPClassUID": pydicom.uid.VLWholeSlideMicroscopyImageStorage,
            "Modality": "SM",
            "ImageType": ["DERIVED", "PRIMARY", "VOLUME", "RESAMPLED" if index else "NONE"],
            "DimensionOrganizationType": "TILED_SPARSE" if sparse else "TILED_FULL",
            "TotalPixelMatrixRows": height,
            "TotalPixelMatrixColumns": width,
            "TotalPixelMatrixFocalPlanes": plane_count,
            "OpticalPathSequence": [make_sequence(OpticalPathIdentifier=f"dye {c}")[0] for c in range(channel_count)],
            "SharedFunctionalGroupsSequence": make_sequence(PixelMeasuresSequence=make_sequence(PixelSpacing=spacing)),
        }
        if syntax == pydicom.uid.JPEGBaseline8Bit:
            attributes["PhotometricInterpretation"] = "YBR_FULL_422"
        for number, part in enumerate(np.array_split(positions, part_count), 1):
            frames = np.stack([padded[c, z, y : y + tile, x : x + tile] for c, z, y, x in part])
            if sparse:
                attributes["PerFrameFunctionalGroupsSequence"] = [make_tile_groups(*p) for p in part.tolist()]
            if part_count > 1:
                attributes |= {"ConcatenationUID": f"1.2.9.{index}", "InConcatenationNumber": number}
                attributes["ConcatenationFrameOffsetNumber"] = positions.index(tuple(part[0]))
            write_dicom(
                directory / f"{index}-{number}.dcm",
                frames if sample_count == 3 else frames[..., 0],
                photometric="RGB" if sample_count == 3 else "MONOCHROME2",
                syntax=syntax,
                encode=encode,
                **attributes,
            )
    return directory


def make_tile_groups(channel, z, top, left):
    position = make_sequence(
        RowPositionInTotalImagePixelMatrix=top + 1,
        ColumnPositionInTotalImagePixelMatrix=left + 1,
        ZOffsetInSlideCoordinateSystem=z / 2,
    )
    optical_path = make_sequence(OpticalPathIdentifier=f"dye {channel}")
    return make_sequence(PlanePositionSlideSequence=position, OpticalPathIdentificationSequence=optical_path)[0]


def write_regions(path, **regions):
    """Write one annotation per keyword, with the keyword as its QuPath class."""
    features = [
        {
            "type": "Feature",
            "geometry": shapely.geometry.mapping(region),
            "properties": {"objectType": "annotation", "classification": {"name": name, "color": [0, 0, 0]}},
        }
        for name, region in regions.items()
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path
