"""Opening an HDF5 file to read it."""

from __future__ import annotations

import os
from typing import Any


def open_hdf5(path: str | os.PathLike[str]) -> Any:
    import h5py

    try:
        return h5py.File(path, "r")
    except BlockingIOError:  # Its writer has it open.
        raise
    except OSError:
        # Some network file systems have no locks. The first try keeps them, because HDF5
        # refuses a file that the same process has open with another setting.
        return h5py.File(path, "r", locking=False)
