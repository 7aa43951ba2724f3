"""Flight's admission: only the bus hands tickets out, so only the bus's readers have one.

ticket = expiry, on the issuer's monotonic clock, ":", hex(HMAC-SHA256(expiry))
"""

import hmac
import secrets


class Tickets:
    def __init__(self, life_s: float) -> None:
        self.life_s = life_s
        self._secret = secrets.token_bytes(32)

    def issue(self, now_s: float) -> str:
        return self._signed(str(now_s + self.life_s))

    def admits(self, ticket: str, now_s: float) -> bool:
        expiry = ticket.partition(":")[0]
        is_ours = hmac.compare_digest(ticket.encode(), self._signed(expiry).encode())
        return is_ours and now_s < float(expiry)

    def _signed(self, expiry: str) -> str:
        return f"{expiry}:{hmac.digest(self._secret, expiry.encode(), 'sha256').hex()}"
