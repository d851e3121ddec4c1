"""The lean transport's signed URLs and tokens: who sees them, and when they are renewed."""

import asyncio
import base64
import logging
import time
import traceback
from datetime import UTC, datetime
from urllib.parse import quote

import pytest

from shardwise import errors
from tests.support.objects import Answer, error
from tests.support.tuning import set_wall_clock, tune
from tests.traffic.helpers import DATA, fetch, opened, paths, raw


@pytest.fixture(params=["s3", "gcs", "gcs provider", "azure key", "azure sas", "http"])
def store(request, server):
    tune(first_pause=1e-5)
    azure = "az://s3-bucket/data", {"endpoint": server.address, "account_name": "dummy"}
    token = {"token": "hush", "expires_at": None}
    place, options = {
        "s3": (server.s3(), {}),
        "gcs": (server.gcs(), {"bearer_token": "hush"}),
        "gcs provider": (server.gcs(), {"bearer_token": None, "credential_provider": token.copy}),
        "azure key": (azure, {"account_key": base64.b64encode(b"a dummy key").decode()}),
        "azure sas": (azure, {"sas_key": "sig=hush"}),
        "http": ((f"{server.http()[0]}?sig=hush", None), {"headers": {"Authorization": "hush"}}),
    }[request.param]
    return opened(place, **options)


def assert_kept_secret(server, text):
    """None of the signatures and tokens that the server has been sent is in the text."""
    found = [it.query.get(name) for it in server.log for name in ("sig", "X-Amz-Signature")]
    found += [it.headers.get("authorization", "").removeprefix("Bearer ") for it in server.log]
    assert (secrets := {*filter(None, found)})
    assert not [it for it in secrets if it in text or quote(it, "") in text]


def echo(status):
    def answer(request):
        sent = f"<Sent>{request.target} {request.headers.get('authorization')}</Sent>"
        return error(status, extra=sent)

    return answer


async def test_no_error_log_or_repr_shows_one(server, store, caplog):
    caplog.set_level(logging.DEBUG)
    faults = [echo(404), echo(403), echo(400), echo(500), "reset", b"no HTTP\r\n\r\n"]
    shown = []
    for fault in [*faults, raw(200, b"cut", Content_Length=9, Connection="close")]:
        server.clear_faults()
        server.inject(fault, times=None)
        with pytest.raises(errors.StoreError) as caught:
            await fetch(store)
        shown += traceback.format_exception(caught.value)
    target = store.features.direct.target("GET", store.folder + "k")
    assert "lean" in paths(store) and target.head
    assert_kept_secret(server, repr((shown, store, vars(store), store.stats, target, caplog.text)))


async def test_a_redirect_takes_none_to_another_host(server, other, store, request):
    other.put("there", DATA)
    server.inject(Answer(307, {"Location": f"{other.address}/gcs-bucket/there"}), times=None)
    if request.node.callspec.id == "azure sas":
        with pytest.raises(errors.StoreError, match="redirects"):
            await fetch(store)
    else:
        assert await fetch(store) == DATA and "lean" in paths(store)
    assert_kept_secret(server, repr([(it.target, it.headers) for it in other.log]))


class Login:
    """A provider of credentials that last two minutes, on a clock that the test moves."""

    def __init__(self, server, kind):
        self.server, self.kind, self.ahead, self.expiries = server, kind, 0, []
        server.put("data/k", DATA)
        set_wall_clock(self.now)
        without = dict.fromkeys(["access_key_id", "secret_access_key", "bearer_token"])
        self.store = opened(getattr(server, kind)(), **without, credential_provider=self.provide)

    def now(self):
        return time.time() + self.ahead

    def provide(self):
        self.expiries.append(self.now() + 120)
        name = f"login-{len(self.expiries) - 1}"
        keys = {"access_key_id": name, "secret_access_key": "dummy"} if self.kind == "s3" else {}
        expiry = datetime.fromtimestamp(self.expiries[-1], UTC)
        return {**keys, "token": name, "expires_at": expiry}

    def seconds_left(self):
        """Of the credentials of the last request."""
        number = self.server.log[-1].signature.partition("login-")[2].partition("/")[0]
        return self.expiries[int(number)] - self.now()


@pytest.mark.parametrize("kind", ["s3", "gcs"])
async def test_credentials_are_renewed_before_they_expire(server, kind):
    login = Login(server, kind)
    for login.ahead in 0, 70, 95, 119:
        assert await fetch(login.store) == DATA
        assert login.seconds_left() > 30
        await asyncio.sleep(0.15 * (kind == "s3"))  # obstore asks at most every 0.1 s
    assert paths(login.store) == {"lean"}


async def test_a_signed_url_is_not_used_up_to_the_end_of_its_credentials(server):
    expiry = datetime.fromtimestamp((began := time.time()) + 3600, UTC)
    keys = {"access_key_id": "a", "secret_access_key": "b", "token": None, "expires_at": expiry}
    server.put("data/k", DATA)
    store = opened(
        server.s3(), access_key_id=None, secret_access_key=None, credential_provider=keys.copy
    )
    for left, is_signed_url in (60, True), (35, False):
        set_wall_clock(lambda left=left: began + 3600 - left)
        assert await fetch(store) == DATA
        assert ("X-Amz-Signature" in server.log[-1].query) == is_signed_url


async def test_reads_that_wait_for_a_token_share_one_login(server):
    logins = []

    async def provide():
        logins.append(None)
        await asyncio.sleep(0.1)
        return {"token": "dummy", "expires_at": None}

    async def read(delay):
        await asyncio.sleep(delay)
        return await fetch(store)

    server.put("data/k", DATA)
    store = opened(server.gcs(), bearer_token=None, credential_provider=provide)
    assert await asyncio.gather(*(read(n / 200) for n in range(10))) == [DATA] * 10
    assert (len(logins), paths(store)) == (1, {"lean"})
