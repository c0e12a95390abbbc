from image_files import make_noise, write_dicom_series

from histomode._io.discover import find_inputs, list_input_files

PNG = b"\x89PNG\r\n\x1a\n"


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return [directory / name for name in files]


def test_find_inputs_sorts_naturally_and_skips_ignored_names(tmp_path):
    images = write_files(tmp_path, dict.fromkeys(["a2.png", "A10.PNG", "b/a2.png", "no suffix"], PNG))
    write_files(tmp_path, dict.fromkeys([".DS_Store", "._a2.png", "Thumbs.db", "__MACOSX/a.png", ".git/a.png"], PNG))
    write_files(tmp_path, {"list.csv": b"image\n", "notes.txt": b"BMI of each patient"})
    assert find_inputs([tmp_path]) == images


def test_find_inputs_does_not_search_skipped_directories(tmp_path):
    image, _ = write_files(tmp_path, {"a.png": PNG, "out/a/labels.png": PNG})
    assert find_inputs([tmp_path], skip_directory=lambda directory: directory.name == "out") == [image]


def test_corrupt_and_unsupported_files_are_inputs(tmp_path):
    corrupt = write_files(tmp_path, {"a.tif": b"", "b.dcm": b"junk", "c.webp": b"RIFF"})
    specified = [tmp_path / "gone.png", *write_files(tmp_path, {"list.csv": b""})]
    assert find_inputs([tmp_path, *specified]) == corrupt + specified
    assert [list_input_files(path) for path in corrupt + specified] == [[path] for path in corrupt + specified]


def test_find_inputs_lists_each_file_once(tmp_path):
    images = write_files(tmp_path, {"in/a.png": PNG})
    (tmp_path / "in/loop").symlink_to(tmp_path)
    assert find_inputs([tmp_path, tmp_path / "in", *images]) == images


def test_slide_companion_files_are_not_inputs(tmp_path):
    mirax = write_files(tmp_path, {"a.mrxs": b"\xff\xd8\xff", "a/Data0000.dat": b"\xff\xd8\xff"})
    hamamatsu = write_files(tmp_path, {"b.vms": b"[Slide]\nImageFile=b 1.jpg\n", "b 1.jpg": b"\xff\xd8\xff"})
    assert find_inputs([tmp_path]) == [mirax[0], hamamatsu[0]]
    assert [list_input_files(mirax[0]), list_input_files(hamamatsu[0])] == [mirax, hamamatsu]


def test_series_directory_is_one_input_beside_other_images(tmp_path):
    directory = write_dicom_series(tmp_path / "t1", make_noise((3, 4, 4)))
    others = write_files(directory, {"screenshot.png": PNG})
    assert find_inputs([tmp_path]) == [directory, *others]
    assert len(list_input_files(directory)) == 3
