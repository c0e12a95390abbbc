import re

import openpyxl
import pytest
import tifffile
from cohort import make_field, read_counts, read_rows, write_field

import histomode as hm
from histomode._batch.manifest import read_manifest
from histomode._output.agreement import measure_agreement

CLEAN = "image,patient,pixel_size_um,grade\nin/a.png,007,0.5,II\nin/b.png,8,,III\n"


def read_entries(tmp_path, text):
    (tmp_path / "cohort.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    entries = read_manifest(tmp_path / "cohort.csv", ["roi", "z_step_um"])
    return [(entry.path, entry.patient, entry.options, entry.columns) for entry in entries]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace("0.5", "0,5"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "Our cohort, 2026\n\n" + CLEAN.replace("\n", "\n,,,\n\n"),
        CLEAN.replace("image,patient,pixel_size_um", "Image, PATIENT ,Pixel size (µm)"),
        CLEAN.replace("pixel_size_um", "Pixel size (um/px)"),
        CLEAN.replace("pixel_size_um", "MPP"),
        CLEAN.replace("pixel_size_um", "µm per pixel"),
        "Images\n" + CLEAN,
        CLEAN.replace("image", "Image file"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("/", "\\"),
    ],
)
def test_manifest_variants_are_read_alike(tmp_path, text):
    assert read_entries(tmp_path, text) == [
        (str(tmp_path / "in" / "a.png"), "007", {"pixel_size_um": 0.5}, {"grade": "II"}),
        (str(tmp_path / "in" / "b.png"), "8", {}, {"grade": "III"}),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no column named image"),
        ("image,patient\n", "no rows"),
        ("image,Image\na,b\n", "twice"),
        (CLEAN.replace("007", ""), "line 2: the patient cell is empty"),
        (CLEAN.replace("0.5", "fine"), "line 2: pixel_size_um is 'fine'"),
        (CLEAN.replace("0.5", "0,5"), "more cells"),
        (CLEAN.replace("b.png", "a.png"), "again after line 2"),
        (CLEAN.replace("007", "p").replace("8", "P"), "only in case"),
        (CLEAN.replace("grade", "mask"), "cannot apply a mask"),
        (CLEAN.replace("pixel_size_um", "pixel_size"), "'pixel_size' looks like a pixel size"),
        (CLEAN.replace("pixel_size_um", "Pixel size (nm)"), "looks like a pixel size"),
        (CLEAN.replace("pixel_size_um", "px/µm"), "looks like a pixel size"),
        (CLEAN.replace("grade", "Z step (µm)"), "cannot set that option"),
        (CLEAN.replace("grade", "series"), "series is 'II'"),
        (CLEAN.encode("utf-16"), "CSV UTF-8"),
    ],
)
def test_ambiguous_manifest_is_rejected_with_the_cause(tmp_path, text, cause):
    with pytest.raises(hm.InputError, match=cause):
        read_entries(tmp_path, text)


def test_manifest_run_writes_patient_table(tmp_path):
    write_field(tmp_path / "a.png", 4)
    write_field(tmp_path / "b.png", 1, width=520)
    write_field(tmp_path / "=c.png", 2)
    manifest, output = tmp_path / "cohort.csv", tmp_path / "output"
    manifest.write_text(
        "image,patient,Manual count,count,@site\n"
        "a.png,007,4,-3.5,<script>x</script>\n"
        "b.png,007,2,x,<script>x</script>\n"
        "=c.png,=1+1,2,y,-2+3\n"
        "gone.png,=1+1,5,z,\n"
    )
    tables = hm.run_batch("vessels", manifest=manifest, output=output, pixel_size_um=0.5, report_columns="@site")
    summary, (first, second) = read_rows(output / "summary.csv"), read_rows(output / "patients.csv")
    area = sum(float(row["tissue_area_mm2"]) for row in summary[:2])
    assert (first["patient"], first["count"]) == ("007", "5")
    assert float(first["density_per_mm2"]) == pytest.approx(5 / area)
    assert (second["patient"], second["'@site"], second["failed_images"]) == ("'=1+1", "'-2+3", "1")
    assert "manifest_count" not in first
    assert (summary[0]["manifest_count"], summary[2]["image"]) == ("-3.5", "'=c.png")
    assert (tables.agreement.pairs, tables.agreement.mean_difference) == (3, pytest.approx(-1 / 3))
    report = (output / "report.html").read_text()
    assert "<script" not in report
    assert "&lt;script" in report
    assert "Bland-Altman" in report

    manifest.write_text("image,patient,pixel_size_um\na.png,007,0.4\n")
    hm.run_batch("vessels", manifest=manifest, output=output, pixel_size_um=0.5)
    assert read_counts(output) == {"a.png": "4"}
    assert read_rows(output / "summary.csv")[0]["pixel_size_um"] == "0.4"
    assert not (output / "agreement.csv").exists()


@pytest.mark.parametrize("column", ["ROI file", "roi_path", "Annotations"])
def test_roi_column_is_recognised(tmp_path, column):
    ((_, _, options, columns),) = read_entries(tmp_path, f"image,{column}\na.png,a.geojson\n")
    assert (options, columns) == ({"roi": str(tmp_path / "a.geojson")}, {})


def write_workbook(path, *sheets):
    workbook = openpyxl.Workbook()
    for rows in sheets:
        sheet = workbook.create_sheet()
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def test_workbook_is_read_like_csv(tmp_path):
    rows = [["Cohort"], [], ["image", "patient", "pixel_size_um", "grade"], ["in/a.png", "007", 0.5, "II"]]
    path = write_workbook(tmp_path / "cohort.XLSX", [["Read me"]], [*rows, ["in/b.png", 8, None, "III"]])
    actual = [(entry.path, entry.patient, entry.options, entry.columns) for entry in read_manifest(path, ["roi"])]
    assert actual == read_entries(tmp_path, CLEAN)


def test_merged_workbook_cell_applies_to_each_row(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["image", "pixel_size_um"], ["a.png", 0.5], ["b.png"]):
        workbook.active.append(row)
    workbook.active.merge_cells("B2:B3")
    workbook.save(tmp_path / "cohort.xlsx")
    assert [entry.options for entry in read_manifest(tmp_path / "cohort.xlsx", [])] == [{"pixel_size_um": 0.5}] * 2


def test_workbook_with_two_candidate_sheets_is_rejected(tmp_path):
    with pytest.raises(hm.InputError, match="2 sheets"):
        read_manifest(write_workbook(tmp_path / "cohort.xlsx", *[[["image"], ["a.png"]]] * 2), [])


def test_corrupt_workbook_is_rejected(tmp_path):
    (tmp_path / "cohort.xlsx").write_text(CLEAN)
    with pytest.raises(hm.InputError, match="not a readable workbook"):
        read_manifest(tmp_path / "cohort.xlsx", [])


@pytest.fixture
def private_manifest(tmp_path):
    first, second = (write_field(tmp_path / name / "image.png", 2) for name in ("Private Name", "Hidden"))
    (tmp_path / "cohort.csv").write_text(
        "image,patient,roi,name,date of birth,count,grade\n"
        f"{first},1,,Confidential,1950-01-02,Undisclosed,IIb\n"
        f"Hidden/image.png,2,Private Name/Secret/gone.geojson,Confidential,1950-01-02,Undisclosed,IIb\n"
        f"{second.with_name('gone.png')},2,,Confidential,1950-01-02,Undisclosed,IIb\n"
    )
    return tmp_path / "cohort.csv"


def test_report_has_no_directories_or_carried_columns(private_manifest, output, tmp_path, run_vessels):
    run_vessels(manifest=private_manifest)
    report = re.sub(r"base64,[^\"]*", "", (output / "report.html").read_text())
    private = (tmp_path.name, "Private", "Hidden", "Secret", "Confidential", "1950-", "birth", "Undisclosed", "IIb")
    assert [text for text in private if text in report] == []
    assert "gone.geojson" in report


def test_report_shows_requested_columns(private_manifest, output, run_vessels):
    run_vessels(manifest=private_manifest, report_columns="Grade")
    report = (output / "report.html").read_text()
    assert ("<td>IIb</td>" in report, "Confidential" in report) == (True, False)


def test_unknown_report_column_is_rejected(private_manifest, run_vessels):
    with pytest.raises(hm.InputError, match=r"'stage'.* grade"):
        run_vessels(manifest=private_manifest, report_columns=["stage"])


@pytest.mark.parametrize(("pixel_size_um", "is_conflict"), [(0.5, True), (0.2501, False)])
def test_pixel_size_conflict_is_stated(tmp_path, output, run_command, capsys, pixel_size_um, is_conflict):
    tifffile.imwrite(tmp_path / "a.tif", make_field(2), resolution=(4e4, 4e4), resolutionunit="CENTIMETER")
    run_command(f"vessels a.tif --pixel-size-um {pixel_size_um} -o out")
    (row,) = read_rows(output / "summary.csv")
    assert float(row["pixel_size_um"]) == pixel_size_um
    assert ["spacing of 0.25 µm" in text for text in (row["notes"], capsys.readouterr().err)] == [is_conflict] * 2


def test_icc_counts_a_constant_offset_against_agreement():
    # By hand: mean squares 10/3 (images), 2 (raters) and 0 (residual).
    agreement, _ = measure_agreement([(2, 1), (3, 2), (4, 3), (5, 4)])
    assert agreement.icc == pytest.approx(10 / 13)
    assert (agreement.lower_limit, agreement.upper_limit) == (1, 1)
