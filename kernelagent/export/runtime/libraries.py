"""Loads a built extension once more, so that each layer has static variables of its own."""

import importlib.util
import itertools
import re
import struct
import tempfile
from pathlib import Path
from typing import Any

# What these register is known to the whole process, and can't be registered twice.
_REGISTERS = re.compile(r"TORCH_LIBRARY|RegisterOperators|\b(class_|enum_|register_exception|bind_vector|bind_map)\b")
_COPIES = itertools.count(1)
_SHT_DYNSYM = 11
_STB_WEAK = 2
_STB_GNU_UNIQUE = 10


def private_copy(extension: Any, source: str) -> Any:
    """The extension itself, if it can't be loaded twice."""
    file = getattr(extension, "__file__", None)
    if file is None or _REGISTERS.search(source):
        return extension
    # Beside the original, since programs may be forbidden in the folder for temporary files.
    with tempfile.TemporaryDirectory(dir=Path(file).parent) as folder:
        path = Path(folder, Path(file).name)
        path.write_bytes(_without_unique_symbols(Path(file).read_bytes()))
        # pybind11 hands out the same module again for the same name.
        name = f"_copy{next(_COPIES)}.{extension.__spec__.name.rpartition('.')[2]}"
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return module


def _without_unique_symbols(library: bytes) -> bytearray:
    """g++ marks the static variables of templates and inline functions so that all libraries share them."""
    elf = bytearray(library)
    headers, header_bytes, count = struct.unpack_from("=Q10xHH", elf, 0x28)
    for header in range(headers, headers + count * header_bytes, header_bytes):
        kind, start, length, symbol_bytes = struct.unpack_from("=4xI16xQQ16xQ", elf, header)
        if kind == _SHT_DYNSYM:
            for info in range(start + 4, start + length, symbol_bytes):
                if elf[info] >> 4 == _STB_GNU_UNIQUE:
                    elf[info] = _STB_WEAK << 4 | elf[info] & 0xF
    return elf
