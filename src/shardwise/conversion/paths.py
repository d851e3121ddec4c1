"""The paths of nodes in a hierarchy. The root's path is empty."""

from shardwise.format.consolidated import Nodes


def ancestors(path: str) -> list[str]:
    """From the root to the parent."""
    parts = path.split("/") if path else []
    return ["/".join(parts[:depth]) for depth in range(len(parts))]


def within(nodes: Nodes, group: str) -> Nodes:
    """The nodes below a group, by their paths relative to it."""
    return {
        path[len(group) :].lstrip("/"): node
        for path, node in nodes.items()
        if group in ancestors(path)
    }
