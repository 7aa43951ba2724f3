"""Which tables hold people, and the store-wide tombstones that each of those inherits."""

import re
from contextlib import suppress

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.sequences import Key
from mutoscope.protocol.stream import Tombstones
from mutoscope.sequences.manifest import Manifest
from mutoscope.sequences.tombstones import FORGOTTEN_USERS
from mutoscope.sequences.transaction import Target, begin_empty
from mutoscope.sequences.values import among, distinct, ints_of

# A word that may stand for either, such as `account`, `author` or `device`, is in neither list.
WORDS: dict[Key, str] = {
    "person": "user uid usr person customer cust member visitor reviewer viewer listener reader "
    "subscriber shopper buyer patient student employee passenger email",
    "item": "item iid product sku asin isbn upc ean gtin movie film video song track album book "
    "article listing",
}
SUFFIX = re.compile(r"(?:(?<=[a-z]{3})|^)(?:(?:uu|gu)?id|idx|key|no|num|number|name|code|hash)$")


def check_key(key: Key | None) -> None:
    if key not in (None, *WORDS):
        raise MutoscopeError(f"`keyed_by` is 'person' or 'item', and got {key!r}.")


def keyed_by(manifest: Manifest) -> Key | None:
    """None if it might be either."""
    return manifest.keyed_by or plain_meaning(manifest.user)


def plain_meaning(column: str) -> Key | None:
    """By its last word, suffixes apart: `parent_asin` is an item, and `item_owner` in doubt."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column).lower()
    stems = (SUFFIX.sub("", word.removesuffix("s")) for word in re.findall(r"[^\W_]+", spaced))
    meanings = [_meaning(stem) for stem in stems if stem]
    return meanings[-1] if len(set(meanings) - {None}) == 1 else None


def _meaning(word: str) -> Key | None:
    return next((key for key, words in WORDS.items() if word in words.split()), None)


def store_tombstones(target: Target) -> Tombstones:
    """Whom a new table of people must leave out."""
    if FORGOTTEN_USERS not in target.tables():
        return Tombstones()
    return Tombstones(target.tombstones(FORGOTTEN_USERS).forgotten)


def add_store_tombstones(target: Target, added: Tombstones) -> Tombstones:
    if FORGOTTEN_USERS not in target.tables():
        with target.transaction(FORGOTTEN_USERS) as transaction:
            if not transaction.exists:
                begin_empty(transaction, FORGOTTEN_USERS, keyed_by="person")
    return target.add_tombstones(FORGOTTEN_USERS, added)


def hand_over_backups(target: Target, table: str) -> None:
    """Before a table of people is dropped, so that a later forget still reaches its backups."""
    with suppress(MutoscopeError):  # it may be dropped because it is damaged
        is_of_people = keyed_by(target.manifests(table)[0]) == "person"
        if is_of_people and (backups := target.tombstones(table).backups):
            add_store_tombstones(target, Tombstones(backups=backups))


def inherit_tombstones(target: Target, table: str) -> None:
    """Call it once a table of people is committed, as a forget until then could not find it."""
    users = store_tombstones(target)
    if users.forgotten and not covers(target.tombstones(table), users):
        target.add_tombstones(table, users)


def covers(tombstones: Tombstones, users: Tombstones) -> bool:
    return bool(among(ints_of(users.forgotten), distinct(ints_of(tombstones.forgotten))).all())
