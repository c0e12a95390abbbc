"""``report.html``: one file that can be mailed. It has no links, directory names or unrequested columns."""

import base64
import contextlib
import functools
import ntpath
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup, escape

from histomode._core.options import FILE_OPTIONS
from histomode._core.processes import map_workers
from histomode._core.version import VERSION
from histomode._output.agreement import Agreement
from histomode._output.csv_files import list_column_names
from histomode._output.items import MAX_CACHED_RESULTS, Item
from histomode._output.job import Job
from histomode._output.record import CORRECTED_PREFIX, THUMBNAIL_FILE, Record
from histomode._output.rows import CarriedName, Row
from histomode._output.run_file import PATIENT_REGIONS_FILE, PATIENTS_FILE, REGIONS_FILE, SUMMARY_FILE, WELLS_FILE, Run
from histomode._plotting.charts import REFERENCE_LINE_COLOUR, Chart
from histomode._plotting.plates import make_plate_maps
from histomode._plotting.thumbnails import shrink_thumbnail
lazy from histomode._output.validation import Validation

# With more inputs, the thumbnails are smaller and only this many inputs have charts, those with notes first.
_MAX_FULL_INPUTS = 100
_SMALL_THUMBNAIL_PX = 240
_ARTICLES_PER_TASK = 8
_UNITS = {"um": "(µm)", "um2": "(µm²)", "um3": "(µm³)", "mm2": "mm²", "mm3": "mm³", "ml": "(mL)"}
_WORDS = _UNITS | {word: word.upper() for word in ("mse", "aic", "mdl", "csf", "gm", "wm", "od")}
_LEADING_COLUMNS = ("image", "patient", "plate", "well", "region", "status", "reviewed", "edits")
_TABLE_TITLES = {
    SUMMARY_FILE: "Summary",
    PATIENTS_FILE: "Patients",
    REGIONS_FILE: "Regions",
    PATIENT_REGIONS_FILE: "Regions by patient",
    WELLS_FILE: "Wells",
}


def write_report(
    path: Path,
    job: Job,
    directory: Path,
    run: Run,
    items: Sequence[Item],
    tables: Mapping[str, Sequence[Row]],
    agreement: Agreement | None,
    charts: Sequence[Chart],
    validation: Validation | None,
) -> None:
    """Write the report of the run in `directory` to `path`. `tables` has the rows of each CSV file by name."""
    names = _list_display_names(items)
    finished = [item for item in items if item.record]
    with_charts = {item.entry.name for item in sorted(finished, key=lambda i: not i.notes)[:_MAX_FULL_INPUTS]}
    is_small = len(items) > _MAX_FULL_INPUTS
    numbers = {item.entry.name: number for number, item in enumerate(items, 1)}
    shows_wells = "well" in run.report_columns or not any(item.entry.is_from_manifest for item in items)
    tables = {name: rows for name, rows in tables.items() if rows and (shows_wells or name != WELLS_FILE)}
    tables[SUMMARY_FILE] = [row | {"image": name} for row, name in zip(tables[SUMMARY_FILE], names, strict=True)]
    if rows := tables.get(REGIONS_FILE):
        tables[REGIONS_FILE] = [row | {"image": names[numbers[row["folder"]] - 1]} for row in rows]
    articles = [
        _Article(item, name, numbers[item.entry.name], is_small, item.entry.name in with_charts)
        for name, item in zip(names, items, strict=True)
        if item.record
    ]

    page = _get_environment().get_template("report.html")
    text = page.render(
        job=job,
        options={k: ntpath.basename(v) if v and k in FILE_OPTIONS else v for k, v in run.options.items()},
        image_count=len(items),
        patient_count=len({item.entry.patient for item in items} - {None}),
        failed_count=len(items) - len(finished),
        noted=[(numbers[i.entry.name], name, i) for name, i in zip(names, items, strict=True) if i.notes],
        tables={_TABLE_TITLES[name]: _render_table(rows, run, numbers) for name, rows in tables.items()},
        plate_maps=make_plate_maps(tables.get(WELLS_FILE, ()), job.plate_columns),
        agreement=agreement,
        validation=validation,
        charts=charts,
        methods=Counter(item.record.methods for item in items if item.record),
        edited_count=sum(bool(item.review.edits and item.review.corrected) for item in finished),
        has_omitted_charts=len(with_charts) < len(finished),
        articles=_render_articles(directory, articles),
    )
    path.write_text(text, encoding="utf-8", errors="replace")


def render_card(record: Record, thumbnail: bytes) -> str:
    """Return the HTML of a result's thumbnail and summary, for a notebook."""
    return _get_environment().get_template("card.html").render(record=record, thumbnail=thumbnail)


def render_chart(chart: Chart) -> str:
    """Return the HTML of `chart`."""
    macros: Any = _get_environment().get_template("chart.html").module
    return str(macros.draw(chart))


def format_column_name(column: str) -> str:
    """Return `column` with spaces, units and acronyms as a reader expects them."""
    return " ".join(_WORDS.get(word, word) for word in column.split("_"))


def format_value(value: Any) -> str:
    """Return `value` with about four significant digits. None is empty."""
    if isinstance(value, float):
        return f"{value:.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"
    if isinstance(value, list):
        return ", ".join(map(format_value, value))
    return "" if value is None else str(value)


def _list_display_names(items: Sequence[Item]) -> list[str]:
    """Return each input's file name, with the name of its result directory where that is ambiguous."""
    names = [ntpath.basename(item.entry.image.rstrip("/\\")) for item in items]
    counts = Counter(names)
    return [f"{n} ({item.entry.name})" if counts[n] > 1 else n for n, item in zip(names, items, strict=True)]


def _render_table(rows: Sequence[Row], run: Run, numbers: Mapping[str, int]) -> Markup:
    """Render the non-empty columns that the report may show. `numbers` has each input's anchor."""
    has_edits = any(row.get("edits") for row in rows)
    names = [
        name
        for name in list_column_names(rows)
        if name not in ("notes", "folder")
        and (name.original in run.report_columns if isinstance(name, CarriedName) else True)
        and (has_edits or not (name == "edits" or name.startswith(CORRECTED_PREFIX)))
        and any(row.get(name) is not None for row in rows)
    ]
    names.sort(key=lambda name: (name not in _LEADING_COLUMNS, name.endswith("_protocol")))
    attributes = tuple(' class="protocol"' if name.endswith("_protocol") else "" for name in names)
    header = "".join(f"<th{a}>{escape(format_column_name(n))}</th>" for a, n in zip(attributes, names, strict=True))
    body = "".join(
        _render_row(
            attributes,
            row.get("status") == "failed",
            numbers.get(row.get("folder", "")),
            *(format_value(v) if isinstance(v, list) else v for v in map(row.get, names)),
        )
        for row in rows
    )
    return Markup(f"<thead><tr>{header}</tr></thead><tbody>\n{body}</tbody>")


@functools.lru_cache(MAX_CACHED_RESULTS, typed=True)
def _render_row(attributes: tuple[str, ...], is_failed: bool, number: int | None, *values: Any) -> str:
    first, *others = (escape(format_value(value)) for value in values)
    cells = [f'<a href="#input-{number}">{first}</a>' if number else first, *others]
    html = "".join(f"<td{attribute}>{cell}</td>" for attribute, cell in zip(attributes, cells, strict=True))
    return f'<tr class="failed">{html}</tr>\n' if is_failed else f"<tr>{html}</tr>\n"


class _Article(NamedTuple):
    """One input's thumbnail and charts."""

    item: Item
    name: str
    number: int
    is_small: bool
    has_charts: bool

    @property
    def is_edited(self) -> bool:
        return bool(self.item.review.edits and self.item.review.corrected)


_cached_articles: dict[tuple[Any, ...], str] = {}


def _render_articles(directory: Path, articles: Sequence[_Article]) -> Markup:
    """Render `articles`. Those of unedited results are cached."""
    keys = [(article.item.record_stat, *article[1:]) for article in articles]
    texts = ["" if one.is_edited else _cached_articles.get(key, "") for one, key in zip(articles, keys, strict=True)]
    missing = [index for index, text in enumerate(texts) if not text]
    render = functools.partial(_render_article, directory)
    rendered = map_workers(render, (articles[index] for index in missing), _ARTICLES_PER_TASK)
    for index, text in zip(missing, rendered, strict=True):
        texts[index] = text
        if len(_cached_articles) >= MAX_CACHED_RESULTS:
            _cached_articles.clear()
        if not articles[index].is_edited:
            _cached_articles[keys[index]] = text
    return Markup("".join(texts))


def _render_article(directory: Path, article: _Article) -> str:
    item, prefixes = article.item, (CORRECTED_PREFIX, "") if article.is_edited else ("",)
    paths = (directory / item.entry.name / f"{prefix}{THUMBNAIL_FILE}" for prefix in prefixes)
    path = next((path for path in paths if path.is_file() and path.stat().st_size), None)
    thumbnail = path.read_bytes() if path else None
    template = _get_environment().get_template("article.html")
    return template.render(
        item=item,
        name=article.name,
        number=article.number,
        thumbnail=shrink_thumbnail(thumbnail, _SMALL_THUMBNAIL_PX) if thumbnail and article.is_small else thumbnail,
        is_edited=article.is_edited,
        is_thumbnail_edited=path and path.name != THUMBNAIL_FILE,
        charts=record.charts if (record := item.review.corrected or item.record) and article.has_charts else (),
    )


class _TemplateCache(jinja2.FileSystemBytecodeCache):
    """Compiled templates, in a private temporary directory. Compiling them takes a tenth of a second."""

    def dump_bytecode(self, bucket: jinja2.bccache.Bucket) -> None:
        with contextlib.suppress(OSError):  # A full disk must not fail the run.
            super().dump_bytecode(bucket)


@functools.cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    with contextlib.suppress(OSError, RuntimeError):  # There is no private directory.
        environment.bytecode_cache = _TemplateCache(pattern=f"histomode-{VERSION}-%s")
    environment.filters |= {
        "format_value": format_value,
        "format_column_name": format_column_name,
        "base64": lambda data: base64.b64encode(data).decode(),
    }
    environment.globals |= {"zip": zip, "version": VERSION, "reference_line_colour": REFERENCE_LINE_COLOUR}
    return environment
