"""Share the forward passes by the rows that each customer uses. Integers only.

A pass takes as long as its rows, so one wide window slows every request beside it. A customer
is one client's request, with all its prompts and answers. Its *allowance* is twice the rows that
the lightest customer uses in a pass. The rows of a wide pass become its *debt*, and each later pass
takes one allowance off that. While it is in debt, it runs only windows within the allowance. A
customer that stays within the allowance on average has no debt, so similar requests all run in
every pass.

A customer can end before it has paid. A wide newcomer then starts with what is left of that debt,
or a client could avoid it all by sending one pass in each request.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class Sizes(NamedTuple):
    """In rows. A request that arrives must wait for the pass under way, hence the last two."""

    free: int  # the least allowance
    answers: int  # a customer's answers stop joining a pass at this many
    chunk: int  # of a block-causal prefill that is paid for


GPU_SIZES = Sizes(free=128, answers=768, chunk=512)
"""A GPU runs 128 rows in about the time of one."""
CPU_SIZES = Sizes(free=64, answers=384, chunk=256)
"""On a CPU every row takes time, so a wide pass saves little."""


@dataclass(slots=True, eq=False)
class _Customer:
    name: str
    priority: int  # lower is more urgent
    widest: int  # the rows of its widest window, leaving out a block-causal prefill
    seats: int  # how many of its answers may be queued or running at once
    seated: int = 0
    parked: deque[str] = field(default_factory=deque)
    rows: int = 0  # charged so far, in all its passes
    passes: int = 0
    debt: int = 0
    pays_for_prefill: bool = False

    def charged(self, rows: int) -> int:
        """How many of a window's `rows` count. One prompt's prefill is free, since it is soon over.
        A customer with several answers, or one that scores text, pays in full."""
        return rows if self.pays_for_prefill else min(rows, self.widest)

    @property
    def mean_rows(self) -> int:
        return self.rows // self.passes if self.passes else self.widest


class FairShare:
    """In each pass: `start_pass`, then `allows` and `take` for each window, then `charge`."""

    def __init__(self, sizes: Sizes = GPU_SIZES) -> None:
        self._sizes = sizes
        self._by_name: dict[str, _Customer] = {}
        self._by_request: dict[str, _Customer] = {}
        self._parked: set[str] = set()
        self._arrived: list[_Customer] = []  # since the last pass
        self._vacated: list[_Customer] = []  # those that may have a seat free for a parked answer
        self._allowances: dict[_Customer, int] = {}  # of those in debt
        self._taken: dict[_Customer, int] = {}  # rows in the pass being scheduled
        self._unpaid = 0  # the largest debt of a customer that has ended

    @property
    def num_parked(self) -> int:
        return len(self._parked)

    def add(
        self, req_id: str, name: str, priority: int, widest: int, room: int, scores: bool = False
    ) -> bool:
        """Whether the answer may join the queue now. If not, it is *parked* until `unpark`.

        `name` is its customer's, and `room` is how many answers of its size the engine can run at
        once.
        """
        if (customer := self._by_name.get(name)) is None:
            seats = max(1, room * 3 // 4)  # the rest is for whoever comes next
            customer = self._by_name[name] = _Customer(name, priority, widest, seats)
            customer.pays_for_prefill = scores
            self._arrived.append(customer)
            if self._unpaid and widest > self._sizes.free:
                customer.debt, self._allowances[customer] = self._unpaid, self._sizes.free
        else:
            customer.widest, customer.pays_for_prefill = max(customer.widest, widest), True
        self._by_request[req_id] = customer
        if customer.seated < customer.seats:
            customer.seated += 1
            return True
        customer.parked.append(req_id)
        self._parked.add(req_id)
        return False

    def remove(self, req_id: str) -> None:
        customer = self._by_request.pop(req_id)
        if req_id in self._parked:
            self._parked.remove(req_id)
            customer.parked.remove(req_id)
        else:
            customer.seated -= 1
        if customer.parked:
            self._vacated.append(customer)
        elif not customer.seated:
            del self._by_name[customer.name]
            self._allowances.pop(customer, None)
            self._unpaid = max(self._unpaid, min(customer.debt, customer.rows))

    def unpark(self) -> list[str]:
        """The answers that may join the queue, now that others of their customer have ended."""
        released = []
        while self._vacated:
            customer = self._vacated.pop()
            while customer.parked and customer.seated < customer.seats:
                customer.seated += 1
                released.append(customer.parked.popleft())
        self._parked.difference_update(released)
        return released

    def begun(self, started: Iterable[str]) -> set[str]:
        """All the answers of the customers that have had a pass, or own one of `started`."""
        owners = {self._by_request[req_id] for req_id in started}
        return {req_id for req_id, own in self._by_request.items() if own.passes or own in owners}

    def start_pass(self, running: Iterable[str]) -> None:
        """Work out the allowance of each customer in debt, and take that much off its debt."""
        arrived, self._arrived, self._taken = self._arrived, [], {}
        self._unpaid = max(0, self._unpaid - self._sizes.free)
        if not self._allowances:
            return
        lightest: dict[int, int] = {}  # the least mean rows of a customer, by priority
        for rival in (*map(self._by_request.__getitem__, running), *arrived):
            mean = rival.mean_rows
            if mean <= lightest.get(rival.priority, mean):
                lightest[rival.priority] = mean
        for customer in list(self._allowances):
            # Nobody waits for a less urgent customer.
            rivals = (mean for priority, mean in lightest.items() if priority <= customer.priority)
            allowance = max(self._sizes.free, 2 * min(rivals, default=customer.mean_rows))
            if customer.debt <= allowance or customer.mean_rows <= allowance:
                customer.debt = 0
                del self._allowances[customer]
            else:
                customer.debt -= allowance
                self._allowances[customer] = allowance

    def allows(self, req_id: str, rows: int) -> bool:
        """Whether a window of so many rows may join the pass."""
        customer = self._by_request[req_id]
        taken = self._taken.get(customer, 0)
        if customer.debt and taken + customer.charged(rows) > self._allowances[customer]:
            return False
        return taken < self._sizes.answers

    def longest_chunk(self, req_id: str, usual: int) -> int:
        """The most rows of a block-causal prefill that the request may run in one pass."""
        pays = self._by_request[req_id].pays_for_prefill
        return min(usual, self._sizes.chunk) if pays else usual

    def take(self, req_id: str, rows: int) -> None:
        customer = self._by_request[req_id]
        if customer.seated > 1:
            self._taken[customer] = self._taken.get(customer, 0) + customer.charged(rows)

    def give_back(self, req_id: str, rows: int) -> None:
        if (customer := self._by_request[req_id]) in self._taken:
            self._taken[customer] -= customer.charged(rows)

    def charge(self, scheduled: Mapping[str, int]) -> None:
        """`scheduled` holds the rows of each request that is in the pass."""
        used: dict[_Customer, int] = {}
        for req_id, rows in scheduled.items():
            customer = self._by_request[req_id]
            used[customer] = used.get(customer, 0) + customer.charged(rows)
        for customer, rows in used.items():
            customer.rows += rows
            customer.passes += 1
            if customer.debt or rows > self._sizes.free:
                customer.debt += rows
                self._allowances.setdefault(customer, self._sizes.free)
