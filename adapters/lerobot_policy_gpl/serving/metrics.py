"""The server's Prometheus metrics. No label holds a client's text, so the number of series is bounded."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from lerobot_policy_gpl.episode_log import OUTCOME_LABELS, Outcome

LATENCY_BUCKETS = (0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10)  # seconds
BATCH_SIZE_BUCKETS = (1, 2, 4, 8, 16, 32, 64)


class ServerMetrics:
    """The metrics of one server, in a registry of their own."""

    def __init__(self) -> None:
        registry = CollectorRegistry()
        self._registry = registry
        self.chunk_latency = Histogram(
            "gpl_chunk_latency_seconds",
            "The time from a decoded request to its chunk, including the wait for a batch.",
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )
        self.batch_size = Histogram(
            "gpl_batch_size", "The requests in one backbone pass.", buckets=BATCH_SIZE_BUCKETS, registry=registry
        )
        self.episodes = Counter("gpl_episodes", "The episodes that have ended.", ["mode"], registry=registry)
        self.alarms = Counter("gpl_alarms", "The episodes whose failure alarm was raised.", registry=registry)
        self.refusals = Counter("gpl_refusals", "The messages that got an error.", ["error"], registry=registry)
        self.connections = Gauge("gpl_connections", "The connected clients.", registry=registry)
        self._outcomes = Counter("gpl_outcomes", "The recorded outcomes.", ["mode", "outcome"], registry=registry)

    def count_outcome(self, mode: str, outcome: Outcome) -> None:
        """Count an outcome of a plan in `mode`. All scores other than 0 and 1 share one label."""
        self._outcomes.labels(mode, OUTCOME_LABELS.get(outcome, "score")).inc()

    def format_exposition(self) -> str:
        """Return all metrics in Prometheus's text format."""
        return generate_latest(self._registry).decode()
