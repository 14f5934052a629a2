import pytest

from mskacnn.bridge.client import Client
from mskacnn.bridge.server import ANY_FREE_PORT, Server
from toy import build_toy_model


@pytest.fixture(scope="session")
def shared_server():
    with Server([build_toy_model()], ANY_FREE_PORT) as server:
        yield server


@pytest.fixture(params=[0, 1], ids=["zeromq", "plain"])
def endpoint(request, shared_server, caplog):
    for table in ("parts", "digests"):  # tests send the same samples and serials
        shared_server._handler.journal.query(f"DELETE FROM {table}", {})
    yield shared_server.endpoints[request.param]
    assert not [record for record in caplog.get_records("call") if record.exc_info]


@pytest.fixture
def client(endpoint):
    with Client(endpoint) as client:
        yield client
