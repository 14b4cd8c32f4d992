"""Lend the few rows of a large table to its users, who take turns if there are too many."""

import numpy as np

TURN = 32  # passes for which a request keeps its row while others wait


class Turns:
    def __init__(self, rows: int, slots: int) -> None:
        self.spare = rows
        """The table's last row, for padding and for every slot that has no other."""
        self.row_of = np.full(slots, self.spare)
        self.waiting: list[int] = []
        self._free = list(reversed(range(rows)))
        self._held_since: dict[int, int] = {}  # by slot, the oldest first
        self._passes = 0

    def join(self, slot: int) -> None:
        self.waiting.append(slot)

    def leave(self, slot: int) -> None:
        if slot in self._held_since:
            del self._held_since[slot]
            self._free.append(int(self.row_of[slot]))
            self.row_of[slot] = self.spare
        elif slot in self.waiting:
            self.waiting.remove(slot)

    def next_pass(self) -> list[int]:
        """Returns the slots that now get a row, which the caller must fill."""
        self._passes += 1
        served: list[int] = []
        while self.waiting and (self._free or self._end_oldest_turn()):
            slot = self.waiting.pop(0)
            self.row_of[slot], self._held_since[slot] = self._free.pop(), self._passes
            served.append(slot)
        return served

    def _end_oldest_turn(self) -> bool:
        slot, since = next(iter(self._held_since.items()))
        if self._passes - since < TURN:
            return False
        self.leave(slot)
        self.join(slot)
        return True
