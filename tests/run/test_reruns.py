from memkit.catalog.gpus import LARGEST_MEMORY
from memkit.records.command import Command
from memkit.run.reruns import after_rerun, next_job
from memkit.worker.protocol import Job, Loop, RerunReason, Result, Script

REASONS = RerunReason.COLD_COMPILE, RerunReason.SKIPPED_WORK_WAS_NEEDED, RerunReason.OUT_OF_MEMORY
EVERY_REASON = Result("oom", "out of memory", rerun_reasons=REASONS, finished_steps=2)


def reruns(job, may_repeat=True):
    while job := next_job(job, EVERY_REASON, may_repeat):
        yield job


def test_a_loop_is_run_again_once_for_each_reason(null):
    first = Job(Loop(b"", 3, 10), null, skip_unused_work=True)
    assert [(job.rerun_for[-1], job.skip_unused_work) for job in reruns(first)] == [
        (RerunReason.COLD_COMPILE, True),
        (RerunReason.SKIPPED_WORK_WAS_NEEDED, False),
        (RerunReason.OUT_OF_MEMORY, False),
    ]
    assert next_job(first, Result("ok")) is None


def test_a_script_that_does_not_fit_is_run_again_only_to_find_its_need(null):
    (again,) = reruns(Job(Script(Command(["train.py"])), null, attribute=True), may_repeat=False)
    assert (again.workload.steps, again.attribute) == (5, True)
    assert again.backend.gpu_memory == LARGEST_MEMORY
    reported = after_rerun(EVERY_REASON, again, Result("error", "KeyError: 'x'\nTraceback"))
    assert (reported.status, reported.need) == ("oom", None)
    assert str(reported.caveats[0]) == "how much it needs is not known: KeyError: 'x'"


def test_a_script_at_a_terminal_is_not_repeated_for_a_cold_compile(null):
    job = Job(Script(Command(["train.py"])), null)
    cold = Result("ok", rerun_reasons=(RerunReason.COLD_COMPILE,))
    assert next_job(job, cold).rerun_for == cold.rerun_reasons
    assert next_job(job, cold, may_repeat=False) is None
