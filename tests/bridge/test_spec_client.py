"""A client written from protocol.md alone: `struct` and a socket, and none of the package's code.

It speaks ZeroMQ's own framing by hand too (ZMTP 3.0), as a REQ socket would.
"""

import socket
import struct

import pytest

from toy import make_faulty_signal, make_good_signal


def pack_string(text):
    return struct.pack(">i", len(text)) + text.encode()


def pack_request(
    request_id, command, part_id="", channels=(), counts=(), first_sample=0, dt=0.0, rows=(), type_code="d"
):
    samples = struct.pack(">ii", len(rows), len(rows[0]) if rows else 0)
    samples += b"".join(struct.pack(f">{len(row)}{type_code}", *row) for row in rows)
    return b"".join(
        [
            struct.pack(">iqi", 1, request_id, command),
            pack_string(part_id) + pack_string("bench") + pack_string("SN1") + pack_string(""),
            struct.pack(">i", len(channels)),
            *(pack_string(name) + struct.pack(">d", dt) + pack_string("g") + struct.pack(">d", 0) for name in channels),
            struct.pack(">ddd?", 0, 0, 0, False) + pack_string(""),
            struct.pack(f">i{len(counts)}q", len(counts), *counts),
            struct.pack(">iqd", 0, first_sample, dt),
            samples + bytes(8) if type_code == "f" else bytes(8) + samples,
        ]
    )


class Reply:
    def __init__(self, data):
        self.remaining = data
        self.version, self.request_id, self.status, self.code = self.unpack("iq?i")
        self.source, self.part_id, (self.verdict,), self.reason = (
            self.read_text(),
            self.read_text(),
            self.unpack("i"),
            self.read_text(),
        )
        self.channels = self.read_array(
            lambda: (
                self.read_text(),
                *self.unpack("i"),
                self.read_text(),
                self.read_text(),
                *self.unpack("dqqdd"),
                self.read_doubles(),
            )
        )
        self.windows = self.read_array(lambda: (*self.unpack("iqqiid"), self.read_doubles()))
        self.models = self.read_array(
            lambda: (
                self.read_text(),
                self.read_text(),
                *self.unpack("di"),
                self.read_text(),
                self.read_text(),
                self.read_array(self.read_text),
            )
        )
        assert not self.remaining

    def unpack(self, layout):
        values, self.remaining = (
            struct.unpack_from(f">{layout}", self.remaining),
            self.remaining[struct.calcsize(f">{layout}") :],
        )
        return values

    def read_text(self):
        return self.unpack(f"{self.unpack('i')[0]}s")[0].decode()

    def read_doubles(self):
        return self.unpack(f"{self.unpack('i')[0]}d")

    def read_array(self, read_item):
        return [read_item() for _ in range(self.unpack("i")[0])]


def call_plain(stream, message):
    stream.write(struct.pack(">i", len(message)) + message)
    stream.flush()
    return stream.read(struct.unpack(">i", stream.read(4))[0])


def read_zeromq_frame(stream):
    is_long = stream.read(1)[0] & 2
    return stream.read(int.from_bytes(stream.read(8 if is_long else 1), "big"))


def perform_zeromq_handshake(stream):
    stream.write(b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0"))
    stream.flush()
    stream.read(64)
    ready = b"\x05READY\x0bSocket-Type" + pack_string("REQ")
    stream.write(bytes([4, len(ready)]) + ready)
    stream.flush()
    read_zeromq_frame(stream)


def call_zeromq(stream, message):
    stream.write(b"\x01\x00\x02" + struct.pack(">q", len(message)) + message)
    stream.flush()
    assert read_zeromq_frame(stream) == b""
    return read_zeromq_frame(stream)


@pytest.fixture
def call(endpoint):
    address = ("127.0.0.1", int(endpoint.rsplit(":", 1)[1]))
    with socket.create_connection(address, 30) as connection, connection.makefile("rwb") as stream:
        if is_zeromq := endpoint.startswith("tcp"):
            perform_zeromq_handshake(stream)
        yield lambda message: Reply((call_zeromq if is_zeromq else call_plain)(stream, message))


@pytest.mark.parametrize(("second", "type_code", "verdict"), [(make_good_signal, "f", 1), (make_faulty_signal, "d", 2)])
def test_a_part_is_scored(call, second, type_code, verdict):
    (model,) = call(pack_request(1, 1)).models
    assert (len(model[1]), *model[2:]) == (64, 12000, 4096, "g", "normal", ["normal", "outer_race"])

    dt, rows = 1 / 12000, [make_good_signal(2, 1).tolist(), second(2, 2).tolist()]
    part_id = call(pack_request(2, 2, channels=["de", "fe"], dt=dt)).part_id
    windows = []
    for first in range(0, 24000, 5000):
        chunk = [row[first : first + 5000] for row in rows]
        reply = call(pack_request(3 + first, 3, part_id, first_sample=first, dt=dt, rows=chunk, type_code=type_code))
        assert (reply.request_id, reply.part_id, reply.code, reply.verdict) == (3 + first, part_id, 0, 5)
        windows += reply.windows
    reply = call(pack_request(99, 4, part_id, counts=[24000, 24000]))

    assert (reply.verdict, reply.status) == (verdict, False)
    assert [channel[:2] for channel in reply.channels] == [("de", 1), ("fe", verdict)]
    starts = [window[1] for window in windows + reply.windows if window[0] == 1]
    assert starts == [0, 4096, 8192, 12288, 16384, 24000 - 4096]
    assert (
        call(pack_request(100, 5, channels=["de", "fe"], dt=dt, rows=rows, type_code=type_code)).channels
        == reply.channels
    )


def test_an_error_has_the_same_layout(call):
    reply = call(pack_request(7, 4, "no such part", counts=[1]))
    assert (reply.request_id, reply.status, reply.code, reply.verdict) == (7, True, 5105, 4)
    assert "Start a new part" in reply.source
