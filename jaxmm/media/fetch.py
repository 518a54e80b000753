"""Reads the media that http, https and file URLs name, from the places that are allowed."""

import asyncio
import base64
import ipaddress
import re
import socket
import ssl
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import httpx

from jaxmm.common.units import GIB, MIB, format_bytes
from jaxmm.errors import RequestError
from jaxmm.media.parts import IMAGE, MediaPart, has_frames, naming, sources_of

SECONDS = 20  # for all of a request's images
IMAGE_BYTES = 64 * MIB
REQUEST_BYTES = 256 * MIB  # of images
CLIP_SECONDS = 120  # for all of its videos, recordings and PDFs
CLIP_BYTES = GIB  # for each of those, and for all
_AT_ONCE = 8
_REDIRECTS = 5
_CONNECT_SECONDS = 5  # then the host's next address is tried
_URL = re.compile("(https?|file):", re.IGNORECASE)
_HEADERS = {"Accept-Encoding": "identity", "User-Agent": "jaxmm"}
_GZIP_WINDOW_BITS = 16 + zlib.MAX_WBITS
_TRANSFER_ERRORS = (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, zlib.error)
_GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_PROTOCOL_USE = ipaddress.ip_network("192.0.0.0/24")  # which early versions of Python 3.12 miss


# Counts more host memory for a request, or refuses it.
type CountBytes = Callable[[int], None]


def is_url(source: Any) -> bool:
    return isinstance(source, str) and bool(_URL.match(source))


def has_urls(parts: list[MediaPart]) -> bool:
    return any(is_url(source) for part in parts for source in sources_of(part))


def is_public(text: str) -> bool:
    """Whether an IP address is public. An IPv6 one that carries an IPv4 one is judged by that."""
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv4Address):
        return address.is_global and not (address.is_multicast or address in _PROTOCOL_USE)
    carried = address.ipv4_mapped or address.sixtofour
    if address in _NAT64:
        carried = ipaddress.IPv4Address(address.packed[-4:])
    if carried is not None:
        return is_public(str(carried))
    return address in _GLOBAL_UNICAST and address.is_global and not address.teredo


class _Allowance:
    """The time and the bytes that one request may still spend on its images, or on its clips."""

    def __init__(self, count: CountBytes, *, for_images: bool) -> None:
        self.for_images = for_images
        self.seconds = SECONDS if for_images else CLIP_SECONDS
        self.deadline = asyncio.get_running_loop().time() + self.seconds
        self.each_bytes = IMAGE_BYTES if for_images else CLIP_BYTES
        self._all_bytes = REQUEST_BYTES if for_images else CLIP_BYTES
        self._spent = 0
        self._count = count

    def spend(self, more: int, file_total: int) -> None:
        """Counts `more` bytes of a file, which is now known to have `file_total` at least."""
        noun = "image" if self.for_images else "file"
        self._spent += more
        if file_total > self.each_bytes:
            raise RequestError(f"the {noun} is over the limit of {format_bytes(self.each_bytes)}")
        if self._spent > self._all_bytes:
            limit = format_bytes(self._all_bytes)
            raise RequestError(f"the request's {noun} URLs are over the limit of {limit} in all")
        self._count(more)


class Fetcher:
    def __init__(self, domains: Sequence[str], folder: str | None) -> None:
        self._domains = {_normalize_host(domain) for domain in domains}
        self._folder = Path(folder).expanduser().resolve() if folder else None

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return httpx.create_ssl_context()

    async def fetch(self, parts: list[MediaPart], count: CountBytes) -> list[MediaPart]:
        """The parts with bytes in place of URLs."""
        if not has_urls(parts):
            return parts
        for_images = _Allowance(count, for_images=True)
        for_clips = _Allowance(count, for_images=False)
        at_once = asyncio.Semaphore(_AT_ONCE)

        async def fetch_one(part: MediaPart, url: str) -> bytes | Path:
            allowance = for_images if part.kind == IMAGE or has_frames(part) else for_clips
            with naming(part), _as_request_errors(allowance.seconds):
                async with asyncio.timeout_at(allowance.deadline), at_once:
                    if url.lower().startswith("file:"):
                        return await asyncio.to_thread(self._read, url, allowance)
                    return await self._download(httpx.URL(url), allowance)

        # By the kind of part and the URL, so that each is fetched once.
        tasks: dict[tuple[str, bool, str], asyncio.Task[bytes | Path]] = {}
        for part in parts:
            for url in filter(is_url, sources_of(part)):
                if (part.kind, has_frames(part), url) not in tasks:
                    task = asyncio.create_task(fetch_one(part, url))
                    tasks[part.kind, has_frames(part), url] = task
        try:
            await asyncio.gather(*tasks.values())
        finally:
            for task in tasks.values():
                task.cancel()

        def fetched(part: MediaPart) -> MediaPart:
            sources = [
                tasks[part.kind, has_frames(part), source].result() if is_url(source) else source
                for source in sources_of(part)
            ]
            return part._replace(source=sources if has_frames(part) else sources[0])

        return [fetched(part) for part in parts]

    async def _download(self, url: httpx.URL, allowance: _Allowance) -> bytes:
        for _ in range(1 + _REDIRECTS):
            # A new transport each time: it pools by address, and would skip the next name's check.
            async with httpx.AsyncHTTPTransport(verify=self._tls) as transport:
                response = await self._get(
                    transport, url, "image/*" if allowance.for_images else "*/*"
                )
                if not response.has_redirect_location:
                    return await _read_body(response, allowance)
                url = url.join(response.headers["location"])
        raise RequestError(f"the URL redirects more than {_REDIRECTS} times")

    async def _get(
        self, transport: httpx.AsyncHTTPTransport, url: httpx.URL, accept: str
    ) -> httpx.Response:
        """Connects to an address that was checked, so a second DNS answer can change nothing."""
        host = url.raw_host.decode()
        headers = {**_HEADERS, "Accept": accept, "Host": url.netloc.decode()}
        if url.userinfo:
            pair = f"{url.username}:{url.password}".encode()
            headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
        extensions = {"sni_hostname": host, "timeout": {"connect": _CONNECT_SECONDS}}

        async def send(address: str) -> httpx.Response:
            direct = url.copy_with(host=address)
            request = httpx.Request("GET", direct, headers=headers, extensions=extensions)
            return await transport.handle_async_request(request)

        addresses = await self.addresses(url)
        for address in addresses[:-1]:
            with suppress(httpx.ConnectError, httpx.ConnectTimeout):
                return await send(address)
        return await send(addresses[-1])

    async def addresses(self, url: httpx.URL) -> list[str]:
        """The IP addresses of a URL's host. It refuses a host that is not allowed."""
        host = _normalize_host(url.raw_host.decode())
        has_valid_port = url.port is None or 0 <= url.port < 2**16
        if url.scheme not in ("http", "https") or not host or not has_valid_port:
            raise RequestError("the URL, or one that it redirects to, is not a valid web address")
        if self._domains and host not in self._domains:
            raise RequestError("the URL's host is not among the --allowed-media-domains")
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
        addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))
        if not (self._domains or all(map(is_public, addresses))):
            raise RequestError("the URL's host is not public; --allowed-media-domains can allow it")
        return addresses

    def _read(self, url: str, allowance: _Allowance) -> bytes | Path:
        if self._folder is None:
            raise RequestError("file URLs need --allowed-local-media-path")
        path = _file_under(self._folder, url)
        if path is None:  # one answer for every cause, which tells nothing of other folders
            raise RequestError("there is no such file under --allowed-local-media-path")
        if not allowance.for_images:
            return path  # a clip is read a little at a time
        size = path.stat().st_size
        allowance.spend(size, size)
        with path.open("rb") as file:
            return file.read(size)


@contextmanager
def _as_request_errors(seconds: float) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise RequestError(f"fetching took over the limit of {seconds} s") from None
    except RequestError:
        raise
    except _TRANSFER_ERRORS as error:
        # Only the kind is told, since the text may hold an address.
        raise RequestError(f"the URL cannot be fetched ({type(error).__name__})") from None


async def _read_body(response: httpx.Response, allowance: _Allowance) -> bytes:
    if response.status_code != 200:
        raise RequestError(f"the URL answered with status {response.status_code}")
    allowance.spend(0, int(response.headers.get("content-length", 0)))
    # Object stores send a file as it was stored, whatever they are asked for. It is inflated here
    # so that the limit holds within each chunk.
    gzipped = response.headers.get("content-encoding") == "gzip"
    inflater = zlib.decompressobj(_GZIP_WINDOW_BITS)
    data = bytearray()
    async for received in response.aiter_raw():
        chunk = received
        if gzipped:
            chunk = inflater.decompress(received, allowance.each_bytes + 1 - len(data))
        data += chunk
        allowance.spend(max(len(chunk), len(received)), len(data))
    return bytes(data)


def _file_under(folder: Path, url: str) -> Path | None:
    """The file that a URL names, if it lies in the folder once links are followed."""
    parts = urlsplit(url)
    try:
        path = Path(unquote(parts.path, errors="surrogateescape")).resolve()
    except RuntimeError:  # a loop of links
        return None
    if parts.netloc in ("", "localhost") and path.is_relative_to(folder) and path.is_file():
        return path
    return None


def _normalize_host(host: str) -> str:
    return host.lower().strip("[]").removesuffix(".")
