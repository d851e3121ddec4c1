import pytest

import shardwise


class Place:
    """A folder whose files a test sets directly."""

    def __init__(self, url, options, put, get):
        self.url, self.options, self._put, self.get = url, options, put, get

    def put(self, files):
        for key, data in files.items():
            self._put(key, data)

    def open(self, mode="r", **arguments):
        return shardwise.open_array(self.url, mode, storage_options=self.options, **arguments)


@pytest.fixture
def disk(tmp_path):
    folder = tmp_path / "data"

    def put(key, data):
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        (folder / key).unlink(missing_ok=True)
        (folder / key).write_bytes(data)

    return Place(folder, None, put, lambda key: (folder / key).read_bytes())


@pytest.fixture(params=["disk", "s3", "http"])
def place(request):
    if request.param == "disk":
        return request.getfixturevalue("disk")
    server = request.getfixturevalue("server")
    return Place(
        *getattr(server, request.param)(),
        lambda key, data: server.put(f"data/{key}", data),
        lambda key: server.get(f"data/{key}"),
    )
