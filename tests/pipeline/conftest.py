import pytest
import zarr

from tests.pipeline.helpers import OURS


@pytest.fixture(autouse=True)
def pipeline():
    """Ours, and strict, so that no test passes by falling back."""
    with zarr.config.set(OURS | {"codec_pipeline.strict": True}):
        yield
