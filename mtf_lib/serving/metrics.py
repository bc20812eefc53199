"""What the server tells Prometheus."""

from collections.abc import Iterator
from dataclasses import asdict

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from mtf_lib.engine.base import Engine
from mtf_lib.serving.answer import Answer

_SECONDS = [factor * 10.0**power for power in range(-2, 3) for factor in (1, 2.5, 5)]
_ENGINE_COUNTS = {
    "steps": ("steps", "Steps of the engine"),
    "read": ("read_tokens", "Tokens that the model has read"),
    "reused": ("cached_tokens", "Tokens of prompts that the cache had already"),
    "restarts": ("restarts", "Times that a text gave up its room in the cache to an older one"),
    "guessed": ("guessed_tokens", "Tokens that were guessed ahead"),
    "accepted": ("accepted_tokens", "Guessed tokens that were right"),
}


class _EngineCollector(Collector):
    """Reads the engine's own figures whenever Prometheus asks."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        engine = self._engine
        yield GaugeMetricFamily("mtf_running_texts", "Texts that have a slot", len(engine.running))
        yield GaugeMetricFamily("mtf_waiting_texts", "Texts in the queue", engine.waiting)
        for field, count in asdict(engine.counts).items():
            name, meaning = _ENGINE_COUNTS[field]
            yield CounterMetricFamily(f"mtf_{name}", meaning, count)


class Metrics:
    """The figures of one server, in a `registry` of their own."""

    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_EngineCollector(engine))

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"mtf_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"mtf_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        self.requests = counter("requests", "Requests, by their status", "status")
        self._prompt_tokens = counter("prompt_tokens", "Tokens of prompts")
        self._unknown_tokens = counter("unknown_tokens", "Those that the vocabulary has no id for")
        self._generated_tokens = counter("generated_tokens", "Tokens of outputs")
        self._abandoned = counter("abandoned_requests", "Requests whose client left before the end")
        self._first_token = histogram("time_to_first_token", "From a request to its first token")
        self._duration = histogram("request_duration", "From a request to its end")

    def note(self, answer: Answer, start: float, end: float) -> None:
        """Counts an answer that has ended or been left. The times are by `time.monotonic`."""
        usage = answer.usage
        self._prompt_tokens.inc(usage["prompt_tokens"])
        self._unknown_tokens.inc(sum(x.request.unknown for x in answer.choices[:: answer.body.n]))
        self._generated_tokens.inc(usage["completion_tokens"])
        self._abandoned.inc(not all(choice.row.is_done for choice in answer.choices))
        self._duration.observe(end - start)
        first_tokens = [x.first_token_time for x in answer.choices if x.first_token_time]
        if first_tokens:
            self._first_token.observe(min(first_tokens) - start)
