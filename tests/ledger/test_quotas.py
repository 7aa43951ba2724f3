from contextlib import closing
from datetime import UTC, datetime

from mutoscope.ledger import keys
from mutoscope.ledger.background import Background
from mutoscope.ledger.database import Database
from mutoscope.protocol.jobs import JobRecord
from mutoscope.protocol.keys import NewKey
from mutoscope.protocol.public import AnimateRequest, Problem


async def test_a_key_gets_no_more_workers_than_its_quota_can_pay_for(postgres):
    async def lease(most):
        return [each.record for each in await table.lease("wan", True, most, [], job_s=300)]

    with closing(Database(postgres.url)) as database:
        table, now = Background(database, "gateway", "eu", 60), datetime.now(UTC)
        await keys.create(database, NewKey(name="ann", quota_s=700))
        request = AnimateRequest(prompt="", image=b"")
        for number, caller in enumerate(["ann"] * 8 + ["bo"] * 8):
            record = JobRecord.of(request, str(number), caller, "eu", "", "", now)
            await table.add(record, request, "", {}, None)
        leased = await lease(10) + await lease(10)
        assert sorted(each.caller for each in leased) == ["ann"] * 3 + ["bo"] * 8

        first, second, _ = (each for each in leased if each.caller == "ann")
        for record, gpu_s, more in ((first, 300, 0), (second, 10, 1)):
            record.gpu_s = gpu_s
            record.close(Problem("failed", "", None), now)
            await table.finish(record, None)
            assert len(await lease(10)) == more
