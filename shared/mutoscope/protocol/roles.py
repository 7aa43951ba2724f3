"""What each of the bus's three roles may do, as nats-server's configuration.

`python -m mutoscope.protocol.roles REGION...` prints it.
"""

import json
import sys

from mutoscope.protocol import subjects

ROLES = ("client", "reader", "service")


def password_variable(role: str) -> str:
    return f"NATS_{role.upper()}_PASSWORD"


def authorization(regions: list[str]) -> str:
    """The server takes the passwords from its environment, so the text holds no secret."""
    jobs = [subjects.animate("*"), subjects.cancel("*"), subjects.STATUS]
    jobs += [subjects.label("*"), subjects.events(">")]
    jobs += ["$JS.API.STREAM.NAMES", *(each for region in regions for each in _files(region))]
    reads = [channel.subject("*") for channel in subjects.CHANNELS if channel.area == "bulk"]
    inboxes = f"{subjects.CLIENT_INBOX}>"
    permissions = {
        "client": {
            "publish": {"allow": jobs},
            "subscribe": {"allow": [inboxes], "deny": [f"{subjects.READER_INBOX}.>"]},
        },
        "reader": {
            # A store pulls the rest of a large call from its reader. `allow_responses` would do
            # for that, but it lets a reader earn any subject by sending a request to itself.
            "publish": {"allow": [*jobs, *reads, f"{subjects.BULK_INBOX}.>"]},
            "subscribe": {"allow": [inboxes, subjects.CHUNK.subject(subjects.reader("*"))]},
        },
        "service": {"publish": {"allow": [">"]}, "subscribe": {"allow": [">"]}},
    }
    users = [
        f"{{\nuser: {role}\npassword: ${password_variable(role)}\n"
        f"permissions: {json.dumps(permissions[role], indent=2)}\n}}\n"
        for role in ROLES
    ]
    return f"authorization {{\nusers: [\n{''.join(users)}]\n}}\n"


def _files(region: str) -> list[str]:
    """One object store, by name: a wildcard would take in the other streams too.

    There is no direct get, as it sends a stored body to whatever subject it is asked to.
    """
    bucket = subjects.files_bucket(region)
    stream = f"OBJ_{bucket}"
    return [
        f"$O.{bucket}.>",
        f"$JS.FC.{stream}.>",
        *(f"$JS.API.{verb}.{stream}" for verb in ("STREAM.INFO", "STREAM.MSG.GET")),
        f"$JS.API.CONSUMER.CREATE.{stream}",
        *(f"$JS.API.CONSUMER.{verb}.{stream}.>" for verb in ("CREATE", "INFO", "DELETE")),
    ]


if __name__ == "__main__":
    print(authorization([subjects.check_region(name) for name in sys.argv[1:]]), end="")
