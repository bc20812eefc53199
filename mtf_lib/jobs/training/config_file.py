"""A run's `config.gin`: its bindings, below a header with a version and a checksum."""

import hashlib
import re

from mtf_lib.system import files, stored, text_files

CONFIG_FILE = "config.gin"
FORMAT_VERSION = 2
_TITLE = "# mtf_lib configuration, format version"
_CHECKSUM = "# Delete this line to edit the file by hand. SHA-256:"


def _checksum(bindings: str) -> str:
    return hashlib.sha256(bindings.strip().encode()).hexdigest()


def with_header(bindings: str) -> str:
    """The whole text of a `config.gin` that holds `bindings`."""
    return f"{_TITLE} {FORMAT_VERSION}\n{_CHECKSUM} {_checksum(bindings)}\n\n{bindings}"


def is_unedited(content: bytes) -> bool:
    """Whether a `config.gin` still has the header and the checksum that it was saved with."""
    text = content.decode(errors="replace")
    _, _, bindings = text.partition("\n\n")
    return text == with_header(bindings)


def is_foreign(model_dir: str) -> bool:
    """Whether the folder has a `config.gin` that no run wrote."""
    content = files.read_if_present(f"{model_dir}/{CONFIG_FILE}")
    return content is not None and _TITLE.encode() not in content


def read_config(model_dir: str) -> str | None:
    """The checked text of a run's `config.gin`, or None if it has none."""
    path = f"{model_dir}/{CONFIG_FILE}"
    content = files.read_if_present(path)
    if content is None:
        return None
    text = text_files.decode_text(path, content)
    version = re.search(rf"^{_TITLE} (\d+)", text, re.MULTILINE)
    if version:
        stored.check_version(path, int(version[1]), FORMAT_VERSION)
    has_bindings = re.search(r"^\s*[^#\s]", text, re.MULTILINE)
    if not has_bindings:
        raise stored.DamagedError(f"{path} is damaged: it binds nothing.")
    checksum = re.search(rf"^{_CHECKSUM} ?(.*)", text, re.MULTILINE)
    if checksum and checksum[1].strip() != _checksum(text[checksum.end() :]):
        raise stored.DamagedError(
            f"{path} is damaged: it has changed since it was written. To change a setting, give "
            "--gin_param. If you have edited the file on purpose, delete the line of its SHA-256."
        )
    return text
