"""Server endpoints, the address allow list, and CURVE keys."""

import re
import socket
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from pathlib import Path
from typing import NamedTuple

from mskacnn.bridge.protocol.limits import MAX_CONNECTIONS
from mskacnn.errors import OutputError, UsageError
from mskacnn.files import exists, write_file_atomically, write_secret

DEFAULT_ENDPOINTS = ("tcp://127.0.0.1:5555", "plain://127.0.0.1:5556", "http://127.0.0.1:5557")
_ENDPOINT = re.compile(r"(tcp|plain|http)://(\[[0-9a-fA-F:.]+\]|[\w.*-]+):([0-9]{1,5}|\*)/?")
_HOST_ALIASES = {"localhost": "127.0.0.1", "*": "0.0.0.0"}
_KEY_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.ASCII)


class Endpoint(NamedTuple):
    scheme: str  # `tcp` is ZeroMQ, as ZeroMQ itself spells it; `plain` is TCP with a length prefix
    host: str
    port: int  # 0 lets the system choose

    @staticmethod
    def parse(text: str) -> Endpoint:
        if not (match := _ENDPOINT.fullmatch(text)) or (port := int(match[3].replace("*", "0"))) > 65535:
            raise UsageError(
                f"{text!r} is not an endpoint. Write http://HOST:PORT, plain://HOST:PORT for plain TCP, "
                "or tcp://HOST:PORT for ZeroMQ."
            )
        return Endpoint(match[1], _HOST_ALIASES.get(match[2], match[2].strip("[]")), port)

    @property
    def is_zeromq(self) -> bool:
        return self.scheme == "tcp"

    @property
    def is_http(self) -> bool:
        return self.scheme == "http"

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host

    def create_listening_socket(self) -> socket.socket:
        family = socket.AF_INET6 if self.is_ipv6 else socket.AF_INET
        return socket.create_server((self.host, self.port), family=family, backlog=MAX_CONNECTIONS)

    def __str__(self) -> str:
        return f"{self.scheme}://{f'[{self.host}]' if self.is_ipv6 else self.host}:{self.port}"


def parse_network(text: str) -> IPv4Network | IPv6Network:
    try:
        network = ip_network(text)
    except ValueError as error:
        raise UsageError(f"--allow: {error}. Write an address (10.0.0.7) or a network (10.0.0.0/24).") from None
    if network.prefixlen == 0:
        raise UsageError(f"--allow {text} would let in everybody. List the stations' addresses or their network.")
    return network


@dataclass(frozen=True)
class AccessPolicy:
    """The `allowed` networks apply to every endpoint, and the `keys` directory to every ZeroMQ endpoint."""

    allowed: tuple[IPv4Network | IPv6Network, ...] = ()
    keys: Path | None = None

    def check_endpoint(self, endpoint: Endpoint) -> None:
        """Raise `UsageError` if other machines could reach `endpoint` without an allow list or keys."""
        try:
            address = ip_address(endpoint.host)
        except ValueError:
            raise UsageError(f"{endpoint}: give the IP address of one of this PC's adapters, not a name.") from None
        if not (address.is_loopback or self.allowed or (self.keys and endpoint.is_zeromq)):
            curve_hint = ", or give them keys with `mskacnn keys` and --keys" if endpoint.is_zeromq else ""
            raise UsageError(
                f"{endpoint} can be reached from other machines. List the stations with --allow ADDRESS{curve_hint}."
            )

    def is_address_allowed(self, address: str) -> bool:
        peer = ip_address(address)
        peer = getattr(peer, "ipv4_mapped", None) or peer  # how an IPv6 socket sees an IPv4 station
        return not self.allowed or any(peer in network for network in self.allowed)

    def is_key_allowed(self, public_key: bytes) -> bool:
        """Search the key directory at each handshake, so that a key can be added without a restart."""
        for path in (self.keys / "clients").glob("*.key") if self.keys else ():
            with suppress(UsageError):  # one damaged file must not lock out the other stations
                if read_public_key(path) == public_key:
                    return True
        return False


def _read_keys(path: Path) -> tuple[bytes, bytes | None]:
    """Return the public key and the secret key, if any, of a certificate. Raise `UsageError` if it is invalid."""
    from zmq.auth import load_certificate

    try:
        keys = load_certificate(path)
    except (OSError, ValueError) as error:
        raise UsageError(f"{path}: is missing or holds no key. Make keys with `mskacnn keys`.") from error
    if any(key is not None and len(key) != 40 for key in keys):
        raise UsageError(f"{path}: is damaged, as a key has 40 characters. Copy it again.")
    return keys


def read_public_key(path: Path) -> bytes:
    return _read_keys(path)[0]


def read_key_pair(path: Path) -> tuple[bytes, bytes]:
    public, secret = _read_keys(path)
    if secret is None:
        raise UsageError(f"{path}: holds a public key only. Give the file that ends in .key_secret.")
    return public, secret


def generate_keys(directory: Path, stations: tuple[str, ...]) -> list[Path]:
    """Generate the server's and each station's missing CURVE keys, and return the new secret files."""
    for name in stations:
        if not _KEY_NAME.fullmatch(name):
            raise UsageError(f"{name!r} cannot name a key file. Use letters, digits, dots, dashes and underscores.")
    created_paths = []
    for public_path in [directory / "server.key", *(directory / "clients" / f"{name}.key" for name in stations)]:
        secret_path = public_path.with_suffix(".key_secret")
        if not exists(public_path) and not exists(secret_path):
            _write_key_pair(public_path, secret_path)
            created_paths.append(secret_path)
    return created_paths


def _write_key_pair(public_path: Path, secret_path: Path) -> None:
    import zmq

    if not zmq.has("curve"):
        raise OutputError("This build of ZeroMQ has no CURVE. Install pyzmq from a wheel, or use --allow.")
    public, secret = (key.decode() for key in zmq.curve_keypair())
    certificate = f'curve\n    public-key = "{public}"\n'
    write_secret(secret_path, f'{certificate}    secret-key = "{secret}"\n')
    with write_file_atomically(public_path) as temporary:
        temporary.write_text(certificate)
