"""An array appears, is replaced, grows and shrinks whole or not at all.

The array at "a" is decoded, without shardwise, after each change to the store. Every step from one
state to the next must be the whole work of a call that was under way.
"""

import dataclasses
import itertools
import json
import struct
from typing import NamedTuple

import numpy as np

from tests.trust.model import NEVER, Layout, LostWriteError, WrongReadError, stored_at

WIDTH = 4
OVERTAKEN = 1.0  # seconds for which a read may still finish on an array that was just withdrawn


class WrongArrayError(AssertionError):
    pass


@dataclasses.dataclass
class Act:
    kind: str
    began: int
    ended: int = NEVER
    """NEVER unless it was acknowledged."""
    values: np.ndarray | None = None
    start: int = 0
    length: int | None = None
    extra: object = None
    """A creation's attributes, or the length that a resizing handle knew."""
    shown: int = 0
    """How many of its rows have appeared."""

    def overlaps(self, first, last):
        return self.began < last and self.ended > first


class State(NamedTuple):
    since: int
    values: np.ndarray | None
    attributes: dict | None = None


def _json(history, key, tick):
    return json.loads(stored_at(history, key, tick) or "null")


def document_of(history, tick=NEVER):
    if document := _json(history, "a/.zarray", tick):
        return document | {"attributes": _json(history, "a/.zattrs", tick)}
    return _json(history, "a/zarr.json", tick)


def listed_in_copy(history, tick=NEVER):
    """The array's document in the consolidated metadata: {} if unlisted, None without a copy."""
    if copy := _json(history, ".zmetadata", tick):
        return copy["metadata"].get("a/.zarray", {})
    copy = (_json(history, "zarr.json", tick) or {}).get("consolidated_metadata")
    return copy and copy["metadata"].get("a", {})


def _decode(history, document, tick):
    if document["zarr_format"] == 2:
        key, dtype, objects, inner = "a/{}.{}", document["dtype"], document["chunks"], None
    else:
        key, dtype = "a/c/{}/{}", document["data_type"]
        objects = document["chunk_grid"]["configuration"]["chunk_shape"]
        inner = document["codecs"][0].get("configuration", {}).get("chunk_shape")
    layout = Layout(document["shape"], inner or objects, objects, inner and "end", None, None)
    values = np.zeros(np.add(layout.shape, objects), np.int32)
    for name, box in layout.boxes().items():
        data = stored_at(history, name := key.format(*name.split("/")[2:]), tick)
        try:
            values[box] = layout.decode(data)
        except (ValueError, struct.error) as error:
            raise WrongArrayError(f"at tick {tick}, {name} does not decode: {error}") from None
    return values[: layout.shape[0], : layout.shape[1]].view(dtype).astype(float)


def states_of(history):
    keys = [key for key in history if "/." not in key.replace("/.z", "")]
    states = [State(0, None)]
    for tick in sorted({tick for key in keys for tick, _ in history[key]}):
        document = document_of(history, tick)
        values = document and _decode(history, document, tick)
        if not np.array_equal(values, states[-1].values):
            states.append(State(tick, values, (document and document.get("attributes")) or {}))
        if listed := listed_in_copy(history, tick):  # other readers take it unchecked
            copied = _decode(history, listed, tick)
            if not any(_begins_with(state.values, copied) for state in states[-3:]):
                raise WrongArrayError(f"at tick {tick}, the consolidated copy shows\n{copied}")
    return states


def _begins_with(values, first):
    return values is not None and np.array_equal(values[: len(first)], first[: len(values)])


def _explains(act, before, state):
    """Whether the call may have made the array's length what it is."""
    after = state.values
    if before is None:
        is_it = np.array_equal(act.values, after) and act.extra == state.attributes
        return act.kind in ("create", "replace") and is_it and not act.shown
    if after is None:
        return act.kind in ("delete", "replace") and not act.shown
    added = after[len(before) :]
    if not _begins_with(after, before):
        return False
    if act.kind == "resize":
        return (
            act.length == len(after)
            and not added.any()
            and len(before) <= max(act.extra, act.length)
        )
    if act.kind == "append":
        return (
            np.array_equal(act.values, added) and act.length in (None, len(after)) and not act.shown
        )
    return (
        act.kind == "stream"
        and len(added)
        and np.array_equal(act.values[act.shown :][: len(added)], added)
    )


def _written(acts, shape):
    """What each write puts where, as arrays of that shape."""
    for act in acts:
        if act.kind == "write":
            whole = np.full((act.start + len(act.values) + shape[0], WIDTH), -1)
            whole[act.start : act.start + len(act.values)] = act.values
            yield whole[: shape[0]]


def _judge_steps(states, acts):
    for (_, before, _), state in itertools.pairwise(states):
        tick, after, _ = state
        active = [act for act in acts if act.overlaps(tick, tick)]
        if before is not None and after is not None and before.shape == after.shape:
            if np.any(
                [after == before, *(after == it for it in _written(active, after.shape))], 0
            ).all():
                continue
        elif act := next((act for act in active if _explains(act, before, state)), None):
            if after is not None:
                act.shown += len(after) - (0 if before is None else len(before))
            continue
        raise WrongArrayError(f"at tick {tick}, no call explains\n{after}\nafter\n{before}")


def _judge_gaps(states, acts):
    """An array that was withdrawn for a replacement is followed by that very replacement."""
    for (first, values, _), (last, after, _) in itertools.pairwise(states[1:]):
        if values is None and not any(
            it.kind == "delete" and it.overlaps(first, last) for it in acts
        ):
            replacing = [it for it in acts if it.kind == "replace" and it.began < first]
            is_missed = any(it.kind == "found none" and first < it.began < last for it in acts)
            if is_missed or not any(np.array_equal(it.values, after) for it in replacing):
                raise LostWriteError(f"neither the old array nor the new one after tick {first}")


def _judge_acknowledged(states, acts, times):
    untils = [*(state.since for state in states[1:]), NEVER]
    for act in (it for it in acts if it.ended < NEVER and (it.values is None or it.values.size)):
        during = [s.values for s, until in zip(states, untils) if act.overlaps(s.since, until)]
        lengths = [None if values is None else len(values) for values in during]
        # These calls may be overtaken by a rival, and then count as having come just before it.
        recent = [
            state.values
            for state, until in zip(states, untils)
            if state.since < act.ended
            and (until == NEVER or times[until] > times[act.began] - OVERTAKEN)
        ]
        is_steady = all(
            a is not None and b is not None and len(a) <= len(b)
            for a, b in itertools.pairwise(recent)
        )
        if act.kind == "read":
            _judge_read(act, during if is_steady else recent, [] if is_steady else acts)
            continue
        if act.kind == "write":
            rivals = [it for it in acts if it.kind == "write" and it.overlaps(act.began, act.ended)]
            shown = [it[act.start :][: len(act.values)] for it in during if it is not None]
            is_done = (
                len(rivals) > 1
                or not is_steady
                or any(np.array_equal(it, act.values) for it in shown)
            )
        elif act.kind in ("resize", "delete", "found none"):
            is_done = act.length in lengths
        else:
            is_done = act.shown == len(act.values)
        if not is_done:
            raise LostWriteError(f"{act} was acknowledged, but the array was\n{during}")


def _judge_read(read, states, acts):
    got, known = read.values, []
    for values in (values for values in states if values is not None):
        known.append(np.concatenate([values, np.full(got.shape, -1)])[: len(got)])
    known += _written([act for act in acts if act.began < read.ended], got.shape)
    if not known or not (np.array(known) == got).any(0).all():
        raise WrongReadError(f"from tick {read.began} it was read as\n{got}\nbut held\n{states}")


def judge(medium, acts):
    states = states_of(medium.history)
    _judge_steps(states, acts)
    _judge_gaps(states, acts)
    _judge_acknowledged(states, acts, medium.times)
