"""Snapshots of the environment variables that choose credentials, endpoints and proxies."""

import os
from collections.abc import Collection, Mapping
from urllib.parse import urlsplit

_PREFIXES = ("AWS_", "AZURE_", "GOOGLE_", "GCE_", "CLOUDSDK_", "SSL_CERT_")
_NAMES = ("HOME", "REQUESTS_CA_BUNDLE", "SERVICE_ACCOUNT")


def snapshot(without: Collection[str] = ()) -> dict[str, str]:
    return {name: os.environ[name] for name in os.environ if _counts(name) and name not in without}


def _counts(name: str) -> bool:
    return name.startswith(_PREFIXES) or name.endswith(("_proxy", "_PROXY")) or name in _NAMES


def find_proxy(scheme: str, host: str) -> str | None:
    import urllib.request  # slow to import

    proxies = urllib.request.getproxies()
    general = proxies.get("all", "")
    proxy = proxies.get(scheme) or (not general.startswith("socks") and general)
    if not proxy or urllib.request.proxy_bypass(host):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def has_proxy(variables: Mapping[str, str], origin: str) -> bool:
    """Whether obstore, given that snapshot, may reach an origin through a proxy."""
    scheme = origin.partition("://")[0]
    settings = {name.lower(): value for name, value in variables.items() if value}
    if not settings.keys() & {f"{scheme}_proxy", "all_proxy"}:
        return False
    import urllib.request  # slow to import

    bypass = urllib.request.proxy_bypass_environment  # type: ignore[attr-defined]
    exempt = variables.get("NO_PROXY", variables.get("no_proxy", ""))  # obstore's order
    name = urlsplit(origin).hostname or ""  # it matches no port
    if ":" in name or name.replace(".", "").isdigit():  # nor an address by "*" or a suffix
        return name not in map(str.strip, exempt.split(","))
    return not bypass(name, {"no": exempt})
