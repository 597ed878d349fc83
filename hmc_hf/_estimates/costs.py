"""The memory and the time of generating, and of a step of `hmc-hf finetune` with LoRA and checkpointing."""

from dataclasses import dataclass
from typing import NamedTuple

from hmc_hf._estimates import rates
from hmc_hf._estimates.census import Census
from hmc_hf._estimates.storage import Storage

#: Python with torch and transformers, and with what fine-tuning imports too.
_PROCESS_BYTES, _TRAINER_BYTES = 0.55e9, 0.8e9
#: A float32 weight, its gradient, and AdamW's two moments.
_BYTES_OF_TRAINED = 16
#: What a token costs beside reading weights, and each layer of it, as the time of reading this many bytes.
_BYTES_OF_TOKEN, _BYTES_OF_LAYER = 100e6, 2e6
#: Likewise for each trained value in a step, and the share that norms, activations and copies add.
_BYTES_OF_UPDATE, _SMALL_OPERATORS = 300, 0.15


class Cost(NamedTuple):
    """`speed` is in tokens per second. It is None if the disk matters, and its rate is not known."""

    memory: float
    speed: float | None


@dataclass(frozen=True)
class Setting:
    """
    Attributes:
        max_resident: None if all the experts are in memory.
        available: The machine's memory. What the process leaves of it caches the files.
    """

    census: Census
    storage: Storage
    max_resident: int | None
    tokens: int
    available: int
    disk: rates.Disk | None

    @property
    def expert_bytes(self) -> float:
        return self.census.experts * self.storage.experts.bytes_per_value

    @property
    def other_bytes(self) -> float:
        census, (_, _, linear, head) = self.census, self.storage
        plain = census.other * head.dtype.itemsize
        return census.linear * linear.bytes_per_value + census.head * head.bytes_per_value + plain

    @property
    def resident_bytes(self) -> float:
        return min(self.expert_bytes, self.max_resident or self.expert_bytes)

    @property
    def _shape(self) -> rates.Shape:
        return (
            rates.Shape.like(*self.census.routed[1:]) if self.census.experts else rates.Shape.like(1024, 512)
        )

    def _working_bytes(self) -> float:
        """Of one layer's forward pass."""
        census, size = self.census, self.storage.head.dtype.itemsize
        routed = census.top_k * (census.hidden + 3 * census.routed[2])
        return self.tokens * size * (routed + 8 * census.hidden + 4 * census.queries / census.layers)

    def _seconds_to_read(self, size: float, memory: float, is_pass: bool) -> tuple[float, float] | None:
        """This many bytes of experts that are not resident: from the system's cache, and from the disk."""
        if (absent := self.expert_bytes - self.resident_bytes) <= 0:
            return 0, 0
        if self.disk is None:
            return None
        cached = min(1, max(0, self.available - memory) / (self.expert_bytes if is_pass else absent))
        return size * cached / self.disk.cached, size * (1 - cached) / self.disk.cold

    def _reading_rate(self) -> float:
        """Bytes per second."""
        coding = self.storage.head._replace(format=None)
        return (
            rates.reading(coding, self._shape, self.census.experts + self.census.linear)
            * coding.bytes_per_value
        )

    def generating_memory(self) -> float:
        cache = self.tokens * self.census.cached * self.storage.head.dtype.itemsize
        return _PROCESS_BYTES + self.other_bytes + self.resident_bytes + cache + self._working_bytes()

    def generating(self) -> Cost:
        """If all experts are chosen as often. Real text prefers some, and is faster from disk."""
        census, storage, memory = self.census, self.storage, self.generating_memory()
        work = zip((census.active, census.linear, census.head), storage[1:], strict=True)
        size = census.experts + census.linear
        seconds = sum(values / rates.reading(coding, self._shape, size) for values, coding in work)
        seconds += (_BYTES_OF_TOKEN + census.layers * _BYTES_OF_LAYER) / self._reading_rate()
        missed = (self.expert_bytes - self.resident_bytes) * census.active / max(census.experts, 1)
        waits = self._seconds_to_read(missed, memory, is_pass=False)
        return Cost(memory, waits and 1 / (seconds + sum(waits)))

    def tuning_memory(self, rank: int) -> float:
        census = self.census
        kept = self.tokens * census.layers * census.hidden * self.storage.head.dtype.itemsize
        weights = self.other_bytes + self.resident_bytes + _BYTES_OF_TRAINED * rank * census.adapted
        return _TRAINER_BYTES + weights + 2 * kept + 4 * self._working_bytes()

    def tuning(self, rank: int) -> Cost:
        """A layer runs forward twice, and the head once."""
        census, storage, memory = self.census, self.storage, self.tuning_memory(rank)
        mixing = census.attention_flop(self.tokens) + census.recurrent
        seconds = 0.0
        for flop, coding, rows, passes in (
            (2 * census.active, storage.experts, self.tokens * census.top_k // census.routed[0], 2),
            (2 * census.linear, storage.linear, self.tokens, 2),
            (2 * census.head, storage.head, self.tokens, 1),
            (2 * mixing, storage.head._replace(format=None), self.tokens, 2),
        ):
            forward, backward = rates.multiplying(coding, self._shape, rows)
            seconds += self.tokens * flop * (passes / forward + 1 / backward) * (1 + _SMALL_OPERATORS)
        seconds += rank * census.adapted * _BYTES_OF_UPDATE / self._reading_rate()
        waits = self._seconds_to_read(2 * (self.expert_bytes - self.resident_bytes), memory, is_pass=True)
        return Cost(memory, waits and self.tokens / max(seconds + waits[0], sum(waits)))
