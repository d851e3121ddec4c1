"""The parts of benchmarks/ that need no peer but tensorstore and zarr-python."""

import re
import shutil
import ssl

import numpy as np
import pytest

from benchmarks import data, report, results, rounds, servers
from benchmarks.cases import SUITES, Case, standard


@pytest.fixture
def docs(tmp_path, monkeypatch):
    """Reports into a copy of the pages, and gives their texts."""
    monkeypatch.setattr(results, "FOLDER", tmp_path / "results")
    (tmp_path / "benchmarks").mkdir()
    for page in report.PAGES:
        shutil.copy(report.ROOT / page, tmp_path / page)

    def rewritten(measured=None):
        for name, given in (measured or {}).items():
            runs = {client: [run] for client, run in given.items() if "failed" not in run}
            failed = {client: run["failed"] for client, run in given.items() if "failed" in run}
            about = {"about": "a; b; c", "machine": "some machine; some versions", "rounds": 5}
            results.save("standard", name, about | {"runs": runs, "failed": failed})
        report.rewrite(tmp_path)
        return [" ".join((tmp_path / page).read_text("utf-8").split()) for page in report.PAGES]

    return rewritten


def run(seconds, megabytes=1, requests=10):
    return {"seconds": seconds, "cpu": seconds**2, "bytes": megabytes * 1e6, "requests": requests}


def ties():
    return {
        case.name: {name: run(1) for name in ("shardwise", *case.rivals)} for case in standard()
    }


@pytest.mark.parametrize("writer", ["tensorstore", "zarr"])
@pytest.mark.parametrize("end", ["start", "end"])
def test_needed_bytes_count_each_touched_chunk_once(tmp_path, monkeypatch, end, writer):
    monkeypatch.setattr(data, "HOME", tmp_path)
    grid = data.Data((40, 50), "uint16", (10, 10), (20, 20), "none", False, end, writer)
    grid.prepare()
    assert grid.needed_bytes([np.s_[5:25, 0:1], np.s_[0:1, ::45]]) == 4 * 200


def test_the_lead_is_over_the_fastest_rival_with_rounds_kept_whole():
    times = {"shardwise": [1, 10, 2], "quick": [3, 9, 4], "slow": [50, 50, 50]}
    best = results.lead({"runs": {k: [{"seconds": s} for s in v] for k, v in times.items()}})
    assert (*best, best.verdict) == ("quick", 2, (0.9, 3), "unclear")


def test_every_round_runs_each_client_once_in_a_shuffled_order(monkeypatch):
    turns = []
    monkeypatch.setattr(data.Data, "prepare", lambda _: None)
    monkeypatch.setattr(rounds, "_in_new_process", lambda _, name, *__: turns.append(name) or {})
    rounds.compare(Case("any", standard()[0].data, "each"), 6, [*"abcde"])
    orders = {tuple(turns[at : at + 5]) for at in range(0, 30, 5)}
    assert len(orders) > 2 and all(sorted(order) == [*"abcde"] for order in orders)


def test_the_link_speaks_tls_to_those_who_trust_it(tmp_path, monkeypatch):
    for name in ("SSL_CERT_FILE", "TENSORSTORE_CA_BUNDLE"):
        monkeypatch.setenv(name, "")  # so that what `trust` sets is undone
    (tmp_path / "key").write_bytes(b"value")
    with servers.simulated(tmp_path, pem=servers.issue_certificate(tmp_path)) as port:
        with pytest.raises(ssl.SSLCertVerificationError):
            servers.call(port, "GET", "/data/key", tls=True)
        servers.trust(tmp_path)
        assert servers.call(port, "GET", "/data/key", tls=True) == (200, b"value")
        assert servers.set_link(port, {}, tls=True)["bytes"] == 5


def test_the_headline_is_against_the_fastest_and_the_thriftiest_peer(docs, tmp_path):
    measured = ties()
    measured["upload"] |= {"shardwise": run(0.5, 4)}
    measured["upload-many"] |= {"shardwise": run(4, 9, 7), "tensorstore-wide": run(0.5, 3)}
    measured["not-a-case"] = {"shardwise": run(1), "tensorstore": run(1000)}
    readme, tables = docs(measured)
    assert "uploads | **0.50x, slower** | 0.12 to 2.00x | 1 of 2 | 6.00x, at most 9.00x |" in readme
    assert "Medians of 5 rounds, on some machine. <!-- /headline -->" in readme
    assert "| upload-many | 4,000 | tensorstore-wide | 500 | **0.12x, lost** | 64.00x |" in tables
    assert "| upload-many | tensorstore | 9.00x | 9.0 / 1.0 | 7 / 10 |" in tables
    assert "not-a-" not in tables
    assert "(img/standard.png)" in tables and (tmp_path / "benchmarks/img/standard.png").exists()


def test_the_report_names_what_failed_or_is_missing(docs):
    measured = ties()
    measured["plane"]["shardwise"] = {"failed": "wrong result"}
    del measured["scan"], measured["box"]["tensorstore-wide"]
    readme, tables = docs(measured)
    assert "were not run:** plane, scan." in readme
    assert "without some of the peers:** box." in readme
    assert "**shardwise failed** on plane" in tables


def test_the_loop_thread_is_shown_for_a_request_and_a_gigabyte(docs):
    before = docs()
    runs = {"shardwise": [run(1, 500, 1000) | {"loop_cpu": 0.1, "cpu": 0.3}]}
    result = {"about": "a; b; c", "machine": "one", "rounds": 1, "runs": runs, "failed": {}}
    for name in ("cpu-patches", "cpu-scan"):
        results.save("cpu", name, result)
    readme, tables = docs()
    assert "| cpu-patches | 1,000 | 500.0 | a request | 100 µs | 300 µs |" in tables
    assert "| cpu-scan | 1,000 | 500.0 | a GB | 200 ms | 600 ms |" in tables
    assert readme == before[0]
    assert tables.split("<!-- cpu -->")[0] == before[1].split("<!-- cpu -->")[0]


def test_the_pages_have_a_place_for_all_that_is_generated():
    text = "".join((report.ROOT / page).read_text("utf-8") for page in report.PAGES)
    plots = [f"{name}.png" for drawn in report.plots.BY_SUITE.values() for name in drawn]
    for slash in ("", "/"):
        marks = re.findall(rf"<!-- {slash}([\w.]+) -->", text)
        assert sorted(marks) == sorted(["headline", *SUITES, *plots])
