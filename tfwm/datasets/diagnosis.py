"""Says what a file really is, where that is not what its name promises."""

import codecs
import errno
import re
from pathlib import Path

import filetype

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
_CONVERT = "Save the signals that you need as CSV or Parquet, with"
# Recordings that tfwm does not read.
RECORDINGS = {
    b"MATLAB 5.0 MAT": f"a MATLAB MAT-file. {_CONVERT} writetable or writematrix",
    b"MATLAB 7.3 MAT": f"a MATLAB MAT-file. {_CONVERT} writetable or writematrix",
    b"\x89MCAP": f"an MCAP recording. {_CONVERT} PlotJuggler or the mcap package",
    b"#ROSBAG V": f"a ROS bag. {_CONVERT} 'rostopic echo -p'",
    b"ULog\x01\x12\x35": f"a PX4 ULog file. {_CONVERT} pyulog's ulog2csv",
}
# What the filetype package does not know, or would call an archive.
OTHER_FORMATS = RECORDINGS | {
    b"\x93NUMPY": "a single NumPy array",
    b"\x89HDF": "HDF5",
    b"PK\x03\x04": "a zip or .npz archive",
    b"PAR1": "a Parquet table",
    b"\xd0\xcf\x11\xe0": "an old Office file, such as .xls. Save it as .xlsx",
    bytes(HEAD_BYTES): "zeros at its start, as an unfinished download leaves",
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


def is_text(head: bytes) -> bool:
    is_utf_16 = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return bool(head) and (is_utf_16 or not re.search(rb"[\x00-\x08]", head))


def identify(head: bytes) -> str | None:
    """What a file that starts like this is, to follow the words "it is"."""
    if not head:
        return "empty"
    for magic, what in OTHER_FORMATS.items():
        if head.ljust(HEAD_BYTES, b"\0").startswith(magic):
            return what
    if re.fullmatch(rb"[\s -~]+", head):
        return f"text that starts {head[:40].decode()!r}"
    if kind := filetype.archive_match(head):
        return f"of the type {kind.mime}. Unpack or convert it first"
    return None


def refuse_recording(path: Path) -> None:
    """MATLAB's newer files are HDF5 inside, and its oldest have no magic number."""
    head = require_content(path)
    if head.startswith(tuple(RECORDINGS)):
        raise UsageError(f"{path} is {identify(head)}.")
    if path.suffix.lower() == ".mat" and not identify(head):
        raise UsageError(f"{path} is {RECORDINGS[b'MATLAB 5.0 MAT']}.")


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
