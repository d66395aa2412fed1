"""Packs an export and its built libraries as a wheel."""

import base64
import hashlib
import io
import keyword
import re
import sys
import sysconfig
import zipfile
from pathlib import Path

from kernelagent.errors import UsageError

_VERSION = "1.0"
# For any Python: one that the libraries don't suit builds them from their source.
_TAG = f"py3-none-{re.sub(r'[-.]', '_', sysconfig.get_platform())}"


def wheel_path(output: Path) -> Path:
    """For `-o DIR/NAME`."""
    name = output.name
    is_taken = keyword.iskeyword(name) or name in sys.stdlib_module_names or name.lower() == "torch"
    if is_taken or not re.fullmatch(r"[A-Za-z](_?[A-Za-z0-9])*", name):
        raise UsageError(f"{name!r} can't be the name of the wheel's package. Pass -o DIR/NAME, such as dist/fast_mlp.")
    return output.with_name(f"{name.lower()}-{_VERSION}-{_TAG}.whl")


def build_wheel(name: str, source: str, libraries: dict[str, bytes]) -> bytes:
    """`libraries` are by their path below the package's `build` folder."""
    info = f"{name.lower()}-{_VERSION}.dist-info"
    metadata = (
        f"Metadata-Version: 2.1\nName: {name}\nVersion: {_VERSION}\nRequires-Python: >=3.11\nRequires-Dist: torch\n"
    )
    files = {
        f"{name}/__init__.py": source.encode(),
        **{f"{name}/build/{path}": library for path, library in libraries.items()},
        f"{info}/METADATA": metadata.encode(),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nGenerator: kernelagent\nRoot-Is-Purelib: false\nTag: {_TAG}\n".encode(),
    }
    record = "".join(f"{path},sha256={_hash(content)},{len(content)}\n" for path, content in files.items())
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for path, content in files.items():
            archive.writestr(path, content)
    return buffer.getvalue()


def _hash(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
