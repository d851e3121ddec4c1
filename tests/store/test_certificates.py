"""No request reaches a server whose certificate is not trusted, whatever led there."""

import pytest

import shardwise
from shardwise import errors
from tests.store.helpers import DATA, backend, fetch
from tests.support.objects import Answer


def redirected(server, tls_server, kind):
    tls_server.put("data/k", DATA)
    server.inject(lambda r: Answer(307, {"Location": tls_server.address + r.target}), times=None)
    url, options = getattr(server, kind)()
    return shardwise.open_store(url, storage_options=options)


@pytest.mark.parametrize("kind", ["s3", "gcs", "http"])
async def test_a_redirect_from_http_to_an_untrusted_host(server, tls_server, kind):
    with pytest.raises(errors.StoreError, match="certificate") as caught:
        await fetch(redirected(server, tls_server, kind), "k")
    assert not isinstance(caught.value, errors.TransientError)
    assert tls_server.log == []


async def test_a_redirect_from_http_to_a_trusted_host(server, tls_server, tmp_path, monkeypatch):
    (tmp_path / "roots.pem").write_text(tls_server.certificate)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "roots.pem"))
    assert await fetch(redirected(server, tls_server, "s3"), "k") == DATA


async def test_an_untrusted_endpoint_is_named_as_such_and_can_be_trusted(tls_server):
    tls_server.put("data/k", DATA)
    with pytest.raises(errors.StoreError, match=r"certificate is not trusted .*root_certificate"):
        await fetch(*backend(tls_server.s3()))
    trust = {"root_certificate": tls_server.certificate}
    assert await fetch(*backend(tls_server.s3(), client_options=trust)) == DATA
