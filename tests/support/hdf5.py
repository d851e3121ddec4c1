"""References to the chunks of an HDF5 file, as kerchunk makes them."""

import gc

from kerchunk.hdf import SingleHdf5ToZarr


def references_of(file, url=None, **options):
    # kerchunk holds h5py's lock while it waits for zarr's thread. If that thread collects
    # an h5py object just then, it waits for the lock, and neither goes on.
    gc.disable()
    try:
        return SingleHdf5ToZarr(file, url, **options).translate()
    finally:
        gc.enable()
