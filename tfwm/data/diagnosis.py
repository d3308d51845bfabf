"""Says what a file really is, where that is not what its name promises."""

import errno
import re
from pathlib import Path

from tfwm.core.errors import UsageError

HEAD_BYTES = 512

# What a clone or a download leaves in place of the file.
STAND_INS = {
    rb"version https://(git-lfs|hawser)\.github\.com/spec/": (
        "a Git LFS pointer, not the data. Run 'git lfs install' and 'git lfs pull' in its "
        "repository, or download the file itself."
    ),
    rb"# xet version": "a Xet pointer, not the data. Download the file itself.",
    rb"[./]*(git/)?annex/objects/": (
        "a git-annex pointer, not the data. Run 'git annex get' in its repository."
    ),
    rb"(?is)(<\?xml.*?>\s*)?(<!--.*?-->\s*)*<(!doctype html|html|head|body|meta|title|script)\b": (
        "an HTML page, not the data: the download got an error, login or preview page. "
        "Download it from a direct link to the file."
    ),
    rb'(<\?xml.*?>\s*)?<Error>|\{\s*"error"\s*:|Entry not found|\d{3}:? (Not Found|Forbidden)': (
        "a server's error message, not the data. Check the address and your access to it, then "
        "download it again."
    ),
}
OTHER_FORMATS = {
    rb"\x1f\x8b": "compressed with gzip, so unpack it first",
    rb"BZh": "compressed with bzip2, so unpack it first",
    rb"\xfd7zXZ": "compressed with xz, so unpack it first",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd, so unpack it first",
    rb"7z\xbc\xaf|Rar!|(?s:.){257}ustar": "an archive, so unpack it first",
    rb"\x93NUMPY": "a single NumPy array",
    rb"\x89HDF": "HDF5",
    rb"PK\x03\x04": "a zip or .npz archive",
    rb"PAR1": "a Parquet table",
    rb"\x00+\Z": "zeros at its start, as an unfinished download leaves",
}
SYSTEM_ADVICE = {
    errno.ENOENT: "It is missing; the copy or download of the dataset may be incomplete.",
    errno.EACCES: "Give yourself permission to read it.",
    errno.EISDIR: "A file belongs there.",
    errno.EAGAIN: "Another program has it locked; wait until that has closed it.",
    errno.EMFILE: "Raise the limit with 'ulimit -n'.",
}


def require_content(path: Path) -> bytes:
    """The first bytes of a file, once it is known to be there, and not a stand-in for another."""
    require_target(path)
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} must be a file, but is a folder, a pipe or a device.")
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    refuse_stand_in(head, path)
    return head


def require_target(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise UsageError(
            f"{path} is a link to {path.readlink()}, which is missing. Fetch what it links to, "
            "or copy the dataset with its links resolved, as 'cp -rL' does."
        )


def refuse_stand_in(head: bytes, name: object) -> None:
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    for pattern, what in STAND_INS.items():
        if re.match(pattern, text):
            raise UsageError(f"{name} is {what}")


def identify(head: bytes) -> str | None:
    """What a file that starts like this is, to follow the words "it is"."""
    for pattern, what in OTHER_FORMATS.items():
        if re.match(pattern, head):
            return what
    if re.fullmatch(rb"[\s -~]+", head):
        return f"text that starts {head[:40].decode()!r}"
    return None if head else "empty"


def refuse_other_format(path: Path, magic: bytes, format: str) -> None:
    """Refuses a file that lacks the format's magic number and is plainly something else."""
    head = require_content(path)
    if not head.startswith(magic) and (what := identify(head)):
        raise UsageError(f"{path} is not {format}: it is {what}.")


def explain(error: Exception, what: object) -> UsageError:
    """Why a library could not read `what`. They raise errors of every type on damaged input."""
    if isinstance(error, OSError) and error.errno in SYSTEM_ADVICE:
        return UsageError(f"Could not read {what} ({error.strerror}). {SYSTEM_ADVICE[error.errno]}")
    reason = str(error).strip().partition("\n")[0]
    advice = "It may be truncated or damaged; download or export it again."
    if isinstance(error, NotImplementedError):
        advice = "It uses a codec or feature that is not supported here; export it without."
    return UsageError(f"Could not read {what} ({type(error).__name__}: {reason}). {advice}")
