import io

from mutoscope import s3
from mutoscope_gateway.video_store import Bucket
from stacks import Minio


def test_a_bucket_with_versioning_keeps_nothing_of_an_erased_video(tmp_path, monkeypatch):
    with Minio(tmp_path / "minio") as minio:
        for name, value in minio.settings.items():
            monkeypatch.setenv(name, value)
        client = s3.connect(s3.parse(address := "s3://videos/ours"))
        client.put_bucket_versioning(Bucket="videos", VersioningConfiguration={"Status": "Enabled"})
        bucket = Bucket(address)
        for name in ("a.mp4", "a.mp4", "a.mp4.other"):  # a write may be tried twice
            bucket.write(name, io.BytesIO(b"video"), "video/mp4")
        bucket.erase("a.mp4")
        left = client.list_object_versions(Bucket="videos")
    assert [each["Key"] for each in left["Versions"]] == ["ours/a.mp4.other"]
    assert not left.get("DeleteMarkers")
