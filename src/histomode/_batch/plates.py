"""Inputs of multiwell plates: files with one channel each, and OME-Zarr plates."""

import ntpath
import re
from collections.abc import Sequence
from pathlib import Path

from histomode._core.errors import InputError
from histomode._core.options import format_option_name
from histomode._io.describe import describe_file
from histomode._output.entries import Entry

_TOKEN = re.compile(r"(\{[^{}]*\}|\*)")
_PLATE_FIELD = re.compile(r"(\w+)/(\w+)/(\w+)")


def group_by_pattern(paths: Sequence[Path], pattern: str) -> list[Entry]:
    """Return one entry per group of `paths` whose names differ only in the ``{channel}`` of `pattern`.

    The pattern's other fields become columns. ``*`` matches any text, and is ignored.
    """
    expression, option = _compile_pattern(pattern), format_option_name("name_pattern")
    # A bare number as a channel's name could be mistaken for its index, so "w{channel}" gives "w1".
    prefix = match[1] if (match := re.search(r"([A-Za-z]+)\{channel\}", pattern)) else "channel "
    groups: dict[tuple[tuple[str, str], ...], dict[str, Path]] = {}
    rejected = []
    for path in paths:
        if not (match := expression.search(path.as_posix())):
            rejection = f"its name does not match {option}"
            rejected.append(Entry(image=path.name, path=str(path), rejection=rejection))
            continue
        columns = match.groupdict()
        channel = columns.pop("channel", "")
        channel = prefix + channel if channel.isdecimal() else channel
        if (other := groups.setdefault(tuple(columns.items()), {}).setdefault(channel, path)) != path:
            raise InputError(
                f"{other} and {path} have the same fields in {option}; "
                "add the field that differs, such as {plate}/ for the directory"
            )
    if not groups:
        raise InputError(f"no file name matches {option} {pattern!r}; the first is {paths[0].name}")
    channels = sorted({channel for group in groups.values() for channel in group}, key=_split_numbers)
    return [*(_make_group_entry(dict(key), group, channels) for key, group in groups.items()), *rejected]


def expand_zarr_plate(path: Path) -> list[Entry] | None:
    """Return one entry per field of the OME-Zarr plate at `path`, or None if it is not a plate."""
    if not any((path / name).is_file() for name in ("zarr.json", ".zattrs")):
        return None
    try:
        matches = [_PLATE_FIELD.fullmatch(image["name"] or "") for image in describe_file(path)]
    except InputError:
        return None  # Reading it reports the cause.
    fields = [match for match in matches if match and (path / match[0]).is_dir()]
    if len(fields) < len(matches):
        return None
    plate = path.name.split(".")[0]
    return [
        Entry(
            image=f"{plate}_{field[1]}{field[2]}_{field[3]}",
            path=str(path / field[0]),
            columns={"plate": plate, "well": field[1] + field[2], "site": field[3]},
        )
        for field in fields
    ]


def _compile_pattern(pattern: str) -> re.Pattern[str]:
    tokens, names = _TOKEN.split(pattern.replace("\\", "/")), set()
    for index in range(len(tokens)):
        token, name = tokens[index], tokens[index][1:-1]
        if index % 2 == 0:
            tokens[index] = re.escape(token)
        elif token == "*":
            tokens[index] = "[^/]*"
        elif name.isidentifier():
            tokens[index] = f"(?P={name})" if name in names else f"(?P<{name}>[^/]+?)"
            names.add(name)
        else:
            raise InputError(f"{format_option_name('name_pattern')} has {token}; write a name, such as {{well}}")
    if not names - {"channel"}:
        raise InputError(f"{format_option_name('name_pattern')} needs a field other than {{channel}}, such as {{well}}")
    return re.compile(f"/{''.join(tokens)}$", re.IGNORECASE)


def _make_group_entry(columns: dict[str, str], group: dict[str, Path], channels: list[str]) -> Entry:
    channel_paths = {channel: str(group[channel]) for channel in channels if channel in group}
    path = next(iter(channel_paths.values()))
    missing = ", ".join(channel for channel in channels if channel not in group)
    return Entry(
        image=ntpath.basename(path) if len(channels) == 1 else "_".join(columns.values()),
        path=path,
        channel_paths=channel_paths if len(channels) > 1 else {},
        patient=columns.pop("patient", None),
        columns=columns,
        rejection=f"it has no file for the channel {missing}" if missing else None,
    )


def _split_numbers(text: str) -> list[str | int]:
    return [int(token) if index % 2 else token for index, token in enumerate(re.split(r"(\d+)", text.casefold()))]
