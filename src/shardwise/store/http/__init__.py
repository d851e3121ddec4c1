"""Plain web hosts, through aiohttp. It is slow to import, so import this only on first use."""
