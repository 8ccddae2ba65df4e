import hashlib
import secrets
from dataclasses import dataclass, field

from queue_doctor.model.patterns import QueuePatterns

READ = "read"
PERMISSION_BY_ACTION = {
    "retry_job": "retry",
    "retry_jobs": "retry",
    "retry_all_failed": "retry-all",
    "cancel_job": "cancel",
    "promote_job": "promote",
    "promote_jobs": "promote",
    "add_job": "add",
    "pause_queue": "pause",
    "resume_queue": "pause",
    "remove_job": "delete",
    "remove_jobs": "delete",
    "remove_job_scheduler": "delete",
    "archive_jobs": "delete",
    "clean_queue": "clean",
    "obliterate_queue": "delete-queue",
    "release_jobs": "release",
    "free_key": "release",
    "skip_holder": "cancel",
    "park_jobs": "cancel",
    "retry_children": "retry-all",
    "forget_children": "delete",
    "redrive_dead_letters": "retry-all",
    "clear_dead_letters": "clean",
    "keep_jobs": "keep",
    "drop_old_ticks": "delete",
    "delete_leftovers": "clean",
    "run_holders": "retry-all",
    "release_holders": "delete",
}
PERMISSIONS = (READ, *dict.fromkeys(PERMISSION_BY_ACTION.values()))


def new_token() -> str:
    return f"qd_{secrets.token_urlsafe(32)}"


def digest(token: str) -> str:
    """How a token is stored. Comparing digests also takes the same time whatever a token's length."""
    return hashlib.sha256(token.encode()).hexdigest()


@dataclass(frozen=True)
class Caller:
    name: str = "local"
    permissions: tuple[str, ...] = (READ,)
    scope: QueuePatterns = field(default_factory=QueuePatterns)
    """The queues that it may see."""
    single_actions: tuple[str, ...] = ()
    """Actions that it may take without holding their whole permission."""

    def may_take(self, action: str) -> bool:
        return PERMISSION_BY_ACTION[action] in self.permissions or action in self.single_actions
