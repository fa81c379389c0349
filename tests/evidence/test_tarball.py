import gzip
import io
import os
import random
import subprocess
import tarfile

import pytest

from gpurun.core.errors import EvidenceError
from gpurun.evidence import tarball
from gpurun.evidence.tarball import Member, read_tarball, write_tarball

FILES = {
    "top/empty": b"",
    "top/" + "long/" * 60 + "résumé.txt": b"text\n" * 500_000,
    "top/noise.bin": random.Random(0).randbytes(3_000_001),
}


def written(files):
    file = io.BytesIO()
    write_tarball(file, (Member(name, len(data), False, [data]) for name, data in files.items()))
    return file.getvalue()


def read(raw):
    return {member.name: b"".join(member.chunks) for member in read_tarball(io.BytesIO(raw))}


def stock(*entries, form=tarfile.PAX_FORMAT):
    """Headers as given, which `tarfile` would tidy if it wrote them with their data."""
    blocks = b""
    for fields in entries:
        info = tarfile.TarInfo()
        for key, value in fields.items():
            setattr(info, key, value)
        blocks += info.tobuf(form)
    return gzip.compress(blocks + bytes(1024))


def test_stock_tar_reads_what_is_written(tmp_path):
    result = subprocess.run(["tar", "xzf", "-"], input=written(FILES), cwd=tmp_path, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
    assert {name: (tmp_path / name).read_bytes() for name in FILES} == FILES


@pytest.mark.parametrize("form", ["gnu", "posix"])
def test_what_stock_tar_writes_is_read(tmp_path, form):
    for name, data in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data[:2000])
    packed = subprocess.check_output(["tar", f"--format={form}", "-czf", "-", "."], cwd=tmp_path)
    assert read(packed) == {name: data[:2000] for name, data in FILES.items()}


def test_the_bytes_do_not_depend_on_the_number_of_threads(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    one = written(FILES)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    assert written(FILES) == one
    assert read(one) == FILES


def test_text_shrinks_and_noise_does_not_grow():
    assert 3_000_000 < len(written(FILES)) < 3_600_000
    assert len(written({"top/text": b"text\n" * 1_000_000})) < 100_000


def test_several_gzip_streams_are_one_archive():
    plain = gzip.decompress(written({"top/a": b"a" * 2000}))
    assert read(gzip.compress(plain[:700]) + gzip.compress(plain[700:])) == {"top/a": b"a" * 2000}


@pytest.mark.parametrize(
    ("entry", "complaint"),
    [
        ({"name": "top/../../x"}, "leaves the archive's folder"),
        ({"name": "/etc/x"}, "leaves the archive's folder"),
        ({"name": "../x", "type": tarfile.DIRTYPE}, "leaves the archive's folder"),
        ({"name": "top/x", "type": tarfile.SYMTYPE, "linkname": "y"}, "top/x is a link"),
        ({"name": "top/x", "type": tarfile.LNKTYPE, "linkname": "y"}, "top/x is a link"),
        ({"name": "top/x", "type": tarfile.FIFOTYPE}, "top/x is no regular file"),
        ({"name": "top/x", "type": tarfile.CHRTYPE}, "top/x is no regular file"),
        ({"name": "top/x", "type": tarfile.DIRTYPE, "size": 512}, "top/x is no regular file"),
        ({"name": "top/x", "pax_headers": {"size": "-512"}}, "claims -512 bytes"),
        ({"name": "top/x", "size": 2 << 40}, "the limit is 1 TiB"),
        ({"name": "top/x", "size": 1 << 30}, "cut short"),
        ({"name": "top/x", "pax_headers": {"GNU.sparse.major": "1"}}, "malformed"),
        ({"name": "top/x", "pax_headers": {"comment": "x" * 100_000}}, "too long"),
        ({"name": "top/" + "x" * 3000}, "longer than the limit"),
    ],
)
def test_anything_but_plain_files_is_refused(entry, complaint):
    with pytest.raises(EvidenceError, match=complaint):
        read(stock(entry))


def test_too_many_entries_are_refused(monkeypatch):
    monkeypatch.setattr(tarball, "MAX_MEMBERS", 3)
    assert len(read(written({f"top/{n}": b"" for n in range(3)}))) == 3
    with pytest.raises(EvidenceError, match="more than the limit of 3 entries"):
        read(written({f"top/{n}": b"" for n in range(4)}))


def test_nothing_hides_behind_the_end_or_in_padding():
    good = written({"top/a": b"a"})
    with pytest.raises(EvidenceError, match="after the end"):
        read(good + written({"top/b": b"b"}))
    with pytest.raises(EvidenceError, match="damaged"):
        read(good + b"trailing")
    plain = bytearray(gzip.decompress(good))
    plain[600] = 1
    with pytest.raises(EvidenceError, match="belong to no file"):
        read(gzip.compress(plain))


def test_every_truncation_is_noticed():
    good = written({"top/a": b"some text" * 99})
    for size in range(len(good)):
        with pytest.raises(EvidenceError):
            read(good[:size])
