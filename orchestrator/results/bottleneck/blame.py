"""Says how much of a request's time each part of the deployment is to blame for.

A long wait is not yet the fault of the place where it is spent. So each is set against that of a
request that ran alone, and against what the gauges of that place show.
"""

from dataclasses import dataclass
from functools import cached_property

from orchestrator.results.bottleneck.obstacle import FULL_CACHE, Queue
from orchestrator.results.bottleneck.passage import MOST_OVERLAP, Passage


@dataclass(frozen=True)
class Blame:
    """Times are in seconds, for the mean request."""

    loaded: Passage
    alone: Passage | None

    @cached_property
    def lost(self) -> float | None:
        """How much longer a request takes than it would alone."""
        return self._later_start + self._slower_steps if self.alone else None

    @cached_property
    def costs(self) -> dict[str, float]:
        """What each suspect adds to a request. "room" and "steps" are both the generator's."""
        loaded, room, front = self.loaded, self._for_room, self._in_the_front_end
        if loaded.generator.name == "server":
            slower = max((self.lost or 0) - front, loaded.generator_queue or 0) - room
            return {"room": room, "steps": max(slower, 0), "router": front}
        # What a slow front end does not add to TTFT, it adds to the steps that the client sees.
        late = max(self._later_start - room, 0)
        steps = max(self._slower_steps - max(front - late, 0), 0)
        prefill = self._at_prefill(late - front)
        if room and (Queue(loaded.prefill).kv_usage or 0) >= FULL_CACHE:
            prefill, room = 0, room + prefill  # Prefill is full of what decode has not fetched.
        found = {"prefill": prefill, "room": room, "steps": steps, "router": front}
        return found | {"transfer": loaded.transfer or 0}

    @property
    def _later_start(self) -> float:
        return max(self.loaded.ttft - self.alone.ttft, 0) if self.alone else 0

    @property
    def _slower_steps(self) -> float:
        loaded, alone = self.loaded, self.alone
        share = 1 - alone.tpot / loaded.tpot if alone and alone.tpot and loaded.tpot else 0
        return max(share, 0) * (loaded.whole - loaded.ttft)

    @property
    def _in_the_front_end(self) -> float:
        usual = (self.alone and self.alone.outside) or 0
        return min(max((self.loaded.outside or 0) - usual, 0), self.lost or 0)

    @cached_property
    def _for_room(self) -> float:
        """The wait that the generator's own cache or limit causes."""
        loaded, own = self.loaded, 1 - self._held_for_prefill
        admission, queued = loaded.admission or 0, loaded.generator_queue or 0
        if loaded.generator.seconds("admission") is not None:  # These timers need no gauge's word.
            usual = (self.alone and self.alone.admission) or 0
            return min(max(admission - usual, 0) * own + queued, loaded.ttft)
        return min((admission + queued) * own, loaded.ttft) if loaded.queue.obstacle else 0

    @cached_property
    def _held_for_prefill(self) -> float:
        """The share of decode's room that is taken by requests in prefill's queue."""
        loaded, occupancy = self.loaded, self.loaded.queue.occupancy
        if (waited := loaded.generator.seconds("kv_wait")) is not None:
            usual = (
                (self.alone.generator.seconds("kv_wait") or self.alone.ttft) if self.alone else 0
            )
            return max(waited - usual, 0) / (waited + loaded.whole - loaded.ttft or 1)
        held = occupancy.running + occupancy.awaiting_kv if occupancy else 0
        both = (loaded.generator_queue or 0) + (loaded.at_prefill or 0)
        return (
            occupancy.awaiting_kv / held
            if occupancy and held and both > MOST_OVERLAP * loaded.ttft
            else 0
        )

    def _at_prefill(self, at_most: float) -> float:
        """Prefill's own queue always counts. Its batches may also be slow, with no queue at all."""
        loaded, alone, queued = self.loaded, self.alone, self.loaded.prefill_queue or 0
        if not alone or loaded.at_prefill is None:
            return min(queued, loaded.ttft)
        usual = alone.at_prefill or max(alone.ttft - (loaded.transfer or 0), 0)
        spent = loaded.at_prefill - usual + (loaded.admission or 0) * self._held_for_prefill
        return min(max(min(spent, at_most), queued), loaded.ttft)
