"""The scheduler that trains several runs in one batch, to fill the text tower's micro-batches.

The prompts of one run do not saturate a CPU or a GPU. Runs join the batch up to the token budget
of a micro-batch, and leave it when they finish. A run that never calls the tower trains alone.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from utl.common.timer import read_timer
from utl.training.batched_step import BatchedStepRunner
from utl.training.loop import ProgressBar, TrainingState
from utl.training.loop import train as train

MAX_BATCHED_RUNS = 32  # bounds the memory of their features, and the work lost on a kill

logger = logging.getLogger(__name__)


def train_batched_runs[Job](
    jobs: Iterable[Job], create_state: Callable[[Job], TrainingState]
) -> Iterator[tuple[Job, TrainingState | Exception]]:
    """Yield each job when it ends, with its trained state or the exception that stopped it.

    If a batch fails, as when one run diverges or memory runs out, its runs restart one at a time.
    """
    pending_jobs = deque(jobs)
    active_jobs: list[Job] = []
    states: list[TrainingState] = []
    capacity = 1
    max_runs = MAX_BATCHED_RUNS
    while pending_jobs or states:
        try:
            while pending_jobs and len(states) < capacity:
                active_jobs.append(pending_jobs.popleft())
                states.append(create_state(active_jobs[-1]))
            max_capacity = max_runs if pending_jobs else 1
            if len(states) == max_capacity == 1:
                train(states[0])
            else:
                capacity = _step_batch(states, max_capacity) or capacity
        except Exception as error:
            if len(active_jobs) == 1:
                yield active_jobs[0], error
            else:
                logger.info("The batched runs failed, and restart one at a time: %.120s", error)
                pending_jobs.extendleft(reversed(active_jobs))
                capacity = max_runs = 1
            active_jobs = []
            states = []
        for finished_state in [state for state in states if not state.next_step]:
            index = states.index(finished_state)
            yield active_jobs.pop(index), states.pop(index)


def _step_batch(states: Sequence[TrainingState], max_runs: int) -> int:
    """Step all runs until one finishes or the token budget admits another.

    Return the capacity in runs, at most `max_runs`, or 0 if no step ran.
    """
    runner = BatchedStepRunner()
    run_count = len(states)
    capacity = 0
    with ProgressBar(states[0], "Training" if run_count == 1 else f"Training {run_count} runs"):
        while capacity <= run_count and all(state.next_step for state in states):
            start_time = read_timer()
            run_terms = runner.run_step([state.next_step for state in states if state.next_step])
            seconds = read_timer() - start_time
            utilizations = runner.token_utilizations
            total_utilization = sum(utilizations)
            for state, terms, utilization in zip(states, run_terms, utilizations, strict=True):
                fraction = utilization / total_utilization if total_utilization else 1 / run_count
                state.runs_in_batch = max(state.runs_in_batch, run_count)
                state.record_step(terms, seconds * fraction)
            capacity = 1
            if total_utilization:
                capacity = min(max_runs, max(1, int(run_count / total_utilization)))
    return capacity
