"""What a run does, decided from the destination's state and the flags. There is no I/O here."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from shardwise.errors import AlreadyExistsError, InvalidArgumentError
from shardwise.format.documents import METADATA_NAMES, NODE_NAMES, Document


@dataclass(frozen=True)
class Flags:
    """The options that decide how a run goes, but not what it stores."""

    resume: bool = False
    overwrite: bool = False
    verify: bool = False
    dry_run: bool = False
    update: bool = False

    def __post_init__(self) -> None:
        if self.resume and (self.overwrite or self.update):
            other = "overwrite" if self.overwrite else "update"
            raise InvalidArgumentError(f"resume and {other} exclude each other")


class State(NamedTuple):
    """What the destination's folder holds."""

    url: str
    names: set[str]
    """The files and folders directly in it, without the marker."""
    task: Document
    """What the marker says."""
    is_for_zip: bool = False
    """Whether the folder is to be packed, so that what it holds is never the result."""
    has_old_zip: bool = False

    @property
    def is_node(self) -> bool:
        return not self.is_for_zip and not self.names.isdisjoint(NODE_NAMES)

    @property
    def is_unfinished(self) -> bool:
        return bool(self.task) and (not self.is_node or {"source", "staged"} <= self.task.keys())

    @property
    def needs_recovery(self) -> bool:
        """Whether the marker's task is past resuming, so that it is finished or cleared first."""
        if not self.task or self.is_for_zip:
            return False
        if "source" not in self.task:
            return not self.is_node
        if "staged" in self.task:
            return "step" in self.task or not self.is_node
        return self.is_node


class Step(enum.Flag):
    """A run that writes begins in one of four ways: CREATE, ERASE, REPLACE or RESUME."""

    CHECK_OVERLAP = enum.auto()
    """Prove that what will be deleted is not the source under another address."""
    CREATE = enum.auto()
    """Begin in an empty folder."""
    ERASE = enum.auto()
    """Clear what an unfinished run left."""
    REPLACE = enum.auto()
    """Begin in a scratch folder, which takes the old node's place at the end."""
    RESUME = enum.auto()
    """Go on with the marker's run, and delete what it made that is no longer wanted."""
    LIST = enum.auto()
    """List what is there, to write no object twice and to name what the source lacks."""
    WRITE = enum.auto()
    """Hold the claim, write the objects, and then the metadata."""
    KEEP_OLD = enum.auto()
    """Decode the whole source, and at any problem keep the old copy: it may be the last one."""
    COMPARE = enum.auto()
    """Compare values and files with the source's."""
    MEND = enum.auto()
    """In resuming, write again the objects whose values differ from the source's."""
    UPDATE = enum.auto()
    """Change a finished copy where it differs."""


def steps_for(state: State, flags: Flags) -> Step:
    """Returns the steps of a run. Raises if the flags do not allow one."""
    replacing = Step.CHECK_OVERLAP | Step.KEEP_OLD
    resumes = flags.resume or (flags.update and state.is_unfinished)
    if not (state.names or state.task):
        steps = Step.CREATE | Step.WRITE
    elif not state.task and state.names.isdisjoint(METADATA_NAMES):
        raise AlreadyExistsError(
            f"{state.url}: holds files such as {min(state.names)!r} but is no Zarr, so it is left "
            "alone even with --overwrite; choose a new or empty folder"
        )
    elif flags.update and state.is_node and not state.is_unfinished:
        steps = Step.UPDATE
    elif not (resumes or flags.overwrite):
        raise AlreadyExistsError(
            f"{state.url}: holds an unfinished conversion; --resume finishes it, --overwrite "
            "starts again"
            if state.is_unfinished
            else f"{state.url}: there is data already; --overwrite replaces it"
            + ", --update brings it level with the source" * (state.is_node and not flags.update)
        )
    elif flags.resume and not state.is_unfinished:
        steps = Step.LIST | Step.COMPARE
    elif resumes and state.task.get("source"):
        steps = Step.RESUME | Step.LIST | Step.WRITE
        if state.task.get("staged"):
            steps |= replacing
    elif state.is_for_zip or (state.is_unfinished and not state.is_node):
        steps = Step.CHECK_OVERLAP | Step.ERASE | Step.WRITE
    else:
        steps = Step.REPLACE | Step.WRITE | replacing
    if state.has_old_zip:
        steps |= Step.KEEP_OLD
    return steps | Step.COMPARE if flags.verify else steps
