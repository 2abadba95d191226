"""One process at a time trains in a run's folder. The system frees the lock when that process dies."""

import contextlib
import logging
from collections.abc import Iterator

from filelock import FileLock, Timeout

from burnish.errors import InputError
from burnish.runlog.run import Run

log = logging.getLogger("burnish")


@contextlib.contextmanager
def locked(run: Run) -> Iterator[None]:
    lock = FileLock(run.folder / ".lock", blocking=False)
    try:
        run.folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"{run.folder} is in use by a live run. Wait for it to end, or stop it.") from None
    except NotImplementedError:
        log.warning("The file system has no locks, so nothing keeps a second run out of %s.", run.folder)
    except OSError as error:
        raise InputError(f"Cannot write to {run.folder}: {error.strerror}. Use another folder.") from None
    try:
        yield
    finally:
        lock.release()
