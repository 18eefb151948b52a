"""Makes a folder for the user: whole or not at all, and never over anything of theirs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from cspbench.errors import UserError


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill, which is moved to `path` once it is complete."""
    target = path.resolve()
    if target.exists() and (target.is_file() or any(target.iterdir()) or target == Path.cwd()):
        raise UserError(f"{path} already exists. Name a new folder.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = TemporaryDirectory(prefix=".draft-", dir=target.parent)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise UserError(f"Cannot make the folder {path}: {error.strerror}.") from None
    with scratch:
        draft = Path(scratch.name, target.name)
        draft.mkdir()
        yield draft
        # A rename replaces an empty folder, and fails on one that was filled meanwhile.
        draft.rename(target)
