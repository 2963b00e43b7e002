"""The model behind the benchmark's figures for many cores, on steps whose times can be worked out."""

from bench.scaling_model import Job, job_seconds, replay, typical_step


def job(*tasks, in_order=False, serial=0.0):
    return Job("op", in_order, serial, list(tasks))


def test_a_job_takes_whole_rounds_of_tasks():
    assert job_seconds(job(*[1] * 96), [1] * 32) == 3
    assert job_seconds(job(*[1] * 96), [1] * 64) == 2
    assert job_seconds(job(5, 5), [1] * 64) == 5


def test_an_idle_worker_takes_the_last_task_of_another():
    assert job_seconds(job(1, 1, 1, 4, 2, 2), [1, 1]) == 6
    assert job_seconds(job(4, 3, 2, 1, in_order=True), [1, 1]) == 5


def test_a_slow_worker_gets_fewer_tasks():
    assert job_seconds(job(*[1] * 6), [1, 0.5]) == 4


def test_a_step_adds_its_serial_stretches_and_barriers_and_waits_for_memory():
    step = replay([job(1, 1, serial=3), job(2, 2, 2, serial=1), job(serial=0.5)], [1, 1], barrier=10)
    assert step.seconds() == 4.5 + 20 + 5
    assert step.seconds(streaming=8) == 4.5 + 20 + 8


def test_the_typical_step_ignores_an_interruption_and_an_odd_cut():
    steps = [[job(1, 2, serial=1)], [job(90, 2, serial=1)], [job(1, 2, serial=70)], [job(1, 1, 1)]]
    assert typical_step(steps) == [job(1, 2, serial=1)]
