"""The limits of one server. `labview_bridge/protocol.md` states the same figures, and a test compares them."""

MAX_MESSAGE_BYTES = 64 * 2**20
MAX_FRAME_BYTES = 65 * 2**20  # above it ZeroMQ disconnects with no reply; up to it the server sends an error
MAX_BUFFERED_BYTES = 5 * MAX_MESSAGE_BYTES  # of one endpoint's messages together
MAX_PEER_BYTES = 2 * MAX_FRAME_BYTES  # that ZeroMQ buffers for one connection
MAX_GROWTH_BYTES = 512 * 2**20  # of the process, while a ZeroMQ connection completes no message
MIN_PROGRESS_BYTES = 2**16  # a message that advances by less within the timeout has stalled
MEMORY_PRESSURE_TIMEOUT_S = 2.0  # replaces the idle timeout while other connections need the memory
MAX_HTTP_BUFFER_BYTES = 3 * 2**18  # of headers, and of pipelined requests
MAX_HTTP_HEADERS = 48
MAX_UPLOAD_BYTES = 2**30
MAX_UPLOAD_S = 600
MAX_UPLOADS = 64  # concurrent
MAX_TEXT_BYTES = 2048
MAX_EXTRAS_BYTES = 2**18
MAX_CHANNELS = 64  # of one part
MAX_OPEN_CHANNELS = 1024  # of all open parts and monitors together
MAX_CONNECTIONS = 256  # of each endpoint; a new one evicts an idle one
MIN_RATE_HZ, MAX_RATE_HZ = 100, 10_000_000
MAX_PART_S = 86_400
MAX_GAPS = 1000  # in one channel of a part
IDLE_TIMEOUT_S = 60.0  # without a request, after which a part ends in `error`
RETRY_CACHE_CHUNKS = 256  # of each stream, for retries
RETRY_CACHE_PARTS = 4096  # for retries of the request that ended them
RETRY_CACHE_TTL_S = 120.0
MAX_RECORD_ATTEMPTS = 100
