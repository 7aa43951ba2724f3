from mutoscope.models import Reporter
from mutoscope.protocol.geometry import Size
from pipeline_jobs import loaded, ours


def test_a_caller_is_told_that_its_video_was_decoded_in_tiles(folders):
    model, shape = loaded(folders["ltx"]), Size(64, 32, 9)
    ours(model, shape, whole := Reporter())
    model.pipeline.vae.enable_tiling()
    ours(model, shape, tiled := Reporter())
    assert not whole.warnings and "tiles" in tiled.warnings[0]
