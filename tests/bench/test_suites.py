"""The parts of benchmarks/ that need no peer but tensorstore."""

import json
import pkgutil
import shutil

import numpy as np
import pytest

from benchmarks import ablations, data, report, results
from benchmarks.cases import ablation


def test_every_ablation_patches_names_that_exist():
    assert {case.rivals[0] for case in ablation()} == set(ablations.PATCHES)
    for patches in ablations.PATCHES.values():
        assert all(pkgutil.resolve_name(target) for target in patches)


@pytest.mark.parametrize("index_location", ["start", "end"])
def test_needed_bytes_count_each_touched_chunk_once(tmp_path, monkeypatch, index_location):
    monkeypatch.setattr(data, "HOME", tmp_path)
    grid = data.Data((40, 50), "uint16", (10, 10), (20, 20), "none", index_location=index_location)
    grid.prepare(filled=True)
    assert grid.needed_bytes([np.s_[5:25, 0:1], np.s_[0:1, ::45]]) == 4 * 200


def test_the_lead_is_over_the_fastest_rival_round_by_round():
    times = {"shardwise": [1, 10, 2], "quick": [3, 9, 4], "slow": [50, 50, 50]}
    best = results.lead({"runs": {k: [{"seconds": s} for s in v] for k, v in times.items()}})
    assert (*best, best.verdict) == ("quick", 2, (0.9, 3), "unclear")


def test_the_report_shows_losses_and_failures(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "FOLDER", tmp_path)
    monkeypatch.setattr(results, "machine", lambda: "some machine")
    page, measured = tmp_path / "page.md", tmp_path / "measured.json"
    shutil.copy(report.PAGE, page)
    cases = {
        "box": {"shardwise": {"seconds": 2}, "zarr": {"seconds": 1}},
        "plane": {"shardwise": {"failed": "wrong result"}, "zarr": {"seconds": 1}},
    }
    measured.write_text(json.dumps(cases))
    report.rewrite(measured, page)
    before, after = report.PAGE.read_text(), page.read_text()
    assert "| box | 2,000 | zarr | 1,000 | **0.50x, lost** |" in after
    assert "**shardwise failed** on plane" in after
    assert after.split("<!-- /standard -->")[1] == before.split("<!-- /standard -->")[1]
