"""The workers of one platform, and how they share its buckets. One that is lost leaves its buckets to the others."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from autotune.search.study import ROUND
from autotune.tuning import schedule
from autotune.tuning.child import LostError
from autotune.tuning.job import Job, Rig
from autotune.tuning.options import Sampler
from autotune.workloads.task import Task

EXHAUSTIVE_ROUND = 64


class Crew:
    """A bucket stays with one worker, so that all of its times are from one card."""

    def __init__(
        self, tasks: Sequence[Task], rigs: Sequence[Rig], progress: Callable[[], object], note: Callable[[str], object]
    ) -> None:
        self._options, self._ledger, self._gpu = rigs[0].options, rigs[0].ledger, rigs[0].worker.gpu
        self._progress, self._note = progress, note
        # The weightiest first, in case the sweep is stopped.
        self._waiting = deque(sorted(tasks, key=self._weight, reverse=True))
        self._held: dict[Rig, list[Job]] = {rig: [] for rig in rigs}
        self._fair_share = math.ceil(len(tasks) / len(rigs))
        self.finished: dict[Task, Job] = {}
        self.failure: LostError | None = None
        """Set if no worker is left."""

    async def run(self) -> None:
        self._deal()
        size = 0
        while size != len(self._held):  # Again after a loss, since the others may have finished before it.
            size = len(self._held)
            await schedule.together([self._work(rig) for rig in self._held])
        for job in itertools.chain(*self._held.values()):
            self.finished[job.task] = job

    async def _work(self, rig: Rig) -> None:
        gpu, options = self._gpu, self._options
        # Enough buckets in flight to keep its share of the compilers busy.
        width = 1 if gpu.interpreted else max(2, 2 * rig.compilers.size_per_gpu // ROUND)
        if options.deadline is None:
            size = EXHAUSTIVE_ROUND if options.sampler is Sampler.EXHAUSTIVE and not gpu.interpreted else ROUND
            work = schedule.in_turn(self._taken(rig), min(width, self._fair_share), size, self._finish)
        else:
            work = schedule.within_budget(self._held[rig], width, options.deadline, self._progress)
        try:
            await schedule.together([self._survey(rig), work])
        except LostError as error:
            self._lose(rig, error)

    async def _survey(self, rig: Rig) -> None:
        """While the first configs compile, the card is idle."""
        if self._options.ceilings and not self._gpu.interpreted and rig is next(iter(self._held)):
            async with rig.worker.turn:
                if not self._ledger.has_ceilings():
                    self._ledger.add_ceilings(await rig.worker.ceilings())

    def _taken(self, rig: Rig) -> Iterator[Job]:
        while self._waiting:
            self._held[rig].append(job := Job(self._waiting.popleft(), rig))
            yield job

    def _deal(self) -> None:
        """A budget is shared out among all of a worker's buckets at once, so it must have them from the start."""
        if self._options.deadline is not None:
            for rig, _ in zip(itertools.cycle(self._held), range(len(self._waiting)), strict=False):
                self._held[rig].append(Job(self._waiting.popleft(), rig))

    def _finish(self, job: Job) -> None:
        self.finished[job.task] = job
        self._progress()

    def _lose(self, rig: Rig, error: LostError) -> None:
        """Their trials so far are in the database, where the next job finds them."""
        jobs = [job for job in self._held.pop(rig) if job.task not in self.finished]
        self.finished |= {job.task: job for job in jobs if job.winner}
        self._waiting.extendleft(job.task for job in reversed(jobs) if not job.winner)
        if self._held:
            self._note(f"warning: {error}. The other workers take its buckets")
            self._deal()
        else:
            self.failure = error

    def _weight(self, task: Task) -> float:
        return task.count * task.op.least_cost(task.problem, self._gpu)
