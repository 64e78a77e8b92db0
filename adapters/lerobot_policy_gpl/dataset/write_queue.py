"""A background thread that runs write tasks in order, with a bound on the memory that they hold."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Condition

from gpl.errors import StorageError, UsageError, summarize_error

logger = logging.getLogger(__name__)


class WriteQueue:
    """Thread-safe. The first exception of a task is logged, and all later tasks are skipped.

    Args:
        description: The subject of its error messages, such as "Recording to rollouts".
        max_bytes: The total size of the queued tasks at which `wait_for_capacity` fails or waits.
        is_blocking: Whether `wait_for_capacity` waits.

    Attributes:
        lock: A reentrant lock. Hold it to make a sequence of calls atomic, from the return of any call that waits.
        is_closed: Whether `close` has been called.
    """

    def __init__(self, description: str, max_bytes: int, is_blocking: bool) -> None:
        self.lock = Condition()
        self.is_closed = False
        self._description = description
        self._max_bytes = max_bytes
        self._timeout = None if is_blocking else 0
        self._worker = ThreadPoolExecutor(1, "gpl-writer")
        self._queued_bytes = 0
        self._submitted_count = 0
        self._completed_count = 0
        self._error: Exception | None = None

    def check_open(self) -> None:
        """Raise `UsageError` if the queue is closed."""
        if self.is_closed:
            raise UsageError(f"{self._description} has ended: the recorder is closed.")

    def wait_for_capacity(self, byte_count: int) -> bool:
        """Return whether a task of `byte_count` fits. An empty queue takes a task of any size."""

        def has_capacity() -> bool:
            return self._queued_bytes == 0 or self._queued_bytes + byte_count <= self._max_bytes

        with self.lock:
            return self.lock.wait_for(has_capacity, self._timeout)

    def submit_task(self, task: Callable[[], None], byte_count: int = 0) -> None:
        """Queue `task`, which holds `byte_count` bytes until it has run. It raises as `check_open` does."""
        with self.lock:
            self.check_open()
            self._worker.submit(self._run_task, task, byte_count)
            self._queued_bytes += byte_count
            self._submitted_count += 1

    def flush(self) -> None:
        """Wait for the tasks that have been submitted so far, and raise `StorageError` if any task has failed."""
        with self.lock:
            submitted_count = self._submitted_count
            self.lock.wait_for(lambda: self._completed_count >= submitted_count)
        if self._error is not None:
            raise StorageError(self._format_error(self._error)) from self._error

    def close(self) -> None:
        """Accept no more tasks. The thread ends after the queued ones."""
        with self.lock:
            self.is_closed = True
            self._worker.shutdown(wait=False)

    def _run_task(self, task: Callable[[], None], byte_count: int) -> None:
        try:
            if self._error is None:
                task()
        except Exception as error:  # A robot must not stop because its recording has failed.
            self._error = error
            logger.error(self._format_error(error))
        finally:
            with self.lock:
                self._queued_bytes -= byte_count
                self._completed_count += 1
                self.lock.notify_all()

    def _format_error(self, error: Exception) -> str:
        return f"{self._description} has stopped: {summarize_error(error)}\nThe episodes written earlier are intact."
