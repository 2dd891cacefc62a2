"""When to try a failed install again, and when to give up."""

from dataclasses import dataclass

# Rounds from one try to the next. A job that has never installed is probably wrong. One that has is probably waiting
# for a package index, which is worth an hour of an idle pod.
_GAPS = (1, 1)
_PATIENT_GAPS = (1, 2, 4, 8, 15, 15, 15)


@dataclass
class Installs:
    has_worked: bool = False
    failures: int = 0  # in a row
    rounds_to_wait: int = 0

    def is_due(self) -> bool:
        """Call it once a round."""
        self.rounds_to_wait = max(0, self.rounds_to_wait - 1)
        return not self.rounds_to_wait

    def note_success(self) -> None:
        self.has_worked, self.failures = True, 0

    def note_failure(self) -> bool:
        """Returns whether there will be another try."""
        gaps = (_PATIENT_GAPS if self.has_worked else _GAPS)[self.failures :]
        self.failures += 1
        self.rounds_to_wait = gaps[0] if gaps else 0
        return bool(gaps)
