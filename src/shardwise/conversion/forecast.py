"""What a dry run says besides the layout: how much is read, and what the layout will cost."""

import math

from shardwise.conversion.arrays import names_of
from shardwise.conversion.plan import ConversionPlan
from shardwise.conversion.stages import Stages
from shardwise.conversion.survey import log
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.summary import size_text

MANY_STEPS = 32  # time steps in one object, from which updating one step gets a warning


def tell(plan: ConversionPlan, stages: Stages, was_laid_out: bool) -> None:
    """`was_laid_out` says that the user chose chunks or shards."""
    stored = read = 0.0
    for planned in stages.from_source:
        size = plan.stored_bytes.get(planned.route.path, planned.weight)
        stored, read = stored + size, read + size * planned.route.partition().passes
    known = all(it.route.path in plan.stored_bytes for it in stages.from_source)
    log.info(
        "reads %s %s of the source, which %s %s",
        "about" if known else "at most about",
        size_text(round(read)),
        "stores" if known else "cannot be listed and decodes to",
        size_text(round(stored)),
    )
    for planned in stages.detoured:
        log.info(
            "%s: goes through a temporary array of up to %s in the destination; more memory may "
            "spare that",
            planned.route.source.store.url,
            size_text(planned.weight),
        )
    for route, _ in stages.from_source:
        new = ArrayMetadata(plan.nodes[route.path])
        _warn_of_costly_updates(route.source.store.url, route.source.metadata, new, was_laid_out)


def _warn_of_costly_updates(
    name: str, old: ArrayMetadata, new: ArrayMetadata, chosen: bool
) -> None:
    names = [str(name).lower() for name in names_of(new) or ()]
    times = [axis for axis, name in enumerate(names) if name == "t" or "time" in name]
    if len(new.shape) < 2 or not (times or (chosen and not names)):
        return
    axis = times[0] if times else 0
    before, steps = (min(it.object_shape[axis], it.shape[axis]) for it in (old, new))
    if steps >= MANY_STEPS and steps > before:
        size = math.prod(new.shape) // new.shape[axis] * new.dtype.itemsize
        log.warning(
            "%s: updating or appending one step along %s will rewrite %d steps, %s of values",
            name,
            names[axis] if times else "the first axis",
            steps,
            size_text(size * steps),
        )
