"""The functions that the write guard replaces. Each is patched with `Point.wrap_on_import`."""

from oomdoc.compat.patches import Point


def _points(owner: str, names: str) -> tuple[Point, ...]:
    return tuple(Point(owner, name) for name in names.split())


# Uploads
HTTP_REQUEST = Point("http.client:HTTPConnection", "putrequest")
_HTTPX_PACKAGES = ("httpx", "httpx2")
HTTPX_REQUESTS = tuple(Point(f"{package}:HTTPTransport", "handle_request") for package in _HTTPX_PACKAGES)
HTTPX_ASYNC_REQUESTS = tuple(
    Point(f"{package}:AsyncHTTPTransport", "handle_async_request") for package in _HTTPX_PACKAGES
)
AIOHTTP_REQUEST = Point("aiohttp.client:ClientSession", "_request")
SOCKET_SENDS = (
    *_points("socket:socket", "send sendall"),
    *_points("ssl:SSLSocket", "send write"),
    Point("ssl:SSLObject", "write"),
)
HUB_API = "huggingface_hub.hf_api"
HUB_CARD_LOAD = Point("huggingface_hub.repocard", "hf_hub_download")
XET_UPLOADS = _points("hf_xet", "upload_files upload_bytes") + _points("hf_xet:XetSession", "new_upload_commit")

# Reads
SOCKET_CONNECTS = _points("socket:socket", "connect connect_ex")
DOWNLOADS = (
    *_points("huggingface_hub.file_download", "hf_hub_download _cache_commit_hash_for_specific_revision"),
    Point("huggingface_hub._snapshot_download", "snapshot_download"),
    Point("datasets.utils.file_utils", "cached_path"),
    *_points("torch.hub", "load_state_dict_from_url _get_cache_or_reload download_url_to_file"),
    Point("timm.models._hub", "get_cache_dir"),
)

# Trackers
TRACKER_STARTS = (Point("wandb", "init"), Point("swanlab", "init"))
WANDB_LOGIN = Point("wandb", "login")

# Connections, signals and child processes, where there is no native guard
LOOK_UP_HOST = Point("socket", "getaddrinfo")
CONNECT_OR_ERRNO = Point("socket:socket", "connect_ex")
KILL, KILL_GROUP = _points("os", "kill killpg")
NATIVE_CLIENTS = (
    Point("psycopg2", "connect"),
    Point("psycopg.connection:Connection", "_connect_gen"),
    Point("MySQLdb.connections:Connection", "__init__"),
    Point("pyodbc", "connect"),
    Point("pycurl", "Curl"),
    Point("zmq.sugar.socket:Socket", "connect"),
    *_points("grpc", "insecure_channel secure_channel"),
    *_points("grpc.aio", "insecure_channel secure_channel"),
)
POPEN = Point("subprocess:Popen", "__init__")
SYSTEM = Point("os", "system")

# Files, where there is no native guard
OPENS = (Point("builtins", "open"), Point("io", "open"))
OLD_PATHLIB = "pathlib:_NormalAccessor"  # Python 3.10 holds on to the functions of `os` there

# Native code that opens a path itself, with that argument's position and keyword
NATIVE_READERS = (
    (Point("torch.serialization", "load"), 0, "f"),
    (Point("torch.jit._serialization", "load"), 0, "f"),
    (Point("safetensors", "safe_open"), 0, "filename"),
    (Point("tokenizers:Tokenizer", "from_file"), 0, "path"),
    (Point("pyarrow", "memory_map"), 0, "path"),
    (Point("pyarrow.parquet", "read_table"), 0, "source"),
    (Point("pandas.io.parquet", "read_parquet"), 0, "path"),
    (Point("cv2", "imread"), 0, "filename"),
)
NATIVE_WRITERS = (
    (Point("torch.serialization", "save"), 1, "f"),
    (Point("torch.jit._script:RecursiveScriptModule", "save"), 1, "f"),
    (Point("torch.jit._script:ScriptModule", "save"), 1, "f"),
    (Point("torch._C:ScriptFunction", "save"), 1, "filename"),
    (Point("safetensors", "serialize_file"), 1, "filename"),
    (Point("tokenizers:Tokenizer", "save"), 1, "path"),
    (Point("pyarrow.parquet:ParquetWriter", "__init__"), 1, "where"),
    (Point("pandas.io.parquet", "to_parquet"), 1, "path"),
    (Point("cv2", "imwrite"), 0, "filename"),
)
SQLITE_CONNECTS = (Point("sqlite3", "connect"), Point("sqlite3.dbapi2", "connect"))
HDF5_OPEN = Point("h5py:File", "__init__")
