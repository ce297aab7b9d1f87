"""Where the mean request's time goes, by the workers' own timers and gauges."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from orchestrator.results.bottleneck.roles import FULL_CACHE, Queue, Role

MOST_OVERLAP = 1.25  # Stages that add up to more than this times TTFT have run side by side.


@dataclass(frozen=True)
class Passage:
    """Times are in seconds, and are None where no metric gives them."""

    roles: Mapping[str, Role]
    # These are the client's figures.
    whole: float
    ttft: float
    tpot: float | None
    rate: float | None = None  # requests a second
    is_alone: bool = False
    usual_transfer: float = 0  # that of a lone request, which no load makes shorter

    def role(self, name: str) -> Role:
        return self.roles.get(name) or Role(name, ())

    @cached_property
    def prefill(self) -> Role:
        return self.role("prefill")

    @cached_property
    def generator(self) -> Role:
        """The role that makes the answer."""
        return self.role("server" if "server" in self.roles else "decode")

    @cached_property
    def queue(self) -> Queue:
        """The generator's queue."""
        return Queue(self.generator)

    def _waited(self, requests: float | None) -> float | None:
        """Little's law turns the mean length of a queue into the mean wait."""
        return requests / self.rate if self.rate and requests is not None else None

    @cached_property
    def admission(self) -> float | None:
        """SGLang's decode sets a request's cache aside before prefill may begin it."""
        timed = self.generator.seconds("admission")
        return self._waited(self.generator.mean("unadmitted")) if timed is None else timed

    @cached_property
    def prefill_queue(self) -> float | None:
        return self.prefill.seconds("queue") or self._waited(self.prefill.mean("waiting"))

    @cached_property
    def _in_prefill(self) -> float | None:
        held = self.prefill.mean("running", "waiting") or self.prefill.mean("in_flight")
        return self.prefill.seconds("request") or self._waited(held)

    @cached_property
    def at_prefill(self) -> float | None:
        """It leaves out what prefill spends in waiting for decode, or in sending to it."""
        if self._in_prefill is None:
            return None
        sending = 0 if self._is_fetched else self.transfer or 0
        return max(self._in_prefill - (self.admission or 0) - sending, 0)

    @cached_property
    def _is_fetched(self) -> bool:
        """SGLang's prefill holds a request until it is sent. Others' decode queues it meanwhile."""
        return self.prefill.seconds("send") is None and self.generator.seconds("queue") is not None

    @cached_property
    def transfer(self) -> float | None:
        if (sent := self.prefill.seconds("send")) is not None:
            # Under load, SGLang notices that a transfer has ended only after its next forward pass.
            unnoticed = 0 if self.is_alone else self.prefill.seconds("forward") or 0
            return max(sent - unnoticed, min(self.usual_transfer, sent))
        if self._is_fetched:
            return self.generator.seconds("transfer") or self._untimed_fetch
        handover = self.role("router").seconds("handover")
        first = self.generator.seconds("first_token")
        return max(handover - first, 0) if handover and first is not None else None

    @property
    def _untimed_fetch(self) -> float | None:
        """MoRI-IO has no timer, but with nothing else to wait for, decode's queue is the fetch."""
        if self._in_prefill is None:
            return None
        queued, awaited = self.generator.seconds("queue") or 0, self.generator.mean("awaiting_kv")
        seen = queued if self.is_alone else 0 if self.queue.obstacle else self._waited(awaited)
        # Decode may get the request together with prefill, and then waits for that as well.
        return min(
            max(seen or 0, self.usual_transfer), queued, max(self.ttft - self._in_prefill, 0)
        )

    @cached_property
    def generator_queue(self) -> float | None:
        generator = self.generator
        if (queued := generator.seconds("queue")) is not None:
            return max(queued - (self.transfer or 0) * self._is_fetched, 0)
        waited, first = self._waited(generator.mean("waiting")), generator.seconds("first_token")
        if generator.name == "decode" and waited != 0 and first:  # A timer beats a sampled gauge.
            return max(first - (self.tpot or 0), 0)
        return waited

    @cached_property
    def outside(self) -> float | None:
        """The time that a request is in no worker."""
        first, last = self.prefill.seconds("request"), self.generator.seconds("request")
        if last is None or (first is None and self.generator.name == "decode"):
            return None
        is_side_by_side = self.generator.seconds("kv_wait") is not None
        inside = max(first or 0, last) if is_side_by_side else (first or 0) + last
        return max(self.whole - inside, 0)

    @property
    def stages(self) -> dict[str, float]:
        """The stages of TTFT that were measured, and the rest of it."""
        found: dict[str, float | None] = {}
        if self.generator.name == "server":
            found = {
                "prefill_queue": self.generator_queue,
                "prefill": self.generator.seconds("forward"),
            }
        elif self.at_prefill is not None:
            forward = self.prefill.seconds("forward")
            found = {
                "admission": self.admission,
                "prefill_queue": None if forward is None else max(self.at_prefill - forward, 0),
                "prefill": self.at_prefill if forward is None else forward,
                "transfer": self.transfer,
                "decode_queue": self.generator_queue,
            }
        known = {name: seconds for name, seconds in found.items() if seconds is not None}
        if "prefill" not in known or (timed := sum(known.values())) > MOST_OVERLAP * self.ttft:
            return {}
        if timed <= self.ttft:
            return known | {"rest": self.ttft - timed}
        # Stages overlap a little, and the workers also time the canary's requests.
        return {name: seconds * self.ttft / timed for name, seconds in known.items()}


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
