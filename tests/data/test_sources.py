import io
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from evenband.benchmark.datasets import readers
from evenband.benchmark.datasets.sources import Source, SourceFile
from evenband.errors import EvenbandError

VALID_CSV = "a,b,y\n1,2,3\n4,5,6\n"


def build_archive(text, member="deep/toy.csv"):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr(member, text)
    return content.getvalue()


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A publisher's directory, served on this machine, and the source that points at it."""
    monkeypatch.delenv("EVENBAND_DATA", raising=False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    directory = tmp_path / "site"
    directory.mkdir()
    server = ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)
    )
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/toy+data.zip"
    yield (
        directory / "toy+data.zip",
        partial(Source, "toy", "", url, "toy.csv", readers.read_concrete, 2, 2, 9),
    )
    server.shutdown()
    server.server_close()


def test_a_file_is_downloaded_once(site, tmp_path):
    published, source = site
    published.write_bytes(build_archive(VALID_CSV))
    path = source().fetch(tmp_path / "cache")
    published.unlink()
    assert source().fetch(tmp_path / "cache") == path == tmp_path / "cache" / "toy+data.zip"
    assert SourceFile(source(), path).load_table().y.tolist() == [3, 6]


def test_the_data_directory_takes_precedence_over_a_download(site, tmp_path, monkeypatch):
    (tmp_path / "toy+data.zip").write_bytes(build_archive(VALID_CSV))
    monkeypatch.setenv("EVENBAND_DATA", str(tmp_path))
    assert site[1]().fetch(tmp_path / "cache") == tmp_path / "toy+data.zip"


def test_a_failed_download_names_the_url_and_the_directory(site, tmp_path):
    source = site[1]()
    with pytest.raises(EvenbandError) as error:
        source.fetch(tmp_path / "cache")
    assert f"Download {source.url} into {tmp_path / 'cache'}" in str(error.value)
    assert not list((tmp_path / "cache").iterdir())


def test_a_truncated_download_is_deleted(site, tmp_path, monkeypatch):
    published, source = site
    published.write_bytes(build_archive(VALID_CSV))
    with monkeypatch.context() as patch:
        patch.setattr(
            SimpleHTTPRequestHandler, "copyfile", lambda _, file, to: to.write(file.read(50))
        )
        with pytest.raises(EvenbandError, match="downloading it failed"):
            source().fetch(tmp_path / "cache")
    assert not list((tmp_path / "cache").iterdir())
    assert SourceFile(source(), source().fetch(tmp_path / "cache")).load_table().y.tolist() == [
        3,
        6,
    ]


def test_an_agreement_must_be_accepted_before_a_download(site, tmp_path):
    published, source = site
    published.write_bytes(build_archive(VALID_CSV))
    with pytest.raises(EvenbandError, match=r"under its terms.*accept_meps_agreement=true"):
        source(agreement="its terms").fetch(tmp_path / "cache")
    assert not (tmp_path / "cache").exists()
    assert source(agreement="its terms").fetch(tmp_path / "cache", agreed=True).is_file()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"<html>Not found</html>", "not a zip file"),
        (build_archive(VALID_CSV)[:-20], "not a zip file"),
        (build_archive(VALID_CSV, "other.csv"), "has no toy.csv"),
        (build_archive(""), "No columns"),
        (build_archive("a,b,y\n1,2,3\n"), "1 rows of 2 features, not 2 of 2"),
        (build_archive(VALID_CSV.replace("6", "7")), "sum to 10.000, not 9.000"),
        (build_archive(VALID_CSV.replace("5", "")), "1 missing cells"),
        (build_archive(VALID_CSV.replace("5", "five")), "five"),
        (build_archive(VALID_CSV.replace(",", ";")), "another separator"),
    ],
    ids=range(9),
)
def test_a_corrupt_file_names_the_cause_and_the_remedy(site, tmp_path, content, cause):
    source, path = site[1](), tmp_path / "toy+data.zip"
    path.write_bytes(content)
    with pytest.raises(EvenbandError, match=cause) as error:
        SourceFile(source, path).load_table()
    assert f"Download {source.url} again into {tmp_path}" in str(error.value)
