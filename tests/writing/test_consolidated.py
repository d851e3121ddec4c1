"""Consolidated metadata ends equal to the nodes, whoever changes them meanwhile."""

import threading

import pytest

import shardwise


def both_views(url, options):
    def tree(group):
        return {
            name: (
                dict(node.attrs),
                tree(node) if isinstance(node, shardwise.Group) else node.shape,
            )
            for name, node in group.members()
        }

    return [
        tree(shardwise.open_group(url, storage_options=options, use_consolidated=use))
        for use in (True, False)
    ]


@pytest.mark.parametrize("again", [False, True])
def test_a_change_during_consolidation_is_kept(server, again):
    url, options = server.s3()
    array = shardwise.create_group(url, storage_options=options).create_array("a", data=[1])
    if again:
        shardwise.consolidate_metadata(url, storage_options=options)
        server.put("data/b/zarr.json", server.get("data/a/zarr.json"))
    other = threading.Thread(target=array.attrs.update, args=({"x": 1},))
    server.inject(lambda _: other.start() or 0.5, method="PUT", key="data/zarr.json")
    shardwise.consolidate_metadata(url, storage_options=options)
    other.join()
    copy, nodes = both_views(url, options)
    assert copy == nodes and copy["a"][0] == {"x": 1}


def test_the_creator_of_a_parent_does_not_unlist_anothers_child(server):
    url, options = server.s3()
    root = shardwise.create_group(url, storage_options=options)
    shardwise.consolidate_metadata(url, storage_options=options)
    other = threading.Thread(target=lambda: root.create_array("p/two", data=[2]))

    def once_the_parent_is_there(_):
        if "data/p/zarr.json" in server.objects and other.ident is None:
            return other.start() or 1.0

    server.inject(once_the_parent_is_there, key="data/zarr.json", times=None)
    root.create_array("p/one", data=[1])
    other.join()
    copy, nodes = both_views(url, options)
    assert copy == nodes and [*copy["p"][1]] == ["one", "two"]
