"""Bytes to rows: one table saved many ways, broken files, limits and arbitrary bytes."""

import bz2
import gzip
import io
import json
import lzma
import tarfile

import huggingface_hub
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nanocapo.data import files
from nanocapo.data.files import read_table, resolve
from nanocapo.errors import UserError

ROWS = [{"id": "007", "text": 'Zoë said "no", twice; then left'}, {"id": "NA", "text": "1,000"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'id,text\n007,"Zoë said ""no"", twice; then left"\nNA,"1,000"\n'
TEXTS = {
    "jsonl": JSONL,
    "jsonl with gaps": "\n" + JSONL.replace("\n", "\n  \n"),
    "array": json.dumps(ROWS),
    "indented array": json.dumps(ROWS, indent=2),
    "wrapped": json.dumps({"version": 1, "data": ROWS}),
    "indented and wrapped": json.dumps({"data": ROWS}, indent=2),
    "csv": CSV,
    "tsv": 'id\ttext\n007\tZoë said "no", twice; then left\nNA\t1,000\n',
    "semicolons": 'ID ;Text\n007;"Zoë said ""no"", twice; then left"\n\nNA;1,000\n;\n',
    "excel hint": "sep=,\n" + CSV,
    "empty last column": CSV.replace("\n", ",\n"),
}


def tar_of(*contents):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for number, content in enumerate(contents):
            member = tarfile.TarInfo(f"data/{number}.jsonl")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def parquet_of(rows):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer)
    return buffer.getvalue()


PACKED = {
    "gzip": gzip.compress(JSONL.encode(), mtime=0),
    "tar.gz": gzip.compress(tar_of(JSONL.encode()), mtime=0),
    "tar": tar_of(CSV.encode()),
    "bz2": bz2.compress(CSV.encode()),
    "xz": lzma.compress(JSONL.encode()),
    "parquet": parquet_of(ROWS),
    "parquet.gz": gzip.compress(parquet_of(ROWS), mtime=0),
}


def read(folder, content):
    path = folder / "table.jsonl"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [row for _, row in read_table(str(path))]


@pytest.mark.parametrize("kind", TEXTS)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, kind):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        for newline in ("\n", "\r\n", "\r"):
            assert read(tmp_path, TEXTS[kind].replace("\n", newline).encode(encoding)) == ROWS
    assert read(tmp_path, f"\ufeff{TEXTS[kind]}".encode("utf-32-be")) == ROWS


@pytest.mark.parametrize("kind", PACKED)
def test_jsonl_that_is_really_something_else_is_read(tmp_path, kind):
    assert read(tmp_path, PACKED[kind]) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"PK\x03\x04...", "zip archive"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>\n", "web page"),
        (tar_of(b'{"a": 1}', b'{"a": 2}'), "tar archive of several files"),
        (PACKED["gzip"][:-12], "cannot read"),
        (PACKED["tar.gz"][:-4], "cannot read"),
        (PACKED["parquet"][:-12], "damaged Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows"),
        ("id,text\n", "no rows"),
        ('{"a": 1}\n\n{"a": }\n', "line 3 is not valid JSON"),
        ('\n[\n{"a": 1},\n{"a" 2}]', "line 4 is not valid JSON"),
        ('{"a": 1}\n[1]\n', "line 2 is not a JSON object"),
        ('{"a": 1, "A": 2}', "two columns named 'a'"),
        ("a,a\n1,2\n", "two columns named 'a'"),
        ('a,b\n"x\ny",1\nx,1,000\n', "line 4 has 3 cells, but the header has 2"),
        ("a,b\nx\n", "line 2 has 1 cells"),
        ('a,b\n1,2\n"open,2\n3,4\n', "line 3 is not valid CSV"),
        (CSV.encode("cp1252"), "line 2 is not UTF-8"),
    ],
)
def test_a_broken_file_gets_its_line_and_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content)


def test_rows_come_before_the_rest_of_the_file_is_parsed(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('\n{"a": 1}\n{"a": 2}\nbroken')
    rows = read_table(str(path))
    assert [next(rows), next(rows)] == [(f"{path}: line 2", {"a": 1}), (f"{path}: line 3", {"a": 2})]


def test_a_column_named_data_is_not_taken_for_a_wrapper(tmp_path):
    assert read(tmp_path, '{"data": [{"a": 1}]}\n' * 2) == [{"data": [{"a": 1}]}] * 2


def test_nesting_is_limited(tmp_path):
    def nested(depth):
        return '{"a": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    assert len(read(tmp_path, nested(32))) == 1
    for depth in (33, 100_000):
        with pytest.raises(UserError, match=r"nested more than 32 deep|recursion"):
            read(tmp_path, nested(depth))


def test_sizes_are_limited(tmp_path, monkeypatch):
    for template in ('{}\n{"a": "%s"}', "a\n%s"):
        with pytest.raises(UserError, match="over 16,777,216 characters"):
            read(tmp_path, template % ("x" * (2**24 + 1)))
    monkeypatch.setattr(files, "MAX_DOCUMENT_CHARS", 60)
    monkeypatch.setattr(files, "MAX_ROW_CHARS", 50)  # as ever, the smaller of the two
    for indent in (None, 1):
        with pytest.raises(UserError, match="over 60 characters"):
            read(tmp_path, json.dumps(ROWS, indent=indent))


def test_hub_addresses_name_a_file_or_a_folder_of_shards(tmp_path, monkeypatch):
    (tmp_path / "nq").mkdir()
    for number, row in enumerate(ROWS):
        (tmp_path / "nq" / f"{number}.parquet").write_bytes(parquet_of([row]))
    asked = []

    def download(repo_id, *, repo_type, revision, allow_patterns):
        asked.append((repo_id, repo_type, revision, allow_patterns))
        if repo_id == "some/typo":
            raise OSError("404\nnot found")
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert resolve("hf://datasets/some/set/nq/0.parquet") == tmp_path / "nq/0.parquet"
    assert [row for _, row in read_table("hf://datasets/some/set@refs/convert/parquet/nq/")] == ROWS
    assert asked[0][2] is None
    assert asked[1] == ("some/set", "dataset", "refs/convert/parquet", ["nq", "nq/*"])
    for path, message in [
        ("set/x", "set/x does not exist"),
        ("typo/x", "404 not found"),
        ("set", "owner/name"),
    ]:
        with pytest.raises(UserError, match=message):
            resolve(f"hf://datasets/some/{path}")


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(
    st.sampled_from(
        [b"", *PACKED.values(), *(t.encode(e) for t in TEXTS.values() for e in ("utf8", "utf16"))]
    ),
    st.integers(0, 1200),
    st.integers(0, 40),
    st.binary(max_size=40),
)
def test_arbitrary_bytes_give_rows_or_one_line(tmp_path_factory, valid, start, length, noise):
    start %= len(valid) + 1
    try:
        rows = read(tmp_path_factory.getbasetemp(), valid[:start] + noise + valid[start + length :])
    except UserError as error:
        assert "\n" not in str(error)
    else:
        assert rows and all(isinstance(row, dict) for row in rows)
