import subprocess
import sys

from histories import CROWD, Twin, make_events

RANK = """
import sys, torch.distributed
from mutoscope.join import JoinedDataset
from mutoscope.sequences import Store
torch.distributed.init_process_group("gloo", sys.argv[1], world_size=2, rank=int(sys.argv[2]))
for _ in sys.stdin:
    dataset = JoinedDataset.leave_one_out(Store.open(sys.argv[3]).table("t"), split="test")
    print(dataset.table.version, dataset.state_dict()["rows"], flush=True)
"""


def test_ranks_read_one_snapshot_though_the_table_grows_between_their_starts(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    (twin := Twin(store := tmp_path / "store")).load(make_events(0, 100))
    command = [sys.executable, "-c", RANK, f"file://{tmp_path}/group"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def made_by(rank):
        print(file=rank.stdin, flush=True)
        return rank.stdout.readline().split()

    with (
        subprocess.Popen([*command, "0", store], **pipes) as first,
        subprocess.Popen([*command, "1", store], **pipes) as second,
    ):
        assert made_by(second) == ["1", "3"]
        twin.load(make_events(1, 600, CROWD, first_id=100))
        assert made_by(first) == ["1", "3"]
        assert (later := made_by(first)) == made_by(second)
        assert later[0] == "2" and int(later[1]) > 3
