"""An immutable segment: events sorted by user's key, time and arrival, and cut into chunks.

    db/       RocksDB, with an SST file for each part (a range of users' keys)
                  key   = part:u16 group:u16 chunk:u32, big-endian; the chunk counts within the part
                  value = a block for each column of the group, with CHUNK events in each
                          (for a list: three, of lengths, of offsets and of the items)
    keys      i64 for each user, ascending
    spans     start:i64 end:i64 first_time:i64 last_time:i64, for each user
    marks     i64: the time of every MARK-th event
    starts    i64 for each chunk and each group: where its value begins in its SST file
    words-*   an Arrow file of (id, text) by ascending id, for the users and for each text column

An event's *position* counts through all parts, each of which begins on a new chunk. Chunks pay no
heed to where users begin, so short sequences cost no more to store than long ones.
"""

import pyarrow as pa
from rocksdict import BlockBasedOptions, ChecksumType, DBCompressionType, Options

CHUNK_BITS = 10
CHUNK = 1 << CHUNK_BITS
MARK = 64
DATABASE = "db"
DIRECTORY = ("keys", "spans", "marks", "starts")
USER_WORDS = "words-user"
WORDS = pa.schema([("id", pa.int64()), ("text", pa.large_string())])


def words_name(place: tuple[int, int]) -> str:
    return f"words-{place[0]}-{place[1]}"


def rocks_options() -> Options:
    blocks = BlockBasedOptions()
    blocks.set_block_size(512)  # so that a value is a block, and a read fetches nothing else
    blocks.disable_cache()  # the page cache does this job, once for all readers
    blocks.set_checksum_type(ChecksumType.xxh3())
    blocks.set_index_block_restart_interval(1)
    options = Options(raw_mode=True)  # outside raw mode, rocksdict pickles
    options.set_block_based_table_factory(blocks)
    options.set_compression_type(DBCompressionType.none())
    options.set_disable_auto_compactions(True)
    options.set_max_open_files(-1)  # an open segment stays readable after compaction removes it
    options.set_max_file_opening_threads(1)
    options.set_stats_dump_period_sec(0)
    options.set_stats_persist_period_sec(0)
    return options
