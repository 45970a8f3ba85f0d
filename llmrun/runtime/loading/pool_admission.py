"""Shares memory and workers among a pool's models: each load makes room for itself, and reserves it.

Cold loads take turns, in the order of their arrival. A failover takes no turn, so it waits for another model's load
only if it can't fit beside that model.
"""

import logging
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from llmrun.chat.output_parser import Outline
from llmrun.engine.protocol import Answer, Event
from llmrun.errors import AbsentWorkerError, ModelError
from llmrun.planning.search.eviction import Resident, resident, victims
from llmrun.runtime.lifecycle.messages import Unload
from llmrun.runtime.loading.owner import Owner
from llmrun.runtime.planner_client import Neighbours
from llmrun.types.plans import Plan

Planner = Callable[[Neighbours], Plan]

_log = logging.getLogger("llmrun")


class LoadCancelledError(Exception):
    """The supervisor no longer wants this load."""


@dataclass(eq=False)
class _Reservation:
    """The room of one engine process, from just before its start to its end."""

    ticket: "Ticket"
    plan: Plan

    @property
    def is_loading(self) -> bool:
        return self.ticket.is_open

    def as_resident(self) -> Resident:
        """Describes it as it is once it has loaded."""
        state = self.ticket.owner.state
        return resident(self.plan, state.is_emptied, state.request_count > 0, state.last_used)

    def as_loading_resident(self) -> Resident:
        """Describes it as holding nothing yet, so that no other load counts on memory that it is about to take."""
        return replace(self.as_resident(), held_bytes={})


class PoolAdmission:
    """Knows which loads are under way, and what room each engine holds. A model outside a pool has one to itself.

    Its lock guards only this bookkeeping. It is never held while planning or loading, and guards no model's state.
    """

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.tickets: list[Ticket] = []  # of the loads under way, in the order of their arrival
        self.reservations: list[_Reservation] = []

    def ticket(self, owner: Owner, is_failover: bool) -> "Ticket":
        return Ticket(self, owner, is_failover)


class Ticket:
    """One load's claim on the pool. The engine thread holds it open, in a `with` block, for as long as it loads.

    The room that it has reserved stays taken after that, until `release`. Any thread may `cancel` it.
    """

    def __init__(self, pool: PoolAdmission, owner: Owner, is_failover: bool) -> None:
        self.owner = owner
        self.is_open = False
        self._pool = pool
        self._is_failover = is_failover
        self._is_cancelled = False
        self._has_turn = False
        self._awaited_unloads: Sequence[_Reservation] = ()
        self._awaited_loads: Sequence[_Reservation] = ()  # by a failover; a cold load waits for all
        self._evictions: dict[Owner, Callable[[], None]] = {}  # each with the function that withdraws it

    def __enter__(self) -> Self:
        with self._pool.changed:
            self.is_open = True
            self._pool.tickets.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        with self._pool.changed:
            for withdraw in self._evictions.values():
                withdraw()
            self.is_open = False
            self._pool.tickets.remove(self)
            self._pool.changed.notify_all()

    def reserve(self, plan_beside: Planner) -> Plan:
        """Waits for the load's turn, unloads the models that must go, and returns a plan whose room is reserved.

        The model is placed as well as it would be beside only the pinned models. A failover also leaves alone the
        models that are loading, if it can.
        """
        while True:
            others = self._take_turn()
            loading = [each for each in others if each.is_loading]
            try:
                plan = self._make_room_and_plan(plan_beside, others, loading)
            except (ModelError, AbsentWorkerError):
                if loading:
                    self._wait_for_loads_if_that_helps(plan_beside, others, loading)
                elif self._knows_all(others):
                    raise
                continue
            with self._pool.changed:
                self.check_wanted()
                if plan and self._knows_all(others):
                    self._pool.reservations.append(_Reservation(self, plan))
                    return plan

    def release(self) -> None:
        """Gives the reserved room back, once the engine's process is gone."""
        with self._pool.changed:
            self._pool.reservations = [each for each in self._pool.reservations if each.ticket is not self]
            self._pool.changed.notify_all()

    def cancel(self) -> None:
        """Ends the load's waits with LoadCancelledError, and tells other loads that its room will soon be free."""
        with self._pool.changed:
            self._is_cancelled = True
            self._pool.changed.notify_all()

    def check_wanted(self) -> None:
        if self._is_cancelled:
            raise LoadCancelledError

    def _make_room_and_plan(
        self, plan_beside: Planner, others: Sequence[_Reservation], loading: Sequence[_Reservation]
    ) -> Plan | None:
        """Returns a plan, or None if the load must look at the pool again first."""

        def described(each: _Reservation) -> Resident:
            return each.as_loading_resident() if each in loading else each.as_resident()

        staying = [each for each in others if each in loading or each.ticket.owner.is_pinned]
        movable = {described(each): each for each in others if each not in staying}
        if movable:
            best_plan = plan_beside(Neighbours([described(each) for each in staying], list(movable)))
            leaving = victims(best_plan, list(movable))
            busy = [victim for victim in leaving if victim.is_busy]
            self._evict([movable[victim] for victim in busy or leaving])  # idle ones serve on while busy ones finish
            if busy and len(busy) < len(leaving):
                return None
        left = self._take_turn()
        if any(each not in others for each in left):
            return None
        return plan_beside(Neighbours([described(each) for each in left]))

    def _wait_for_loads_if_that_helps(
        self, plan_beside: Planner, others: Sequence[_Reservation], loading: Sequence[_Reservation]
    ) -> None:
        """Has the next turn wait for those loads. Raises the planner's error if the model won't fit after them."""
        pinned = [each.as_resident() for each in others if each.ticket.owner.is_pinned]
        movable = [each.as_resident() for each in others if not each.ticket.owner.is_pinned]
        plan_beside(Neighbours(pinned, movable))
        self._awaited_loads = loading

    def _evict(self, reservations: Sequence[_Reservation]) -> None:
        """Has models unload once their requests have finished. The turn is given up, so that others load meanwhile."""
        if not reservations:
            return
        with self._pool.changed:
            self.check_wanted()
            for reservation in reservations:
                self._ask_to_unload(reservation.ticket.owner)
            self._awaited_unloads = reservations
            self._has_turn = False
            self._pool.changed.notify_all()

    def _ask_to_unload(self, victim: Owner) -> None:
        def log(event: Event | Outline) -> None:
            if isinstance(event, Answer):
                _log.info("%s is unloaded, to make room for %s.", victim.name, self.owner.name)

        victim.check_process()  # in a fork, nothing would read the message
        if withdraw_earlier := self._evictions.get(victim):
            withdraw_earlier()
        self._evictions[victim] = victim.start(Unload(math.inf), log)

    def _take_turn(self) -> list[_Reservation]:
        """Waits until this load may plan, and returns the other models' reservations."""
        with self._pool.changed:
            self._pool.changed.wait_for(lambda: self._is_cancelled or self._may_plan())
            self.check_wanted()
            self._has_turn = True
            return list(self._pool.reservations)

    def _may_plan(self) -> bool:
        if any(each.ticket._is_cancelled for each in self._pool.reservations):  # its memory is about to be free
            return False
        if self._waits_for_room() or self._waits_for_loads():
            return False
        if self._has_turn or self._is_failover:
            return True
        tickets = self._pool.tickets
        if any(ticket._has_turn for ticket in tickets):
            return False
        first_in_line = next((ticket for ticket in tickets if not ticket._waits_for_room()), None)
        return first_in_line is self

    def _waits_for_loads(self) -> bool:
        loading = [each for each in self._pool.reservations if each.is_loading]
        return any(not self._is_failover or each in self._awaited_loads for each in loading)

    def _waits_for_room(self) -> bool:
        """Says whether it waits for models to go, or its own model has gone for a load that is still under way."""
        if any(each in self._pool.reservations for each in self._awaited_unloads):
            return True
        if self._is_failover or self._has_turn:
            return False
        earlier = self._pool.tickets[: self._pool.tickets.index(self)]
        return any(self.owner in ticket._evictions for ticket in earlier)

    def _knows_all(self, others: Sequence[_Reservation]) -> bool:
        """Says whether no load has reserved room since `others` were read."""
        return all(each in others for each in self._pool.reservations)
