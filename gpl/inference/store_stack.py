"""The outcome stores that an agent has open, and which of them applies to the calling thread."""

from collections.abc import Iterable
from contextvars import ContextVar
from threading import Lock

from gpl.errors import UsageError
from gpl.outcomes.store import OutcomeStore

# The stores that the current thread or asyncio task has opened, for any agent.
_CONTEXT_STORES: ContextVar[tuple[OutcomeStore, ...]] = ContextVar("context_stores", default=())


class StoreStack:
    """One agent's stores, oldest first. A store leaves the stack when it is closed, in any order."""

    def __init__(self, stores: Iterable[OutcomeStore] = ()) -> None:
        self._stores = list(stores)
        self._lock = Lock()

    def push_store(self, store: OutcomeStore) -> None:
        """Make `store` the calling thread's store until it is closed."""
        with self._lock:
            self._stores = [*self.list_stores(), store]
        _CONTEXT_STORES.set((*_select_open_stores(_CONTEXT_STORES.get()), store))

    def list_stores(self) -> list[OutcomeStore]:
        """Return the open stores of all threads."""
        return _select_open_stores(self._stores)

    def get_current_store(self) -> OutcomeStore | None:
        """Return the latest store that this thread opened. A thread that opened none, such as a worker, uses another's.

        Raises:
            UsageError: If this thread opened none, and the open stores are of several files.
        """
        stores = self.list_stores()
        if not stores:
            return None
        for store in reversed(_CONTEXT_STORES.get()):
            if store in stores:
                return store
        paths = sorted({str(store.path.resolve()) for store in stores})
        if len(paths) > 1:
            raise UsageError(
                f"Other threads have several outcome files open: {', '.join(paths)}. "
                "Select one in this thread with `with agent.adapting(path)`."
            )
        return stores[0]


def _select_open_stores(stores: Iterable[OutcomeStore]) -> list[OutcomeStore]:
    return [store for store in stores if not store.is_closed]
