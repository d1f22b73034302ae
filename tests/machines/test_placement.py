from machines.jobs.placement import Host, Needs, Slot, Waiting, place


def host(number, *slots, name="colab-1", owner=1, ram=12_000, disk=50_000, away=""):
    return Host(number, owner, name, ram, disk, slots, away)


def gpu(device, free=15_000, busy=False):
    return Slot(device, True, free, 16_000, busy)


def cpu(device, free=12_000):
    return Slot(device, False, free, 16_000)


def job(number=1, priority=0, troubled_on=(), **needs):
    return Waiting(number, 1, Needs(**needs), priority, frozenset(troubled_on))


def reason(waiting, *hosts):
    return place([waiting], list(hosts)).waiting[waiting.job]


def test_a_gpu_goes_before_a_cpu_with_more_memory():
    assert place([job()], [host(1, cpu(1, 64_000)), host(2, gpu(2, 4_000))]).placed == {1: [2]}


def test_the_card_that_has_the_memory_is_picked_beside_another_program():
    assert place([job(gpu_mib=9_000)], [host(1, gpu(1, 4_000), gpu(2, 10_000))]).placed == {1: [2]}


def test_each_device_takes_one_job_and_sittings_go_first():
    plan = place([job(1), job(2), job(3, priority=10)], [host(1, gpu(1), gpu(2, 9_000))])
    assert plan.placed == {3: [1], 1: [2]}
    assert plan.waiting == {2: ("busy", "Waiting for a machine: colab-1 is busy.")}


def test_two_jobs_on_one_machine_share_its_ram():
    plan = place([job(1, ram_mib=8_000), job(2, ram_mib=8_000)], [host(1, gpu(1), gpu(2))])
    assert list(plan.placed) == [1]


def test_a_job_that_fits_nowhere_does_not_hold_up_the_next():
    assert place([job(1, gpu_mib=99_000), job(2)], [host(1, gpu(1))]).placed == {2: [1]}


def test_a_waiting_job_says_what_is_short():
    assert reason(job(gpu_mib=9_318), host(1, gpu(1, 4_096))) == (
        "no_machine",
        "Waiting for a machine: needs 9.1 GiB of GPU memory; colab-1 has 4.0 GiB free.",
    )
    assert "of RAM" in reason(job(cpu_mib=13_000), host(1, cpu(1)))[1]
    assert "of disk space" in reason(job(disk_mib=60_000), host(1, gpu(1)))[1]
    assert "colab-1 is paused" in reason(job(), host(1, gpu(1), away="paused"))[1]
    assert "offers no device" in reason(job(), host(1))[1]
    assert reason(job(gpu_mib=20_000), host(1, gpu(1, busy=True)))[0] == "no_machine"


def test_another_owners_machine_is_neither_used_nor_named():
    assert reason(job(), host(1, gpu(1), owner=2)) == ("no_machine", "No machine has joined yet.")


def test_a_named_machine_is_waited_for():
    assert place([job(machine="b")], [host(1, gpu(1), name="a"), host(2, cpu(2), name="b")]).placed == {
        1: [2]
    }


def test_what_began_on_a_gpu_waits_for_one_unless_its_owner_says_otherwise():
    assert "began on a GPU" in reason(job(began_on_gpu=True), host(1, cpu(1)))[1]
    assert place([job(began_on_gpu=True, allow_cpu=True)], [host(1, cpu(1))]).placed == {1: [1]}


def test_a_machine_where_it_crashed_is_the_second_choice():
    assert place([job(troubled_on=[1])], [host(1, gpu(1)), host(2, gpu(2, 5_000))]).placed == {1: [2]}
