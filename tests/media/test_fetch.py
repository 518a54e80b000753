"""Only servers that these tests start are ever connected to."""

import asyncio
import shutil
import socket
import ssl
import subprocess
import time

import pytest

from jaxmm import RequestError
from jaxmm.media import fetch
from jaxmm.media.parts import MediaPart
from tests.media_server import PICTURE, media_server


@pytest.fixture(scope="module")
def site():
    with media_server() as site:
        yield site


def get(*urls, domains=("127.0.0.1",), folder=None):
    parts = [MediaPart(f"part {index}", url) for index, url in enumerate(urls)]
    fetching = fetch.Fetcher(domains, folder).fetch(parts, lambda size: None)
    return [part.source for part in asyncio.run(asyncio.wait_for(fetching, 30))]


NOT_PUBLIC = """
127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.169.254 100.64.0.1 192.0.0.192
198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 fe80::1 fe80::1%lo fd00:ec2::254 fec0::1
ff0e::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::a9fe:a9fe 2002:7f00:1:: 2001::1 2001:db8::1
"""


@pytest.mark.parametrize("address", NOT_PUBLIC.split())
def test_addresses_that_are_not_public(address):
    assert not fetch.is_public(address)


@pytest.mark.parametrize(
    "address", ["8.8.8.8", "2606:4700::1", "::ffff:1.1.1.1", "64:ff9b::101:101"]
)
def test_addresses_that_are_public(address):
    assert fetch.is_public(address)


def test_redirects_are_followed_and_a_repeated_url_is_fetched_once(site):
    site.seen.clear()
    url = f"{site.url}/to?/gzip"
    assert get(url, b"bytes", url) == [PICTURE, b"bytes", PICTURE]
    assert len(site.seen) == 2


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"])
def test_a_host_that_is_not_public_is_refused_before_any_connection(site, host):
    site.seen.clear()
    with pytest.raises(RequestError, match=r"^part 0: .*not public; --allowed-media-domains"):
        get(f"http://{host}:{site.port}/picture", domains=())
    assert not site.seen


def test_each_redirect_is_checked_again(site, monkeypatch):
    site.seen.clear()
    with pytest.raises(RequestError, match="not among the --allowed-media-domains"):
        get(f"{site.url}/to?http://localhost:{site.port}/picture")
    answers = iter([True, False])  # the first host passes for a public one
    monkeypatch.setattr(fetch, "is_public", lambda _: next(answers))
    with pytest.raises(RequestError, match="not public"):
        get(f"{site.url}/to?/picture", domains=())
    assert [path.split("?")[0] for path, _ in site.seen] == ["/to", "/to"]


@pytest.fixture
def lookups(monkeypatch):
    """Names under .test are at 127.0.0.1. It lists those that were looked up."""
    asked, real = [], socket.getaddrinfo

    def resolve(host, *rest, **options):
        asked.extend([host] * (host != "127.0.0.1"))
        return real("127.0.0.1", *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return asked


def test_it_connects_to_the_address_that_it_checked(site, lookups):
    assert get(f"http://Pics.test:{site.port}/picture", domains=["pics.test"]) == [PICTURE]
    assert lookups == ["pics.test"] and site.seen[-1][1] == f"pics.test:{site.port}"


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_https_checks_the_certificate_against_the_name(tmp_path, lookups, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=pics.test -addext"
    names = "subjectAltName=DNS:pics.test"
    subprocess.run([*command.split(), names, "-keyout", key, "-out", certificate], check=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with media_server(tls) as site:
        domains = ["pics.test", "other.test"]
        assert get(f"https://pics.test:{site.port}/picture", domains=domains) == [PICTURE]
        with pytest.raises(RequestError, match="ConnectError"):
            get(f"https://other.test:{site.port}/picture", domains=domains)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/missing", "status 404"),
        ("/loop", "redirects more than 5"),
        ("/to?file:///etc/hostname", "not a valid web address"),
        ("/endless", r"limit of 1\.0 MiB"),
        ("/huge", r"limit of 1\.0 MiB"),
        ("/drip", "limit of 1 s"),
        ("/cut", "cannot be fetched"),
    ],
)
def test_a_bad_answer_is_refused_within_the_deadline(site, monkeypatch, path, message):
    monkeypatch.setattr(fetch, "SECONDS", 1 if path == "/drip" else 20)
    monkeypatch.setattr(fetch, "IMAGE_BYTES", 2**20)
    started = time.monotonic()
    with pytest.raises(RequestError, match=f"^part 1: .*{message}") as caught:
        get(f"{site.url}/picture", site.url + path)
    assert "127.0.0.1" not in str(caught.value) and time.monotonic() - started < 15


def test_a_requests_urls_share_one_allowance(site, monkeypatch):
    monkeypatch.setattr(fetch, "REQUEST_BYTES", 3 * len(PICTURE))
    urls = [f"{site.url}/picture?{index}" for index in range(4)]
    assert get(*urls[:3]) == [PICTURE] * 3
    with pytest.raises(RequestError, match="in all"):
        get(*urls)


def test_files_are_read_only_under_the_allowed_folder(tmp_path):
    folder, secret = tmp_path / "media", tmp_path / "media-secret"
    folder.mkdir()
    secret.write_bytes(b"secret")
    (folder / "a b.png").write_bytes(PICTURE)
    for name, target in (("in", folder / "a b.png"), ("out", secret), ("loop", folder / "loop")):
        (folder / name).symlink_to(target)
    (tmp_path / "alias").symlink_to(folder)

    base = folder.as_uri()
    assert get(f"{base}/a%20b.png", f"{base}/in", folder=tmp_path / "alias") == [PICTURE] * 2
    for tail in ("/out", "/../media-secret", "/%2e%2e/media-secret", "-secret", "/loop", "", "/no"):
        with pytest.raises(RequestError, match="no such file under"):
            get(base + tail, folder=folder)
    with pytest.raises(RequestError, match="need --allowed-local-media-path"):
        get(f"{base}/in")
