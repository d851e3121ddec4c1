"""Python 3.11 installs only older releases of the libraries that the tests compare with."""

from importlib.metadata import version


def _is_before(package, *release):
    return tuple(map(int, version(package).split(".")[:2])) < release


OLD_ZARR = _is_before("zarr", 3, 4)
OLD_XARRAY = _is_before("xarray", 2026, 12)
