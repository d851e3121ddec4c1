"""Training batches, xarray and dask. The last two are imported only when they are used."""
