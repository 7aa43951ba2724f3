"""Whether a table is of people or of items, where none of its loads has said."""

import re

from mutoscope.protocol.sequences import Key
from mutoscope.sequences.layout.manifest import Manifest

# A word that may stand for either, such as `account`, `author` or `device`, is in neither list.
WORDS: dict[Key, str] = {
    "person": "user uid usr person customer cust member visitor reviewer viewer listener reader "
    "subscriber shopper buyer patient student employee passenger email",
    "item": "item iid product sku asin isbn upc ean gtin movie film video song track album book "
    "article listing",
}
SUFFIX = re.compile(r"(?:(?<=[a-z]{3})|^)(?:(?:uu|gu)?id|idx|key|no|num|number|name|code|hash)$")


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
