"""A batch as TorchRec takes it, and on its way to a device."""

import dataclasses

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from torch.utils.data import DataLoader

from histories import CROWD, at, make_events
from mutoscope.errors import MutoscopeError
from mutoscope.join import Batch, JoinedDataset
from mutoscope.sequences import Store, load_events

pytest.importorskip("fbgemm_gpu", reason="TorchRec needs it, and it is built only for Linux")
torchrec = pytest.importorskip("torchrec")

EVENTS = [
    event | {"item": f"i{event['id'] % 17}", "stars": event["id"] % 4 or None}
    for event in make_events(0, 400, CROWD)
]
ROWS = pa.table({"user": [*CROWD, "nobody"], "time": [at(100 * n) for n in range(24)]})
LAST = 6


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    pairs = pa.array([[each["id"], 7] for each in EVENTS], pa.list_(pa.int64(), 2))
    events = pa.Table.from_pylist(EVENTS).append_column("pair", pairs)
    load_events(events, folder := tmp_path_factory.mktemp("store"), "t", user="user", time="time")
    return Store.open(folder).table("t")


@pytest.fixture
def batch(table):
    (only,) = JoinedDataset(table, ROWS, last=LAST)
    return only


def histories():
    frame = pd.DataFrame(EVENTS).sort_values("time", kind="stable")
    for row in ROWS.to_pylist():
        yield frame[(frame.user == row["user"]) & (frame.time < row["time"])].tail(LAST)


def test_each_key_has_each_row_s_values(table, batch):
    items = table.vocabulary("item")
    columns = {"id": None, "ITEM": items, "tags": None, "pair": None, "stars": None}
    jagged = batch.history.to_keyed_jagged(columns | {"odd": batch.history["id"] % 2}, unknown=99)
    assert jagged.keys() == [*columns, "odd"] and jagged.stride() == len(ROWS)
    found = {
        key: [row.tolist() for row in each.to_dense()] for key, each in jagged.to_dict().items()
    }
    for row, own in enumerate(histories()):
        assert found["id"][row] == own.id.tolist()
        assert [items[index] for index in found["ITEM"][row]] == own["item"].tolist()
        assert found["tags"][row] == [tag for tags in own.tags.dropna() for tag in tags]
        assert found["pair"][row] == [each for id in own.id for each in (id, 7)]
        assert found["stars"][row] == own.stars.fillna(99).tolist()
        assert found["odd"][row] == (own.id % 2).tolist()


def test_by_default_the_keys_are_the_columns_of_ids(batch):
    kept = batch._only(torch.arange(len(ROWS)) > 3).to("cpu")
    keys = kept.history.to_keyed_jagged(unknown=0).keys()
    assert keys == ["id", "action", "tags", "item", "stars", "pair"]
    assert kept.rows.to_keyed_jagged().lengths().tolist() == [1] * 20
    empty = batch._only(torch.zeros(len(ROWS), dtype=torch.bool))
    assert empty.history.to_keyed_jagged().stride() == 0


def test_what_would_give_a_wrong_index_is_refused(table, batch):
    ids = batch.history["id"]
    for columns, cause in [
        (["stars"], "unknown"), ({"id": table.vocabulary("stars")}, "unknown"),
        ({"id": ids - 999}, "unknown"), (["price"], "floats"), (["nope"], "no column"),
        ({"id": ids[1:]}, "must be"), ({"tags": ids[:0]}, "must be"), ([], "needs a column"),
    ]:  # fmt: skip
        with pytest.raises(MutoscopeError, match=cause):
            batch.history.to_keyed_jagged(columns)


class Model(torch.nn.Module):
    def __init__(self, items):
        super().__init__()
        config = torchrec.EmbeddingConfig(len(items), 4, "table", feature_names=["item"])
        self.items, self.embeddings = items, torchrec.EmbeddingCollection([config])

    def forward(self, batch):
        embedded = self.embeddings(batch.history.to_keyed_jagged({"item": self.items}))["item"]
        return embedded.values().square().sum(), embedded


def test_an_embedding_collection_gives_each_event_its_item_s_vector(table, batch):
    model = Model(table.vocabulary("item"))
    weights, (_, embedded) = model.embeddings.embeddings["table"].weight, model(batch)
    for vectors, own in zip(embedded.to_dense(), histories(), strict=True):
        indices = model.items.indices(np.array(own["item"], object))
        assert torch.equal(vectors, weights[indices])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_train_pipeline_takes_a_loader_s_batches(table, device):
    torchrec.streamable.Pipelineable.register(Batch)
    model = Model(table.vocabulary("item")).to(device)
    before = (weights := model.embeddings.embeddings["table"].weight).detach().clone()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    pipeline = torchrec.distributed.TrainPipelineBase(model, optimizer, torch.device(device))
    dataset = JoinedDataset(table, ROWS, last=LAST, batch_size=6)
    batches = iter(DataLoader(dataset, batch_size=None, pin_memory=device == "cuda"))
    lengths = [
        n for _ in range(len(dataset)) for n in pipeline.progress(batches).lengths().tolist()
    ]
    assert lengths == list(map(len, histories()))
    assert weights.norm() < before.norm()


def tensors_in(batch):
    yield batch.history_index
    for part in (batch.rows, batch.history, batch.targets, *batch.histories.values()):
        yield from (part.offsets, *part.values(), *part.missing.values())
        yield from part.item_offsets.values()


@pytest.fixture
def full(batch):
    index, history = torch.arange(len(ROWS)), batch.history
    return dataclasses.replace(
        batch, targets=history, history_index=index, histories={"a": history}
    )


def test_every_tensor_moves(full):
    assert all(tensor.is_meta for tensor in tensors_in(full.to("meta", non_blocking=True)))


@pytest.mark.gpu
def test_a_pinned_batch_is_copied_on_a_stream_of_its_own(full):
    (pinned,) = DataLoader([full], batch_size=None, pin_memory=True)
    assert all(tensor.is_pinned() for tensor in tensors_in(pinned) if tensor.numel())
    with torch.cuda.stream(copying := torch.cuda.Stream()):
        moved = pinned.to("cuda", non_blocking=True)
    torch.cuda.current_stream().wait_stream(copying)
    moved.record_stream(torch.cuda.current_stream())
    assert all(map(torch.equal, tensors_in(moved.to("cpu")), tensors_in(full)))
