"""Arrays that other tools wrote read to the hashes that three other readers agree on."""

import hashlib
import json

import shardwise


def digest(values):
    if values.dtype.kind in "UT":
        return hashlib.sha256(json.dumps(values.tolist(), ensure_ascii=False).encode()).hexdigest()
    return hashlib.sha256(values.astype(values.dtype.newbyteorder("<")).tobytes()).hexdigest()


def misread(corpus, url, options=None):
    rows = json.loads((corpus / "manifest.json").read_text())["arrays"]
    assert len(rows) > 200
    arrays = (shardwise.open_array(f"{url}/{row['path']}", storage_options=options) for row in rows)
    return [row["path"] for row, array in zip(rows, arrays) if digest(array[...]) != row["sha256"]]


def test_from_disk(corpus):
    assert misread(corpus, corpus) == []


async def test_through_s3(corpus, s3):
    url, options = s3
    store = shardwise.open_store(url, storage_options=options)
    for file in corpus.rglob("*"):
        if file.is_file():
            await store.write(file.relative_to(corpus).as_posix(), file.read_bytes())
    assert misread(corpus, url, options) == []
