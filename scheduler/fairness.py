"""Share the forward passes by the rows that each customer uses. Integers only.

A pass takes as long as its rows, so one wide window slows every request beside it. A customer
is a request with all its `n` answers. It owes the rows of each wide pass that it runs, and pays
them off at twice the rate at which the lightest customer uses rows. Until it has, it runs only
windows within that allowance. A customer that uses no more than the allowance on average owes
nothing, so similar requests all run in every pass.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

FREE_ROWS = 128
"""The least allowance. A GPU runs this many rows in about the time of one."""
ROWS_FOR_ANSWERS = 768
"""A customer's answers stop joining a pass at this many rows, since a newcomer must sit it out."""


@dataclass(slots=True, eq=False)
class _Customer:
    name: str
    priority: int  # lower is more urgent
    widest: int  # rows past this are a block-causal prefill, which is not charged
    seats: int  # how many of its answers may be queued or running at once
    seated: int = 0
    parked: deque[str] = field(default_factory=deque)
    rows: int = 0
    passes: int = 0
    debt: int = 0

    @property
    def mean_rows(self) -> int:
        return self.rows // self.passes if self.passes else self.widest


class FairShare:
    """In each pass: `start_pass`, then `allows` and `take` for each window, then `charge`."""

    def __init__(self) -> None:
        self._by_name: dict[str, _Customer] = {}
        self._by_request: dict[str, _Customer] = {}
        self._parked: set[str] = set()
        self._arrived: list[_Customer] = []
        self._vacated: list[_Customer] = []
        self._allowances: dict[_Customer, int] = {}  # of those in debt
        self._taken: dict[_Customer, int] = {}

    @property
    def num_parked(self) -> int:
        return len(self._parked)

    def add(self, req_id: str, name: str, priority: int, widest: int, room: int) -> bool:
        """Whether the answer may join the queue now. The engine has `room` for so many like it."""
        if (customer := self._by_name.get(name)) is None:
            seats = max(1, room * 3 // 4)  # the rest is for whoever comes next
            customer = self._by_name[name] = _Customer(name, priority, widest, seats)
            self._arrived.append(customer)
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

    def start_pass(self, running: Iterable[str]) -> None:
        arrived, self._arrived, self._taken = self._arrived, [], {}
        if not self._allowances:
            return
        lightest: dict[int, int] = {}  # by priority
        for rival in (*map(self._by_request.__getitem__, running), *arrived):
            mean = rival.mean_rows
            if mean <= lightest.get(rival.priority, mean):
                lightest[rival.priority] = mean
        for customer in list(self._allowances):
            # Nobody waits for a less urgent customer.
            rivals = (mean for priority, mean in lightest.items() if priority <= customer.priority)
            allowance = max(FREE_ROWS, 2 * min(rivals, default=customer.mean_rows))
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
        if customer.debt and taken + min(rows, customer.widest) > self._allowances[customer]:
            return False
        return taken < ROWS_FOR_ANSWERS

    def take(self, req_id: str, rows: int) -> None:
        customer = self._by_request[req_id]
        if customer.seated > 1:
            self._taken[customer] = self._taken.get(customer, 0) + min(rows, customer.widest)

    def give_back(self, req_id: str, rows: int) -> None:
        if (customer := self._by_request[req_id]) in self._taken:
            self._taken[customer] -= min(rows, customer.widest)

    def charge(self, scheduled: Mapping[str, int]) -> None:
        """`scheduled` holds the rows of each request that is in the pass."""
        used: dict[_Customer, int] = {}
        for req_id, rows in scheduled.items():
            customer = self._by_request[req_id]
            used[customer] = used.get(customer, 0) + min(rows, customer.widest)
        for customer, rows in used.items():
            customer.rows += rows
            customer.passes += 1
            if customer.debt or rows > FREE_ROWS:
                customer.debt += rows
                self._allowances.setdefault(customer, FREE_ROWS)
