"""xarray and dask, each imported only when it is used."""
