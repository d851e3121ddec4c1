"""Writes the sample of compose.yaml: `python sample.py URL`, with the endpoint in AWS_ENDPOINT."""

import sys

import numpy as np

import shardwise

z, y, x = np.ogrid[-32:32, -256:256, -256:256]
shells = 2000 + 2000 * np.cos(np.sqrt(64 * z**2 + y**2 + x**2, dtype="f4") / 8)
shardwise.create_array(
    sys.argv[1],
    data=shells.astype("uint16"),
    chunks=(1, 128, 128),
    shards=(16, 512, 512),
    dimension_names=["z", "y", "x"],
    overwrite=True,
)
