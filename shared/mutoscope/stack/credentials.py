"""`DIR/secrets.json`: a stack's passwords and the operator's key, made at its first start."""

from pathlib import Path

import msgspec

from mutoscope.ledger.keys import new_secret
from mutoscope.protocol.roles import ROLES, password_variable
from mutoscope.stack.nats_server import HOST
from mutoscope.stack.stack_file import read_private, write_private

NAME = "secrets.json"


class Credentials(msgspec.Struct, kw_only=True):
    format: int = 1
    api_key: str
    nats_passwords: dict[str, str]

    @classmethod
    def of(cls, folder: Path) -> "Credentials":
        if not (path := folder / NAME).exists():
            passwords = {role: new_secret() for role in ROLES}
            write_private(path, cls(api_key=new_secret(), nats_passwords=passwords))
        return read_private(path, cls)

    @property
    def nats_environment(self) -> dict[str, str]:
        return {password_variable(role): self.nats_passwords[role] for role in ROLES}

    def nats_url(self, role: str, port: int) -> str:
        return f"nats://{role}:{self.nats_passwords[role]}@{HOST}:{port}"
