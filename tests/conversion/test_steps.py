"""From the destination's state and the flags to the steps of a run."""

import pytest

from shardwise.conversion.steps import Flags, State, Step, steps_for

NODE, CHUNKS = {"zarr.json", "c/"}, {"c/"}
CONVERTING = {"source": "/data"}
REPLACING = CONVERTING | {"staged": ".1f.shardwise-partial"}
MOVING = REPLACING | {"step": "moving"}

CREATE = Step.CREATE | Step.WRITE
ERASE = Step.CHECK_OVERLAP | Step.ERASE | Step.WRITE
REPLACE = Step.CHECK_OVERLAP | Step.REPLACE | Step.KEEP_OLD | Step.WRITE
RESUME = Step.RESUME | Step.LIST | Step.WRITE
RESUME_REPLACING = RESUME | Step.CHECK_OVERLAP | Step.KEEP_OLD
COMPARE = Step.LIST | Step.COMPARE
NO_ZARR, TAKEN, UNFINISHED = "is no Zarr", "there is data already", "--resume finishes it"

# Names, the marker's task, and whether it is for a zip. Then what happens with no flag, with
# --resume and with --overwrite, and whether recovery comes first.
TABLE = {
    "empty": (set(), {}, False, CREATE, CREATE, CREATE, False),
    "other files": ({"thesis.tex"}, {}, False, NO_ZARR, NO_ZARR, NO_ZARR, False),
    "node": (NODE, {}, False, TAKEN, COMPARE, REPLACE, False),
    "only attributes": ({".zattrs"}, {}, False, TAKEN, COMPARE, REPLACE, False),
    "growing node": (NODE, {"appending": [0, 1]}, False, TAKEN, COMPARE, REPLACE, False),
    "just begun": (set(), CONVERTING, False, UNFINISHED, RESUME, ERASE, False),
    "begun": (CHUNKS, CONVERTING, False, UNFINISHED, RESUME, ERASE, False),
    "published": (NODE, CONVERTING, False, TAKEN, COMPARE, REPLACE, True),
    "torn marker": (CHUNKS, {"source": None}, False, UNFINISHED, ERASE, ERASE, False),
    "half erased": (CHUNKS, {"erasing": True}, False, UNFINISHED, ERASE, ERASE, True),
    "replacing": (NODE, REPLACING, False, UNFINISHED, RESUME_REPLACING, REPLACE, False),
    "withdrawn": (CHUNKS, REPLACING, False, UNFINISHED, RESUME_REPLACING, ERASE, True),
    "moving": (NODE, MOVING, False, UNFINISHED, RESUME_REPLACING, REPLACE, True),
    "zip, empty": (set(), {}, True, CREATE, CREATE, CREATE, False),
    "zip, packing": (NODE, CONVERTING, True, UNFINISHED, RESUME, ERASE, False),
    "zip, half erased": (NODE, {"erasing": True}, True, UNFINISHED, ERASE, ERASE, False),
}


@pytest.mark.parametrize("name", TABLE)
def test_steps(name):
    names, task, is_for_zip, *outcomes, needs_recovery = TABLE[name]
    state = State("there", names, task, is_for_zip)
    assert state.needs_recovery == needs_recovery
    for flags, expected in zip([{}, {"resume": True}, {"overwrite": True}], outcomes, strict=True):
        if isinstance(expected, str):
            with pytest.raises(FileExistsError, match=f"there: .*{expected}"):
                steps_for(state, Flags(**flags))
            continue
        assert steps_for(state, Flags(**flags)) == expected
        assert steps_for(state, Flags(**flags, verify=True)) == expected | Step.COMPARE
        if is_for_zip:
            over_old_zip = state._replace(has_old_zip=True)
            assert steps_for(over_old_zip, Flags(**flags)) == expected | Step.KEEP_OLD
