import json
import os
import stat
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from opforge.core.arrays import NUMPY_DTYPES
from opforge.core.dtypes import NOT_IN_NUMPY
from opforge.core.errors import BadInput
from opforge.core.system import memory
from opforge.core.system.atomic import replacing
from opforge.core.tensor_files import (
    TensorFile,
    check_target,
    load_tensor,
    load_tensors,
    save_tensors,
)

SAMPLE = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(word):
    return load_tensor(TensorFile.named(word))


def assert_same(got, expected):
    np.testing.assert_array_equal(got, expected, strict=True)


def write_header(stream, shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, header)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("order", "CF")
def test_every_npy_layout_reads_as_the_same_native_array(version, byte_order, order):
    with open("x.npy", "wb") as stream:
        np.lib.format.write_array(stream, SAMPLE.astype(f"{byte_order}f4", order=order), version)
    got = load("x.npy")
    assert_same(got, SAMPLE)
    assert got.flags.writeable
    assert got.flags.f_contiguous == (order == "F")


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors"])
@pytest.mark.parametrize("dtype", NUMPY_DTYPES)
@pytest.mark.parametrize("view", [np.s_[...], np.s_[::-1, ::2], np.s_[:0], np.s_[1, 2, ...]])
def test_a_saved_tensor_comes_back_or_is_refused_with_advice(tmp_path, suffix, dtype, view):
    array = SAMPLE.astype(NUMPY_DTYPES[dtype]).T[view]
    if dtype in NOT_IN_NUMPY and suffix != ".safetensors":
        with pytest.raises(BadInput, match=rf"no {dtype}; use \.safetensors"):
            save_tensors(tmp_path / f"y{suffix}", {"out": array})
        assert os.listdir() == []
    elif dtype.startswith("complex") and suffix == ".safetensors":
        with pytest.raises(BadInput, match=r"go in \.npy or \.npz"):
            save_tensors(tmp_path / f"y{suffix}", {"out": array})
    else:
        save_tensors(tmp_path / f"y{suffix}", {"out": array})
        assert_same(load(f"y{suffix}"), array)
        assert load(f"y{suffix}").flags.writeable
        assert os.listdir() == [f"y{suffix}"]


@pytest.mark.parametrize("name, read", [("d.npz", np.load), ("d.safetensors", load_file)])
def test_other_libraries_read_what_is_saved(tmp_path, name, read):
    save_tensors(tmp_path / name, {"file": SAMPLE.T, "mean": SAMPLE[0]})
    stored = dict(read(name))
    assert stored.keys() == {"file", "mean"}
    assert_same(stored["file"], SAMPLE.T)


@pytest.mark.parametrize(
    "name, write",
    [
        ("d.npz", lambda tensors, name: np.savez_compressed(name, **tensors)),
        ("my weights.safetensors", save_file),
    ],
)
def test_names_in_an_archive(name, write):
    write({"layer.0:weight": SAMPLE, "bias": SAMPLE[0]}, name)
    assert_same(load(f"{name}:layer.0:weight"), SAMPLE)
    with pytest.raises(BadInput, match=r"holds no 'bais', only .*weight.*did you mean 'bias'"):
        load(f"{name}:bais")
    with pytest.raises(BadInput, match=r"bias.*name one, as in"):
        load(name)


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors"])
def test_every_truncation_is_bad_input(tmp_path, suffix):
    path = tmp_path / f"x{suffix}"
    save_tensors(path, {"out": SAMPLE})
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(BadInput, match=rf"x\{suffix}: it is (damaged|cut short)"):
            load(path.name)


def test_a_changed_byte_in_an_npz_is_noticed(tmp_path):
    np.savez("d.npz", x=SAMPLE)
    path = tmp_path / "d.npz"
    path.write_bytes(path.read_bytes().replace(SAMPLE.tobytes(), SAMPLE[::-1].tobytes()))
    with pytest.raises(BadInput, match="damaged"):
        load("d.npz:x")


def test_a_header_that_promises_too_much_takes_no_memory():
    with open("x.npy", "wb") as stream:
        write_header(stream, (10**6, 10**6))
    with zipfile.ZipFile("d.npz", "w") as archive, archive.open("x.npy", "w") as stream:
        write_header(stream, (10**6, 10**6))
    for word in ("x.npy", "d.npz:x"):
        with pytest.raises(BadInput, match="cut short, with 0 of 4,000,000,000,000 bytes"):
            load(word)


@pytest.mark.parametrize(
    "array, cause",
    [
        (np.array([{"a": 1}], object), "pickled Python objects"),
        (np.zeros(2, np.uint16), "its dtype is uint16"),
        (np.array(["a"]), "its dtype is <U1"),
        (np.zeros(2, NUMPY_DTYPES["bfloat16"]), r"store bfloat16 in \.safetensors"),
        (np.zeros((1,) * 17), "limit on rank is 16"),
    ],
)
def test_contents_that_are_no_tensor_of_ours(array, cause):
    np.save("x.npy", array)
    np.savez("d.npz", x=array)
    for word in ("x.npy", "d.npz:x"):
        with pytest.raises(BadInput, match=cause):
            load(word)


def test_an_unknown_safetensors_dtype_is_named(tmp_path):
    header = json.dumps({"w": {"dtype": "U16", "shape": [1], "data_offsets": [0, 2]}}).encode()
    (tmp_path / "w.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + b"\0\0")
    with pytest.raises(BadInput, match="its dtype is U16"):
        load("w.safetensors")


def test_paths_that_hold_no_tensor():
    os.mkdir("folder.npy")
    np.save("x.npy", SAMPLE)
    np.savez("empty.npz")
    for word, cause in [
        ("absent.npy", "no such file"),
        ("long" * 99 + ".npy", "name too long"),
        ("folder.npy", "not a regular file"),
        ("x.npy:out", "has no name"),
        ("empty.npz", "holds no tensors"),
    ]:
        with pytest.raises(BadInput, match=cause):
            load(word)


@pytest.mark.parametrize(
    "name, dtypes, cause",
    [
        ("y.txt", [], "must end in"),
        ("absent/y.npy", [], "there is no folder"),
        ("folder.npz", [], "not a regular file"),
        ("y.npy", ["float32", "float32"], "holds one tensor, not 2"),
    ],
)
def test_a_bad_target_is_refused(tmp_path, name, dtypes, cause):
    os.mkdir("folder.npz")
    with pytest.raises(BadInput, match=cause):
        check_target(tmp_path / name, dtypes)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    np.save("y.npy", SAMPLE)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(BadInput, match="No space left"):
        save_tensors(tmp_path / "y.npy", {"out": SAMPLE + 1})
    assert_same(np.load("y.npy"), SAMPLE)
    assert os.listdir() == ["y.npy"]


def test_a_compressed_npz_may_hold_any_layout():
    np.savez_compressed("d.npz", x=SAMPLE.astype(">f4", order="F"))
    assert_same(load("d.npz"), SAMPLE)


def test_bfloat16_as_pytorch_saves_it():
    header = json.dumps({"w": {"dtype": "BF16", "shape": [2], "data_offsets": [0, 4]}}).encode()
    Path("w.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + b"\xc0\x3f\0\xc0")
    assert_same(load("w.safetensors"), np.array([1.5, -2], NUMPY_DTYPES["bfloat16"]))


def test_any_byte_but_zero_is_true():
    np.save("x.npy", np.uint8([0, 1, 255]).view(bool))
    assert load("x.npy").view(np.uint8).tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    "name, contents, cause",
    [
        ("x.npy", b"\x93NUMPY\4\0" + bytes(99), "version 4.0 of .npy; the newest known is 3.0"),
        ("x.npy", b"\x93NUMPY\2\0\xff\xff\xff\xff{", "4,294,967,295 bytes; the limit is 10,000"),
        ("x.npy", b"\x93NUMPY\1\0\1\x20" + b"-" * 0x2000 + b"1", "it is damaged"),
        ("w.safetensors", struct.pack("<Q", 2**40) + b"{}", "(?i)damaged.*header ?too ?large"),
        ("w.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=["newer", "npy header", "nesting", "safetensors header", "pointer"],
)
def test_a_file_that_cannot_be_read_says_why(name, contents, cause):
    Path(name).write_bytes(contents)
    with pytest.raises(BadInput, match=cause):
        load(name)


def test_an_archive_that_unpacks_to_too_much(monkeypatch):
    monkeypatch.setattr(memory, "_ALWAYS_FITS", 0)
    monkeypatch.setattr(memory, "_limits", lambda: [(3 << 20, "")])
    np.savez_compressed("one.npz", np.zeros(4 << 20, np.int8))
    np.savez_compressed("many.npz", *np.zeros((4, 1 << 20), np.int8))
    with pytest.raises(BadInput, match="arr_0 needs 4 MiB, but the limit is the available memory"):
        load("one.npz")
    with pytest.raises(BadInput, match="unpacked, it needs 4 MiB"):
        load_tensors(Path("many.npz"))
    assert load("many.npz:arr_3").size == 1 << 20

    with zipfile.ZipFile("d.npz", "w") as archive:
        archive.writestr("x.npy", "")
        archive.getinfo("x.npy").compress_type = zipfile.ZIP_BZIP2
    with pytest.raises(BadInput, match="not compressed as NumPy does it"):
        load("d.npz")


def test_saving_keeps_links_modes_and_pipes():
    np.save("y.npy", SAMPLE)
    os.chmod("y.npy", 0o640)
    os.symlink("y.npy", "link.npy")
    save_tensors(Path("link.npy"), {"out": SAMPLE + 1})
    assert_same(np.load("y.npy"), SAMPLE + 1)
    assert stat.S_IMODE(os.stat("y.npy").st_mode) == 0o640

    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    with replacing(Path("pipe")) as stream:
        stream.write(b"through")
    assert os.read(reader, 99) == b"through"
    os.close(reader)


def test_saving_where_files_must_have_names(monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    save_tensors(Path("y.npy"), {"out": SAMPLE})
    with pytest.raises(KeyboardInterrupt), replacing(Path("y.npy")):
        raise KeyboardInterrupt
    assert_same(np.load("y.npy"), SAMPLE)
    assert os.listdir() == ["y.npy"]
