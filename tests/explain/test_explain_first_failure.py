import itertools

import pytest
from made_logs import (
    BACKWARD,
    FORWARD,
    GIB,
    GLOO_LOST,
    explain,
    oom,
    steps,
    torchrun_exit,
    traceback,
)

TIMEOUT = (
    "[rank0]:[E501 10:00:00.1 ProcessGroupNCCL.cpp:616] [Rank 0] Watchdog caught collective "
    "operation timeout: WorkNCCL(SeqNum=8, OpType=ALLREDUCE) ran for 600020 milliseconds\n"
)


def verdict(log):
    finding = explain(log).findings[0]
    return finding.cause, finding.phase, finding.ranks


def interleaved(*logs):
    rows = itertools.zip_longest(*(log.splitlines(keepends=True) for log in logs), fillvalue="")
    return "".join(itertools.chain.from_iterable(rows))


@pytest.mark.parametrize("prefix", ["[rank{}]: ", "[default{}]:", "{}: ", "[1,{}]<stderr>:"])
def test_a_peers_error_is_followed_back_to_the_rank_that_ran_out(prefix):
    waiting = traceback(BACKWARD, GLOO_LOST, prefix.format(0))
    failing = traceback(FORWARD, oom(gpu=3), prefix.format(3))
    (finding,) = explain(interleaved(waiting, failing) + torchrun_exit(3, 1)).findings
    assert (finding.cause, finding.phase, finding.ranks) == ("capacity", "forward", [3])
    assert "rank 0 are a consequence" in dict(finding._details)["then"]


def test_ranks_that_fail_alike_are_one_finding_and_others_stand_apart():
    logs = [traceback(FORWARD, oom(gpu=rank), f"[rank{rank}]: ") for rank in (2, 0, 1)]
    split = oom(gpu=5, allocated="17.00 GiB", unused="5.70 GiB")
    findings = explain("".join(logs) + traceback(BACKWARD, split, "[rank5]: ")).findings
    assert [(f.cause, f.ranks) for f in findings] == [
        ("capacity", [0, 1, 2]),
        ("fragmentation", [5]),
    ]
    assert findings[0].device == "cuda:2"


def test_the_launcher_knows_best_which_rank_was_first():
    log = traceback(BACKWARD, oom("2.00 GiB"), "[rank0]: ")
    log += traceback(FORWARD, oom("3.00 GiB", gpu=1), "[rank1]: ") + torchrun_exit(1, 1)
    assert explain(log).figures.requested == 3 * GIB


def test_ranks_without_prefixes_may_print_at_once():
    log = interleaved(traceback(BACKWARD, GLOO_LOST), traceback(BACKWARD, oom()))
    assert verdict(log) == ("capacity", "backward", [])


def test_a_killed_rank_takes_its_phase_from_the_peer_that_lost_it():
    log = steps(1, 5) + traceback(BACKWARD, GLOO_LOST, "[rank0]: ") + torchrun_exit(1, -9)
    assert verdict(log) == ("host_oom", "backward", [1])


def test_a_kill_that_cleans_up_after_a_gpu_failure_is_not_the_cause():
    log = traceback(FORWARD, oom(), "[rank0]: ") + torchrun_exit(1, -9)
    assert verdict(log) == ("capacity", "forward", [0])


@pytest.mark.parametrize(
    "line",
    [
        "Killed",
        "run.sh: line 4: 3141 Killed                  python train.py",
        "Epoch 1:  40%|####      | 4/10 [00:01<00:02,  3.00it/s, loss=1.2]Killed",
        "step 4 loss 1.25Killed",
        "/bin/sh: 1: Killed",
        "zsh: killed     python train.py",
        "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0. Some of the step tasks have",
        "slurmstepd-gpu07: error: Detected 2 oom-kill event(s) in step 7.batch cgroup.",
        "srun: error: gpu07: task 2: Out Of Memory",
        "[2024-05-01 10:00:00,1] [ERROR] [launch.py:325:sigkill_handler] ['python', 'a.py'] exits "
        "with return code = -9",
        "spawn.ProcessExitedException: process 1 terminated with signal SIGKILL",
        "subprocess.CalledProcessError: Command '['python']' died with <Signals.SIGKILL: 9>.",
        "subprocess.CalledProcessError: Command '['python']' returned non-zero exit status 137.",
        "RuntimeError: DataLoader worker (pid 31) is killed by signal: Killed.",
        "RuntimeError: DataLoader worker (pid 31) is killed by signal: Bus error. It is possible "
        "that dataloader's workers are out of shared memory.",
        "      Reason:       OOMKilled",
        "Process finished with exit code 137 (interrupted by signal 9: SIGKILL)",
        "[8123.4] Memory cgroup out of memory: Killed process 31 (python) total-vm:9kB",
        "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.",
        "mpirun noticed that process rank 2 with PID 0 on node a exited on signal 9 (Killed).",
        "OSError: [Errno 12] Cannot allocate memory",
        "  what():  std::bad_alloc",
    ],
)  # fmt: skip
def test_each_way_of_reporting_a_host_out_of_memory(line):
    assert verdict(f"{steps(1, 4)}{line}\n")[:2] == ("host_oom", None)


@pytest.mark.parametrize(
    ("last_words", "phase"),
    [
        ("Loading checkpoint shards:  50%|#####     | 1/2 [00:09<00:09,  9.00s/it]", "setup"),
        ("[logging.py:96:log_dist] [Rank 0] Creating torch.float16 ZeRO stage 2 optimizer",
         "optimizer_init"),
        ("***** Running Evaluation *****\n 30%|###       | 3/10 [00:01<00:02,  3.00it/s]", "eval"),
        ("Saving model checkpoint to out/checkpoint-500", "save"),
        ("Loading checkpoint shards: 100%|##| 2/2\n{'loss': 1.2, 'epoch': 0.1}", None),
    ],
)  # fmt: skip
def test_a_killed_process_was_doing_what_it_last_spoke_of(last_words, phase):
    assert verdict(f"{last_words}\nKilled\n")[:2] == ("host_oom", phase)


@pytest.mark.parametrize(
    "log",
    [
        steps(1, 50),
        traceback(FORWARD, "ValueError: bad shape", "[rank0]: ") + torchrun_exit(0, 1),
        traceback(['a.py:main:if "CUDA out of memory" in str(e) and x:'], "NameError: x"),
        traceback(["a.py:main:print(x)"], "BrokenPipeError: [Errno 32] Broken pipe"),
        "Tip: if you hit a CUDA out of memory error, lower the batch size.\n",
        "WARNING: long inputs may cause CUDA out of memory\nstep 1 loss 2.0\n",
        "slurmstepd: error: *** JOB 7 ON a CANCELLED AT 2024-05-01T10:00:00 DUE TO TIME LIMIT ***\n"
        "srun: error: a: task 0: Killed\n",
        "[launch.py:316:sigkill_handler] Killing subprocess 31\nexits with return code = -11",
        '"OOMKilled": false,\n',
    ],
)  # fmt: skip
def test_a_log_without_a_memory_error_gets_no_finding(log):
    assert explain(log).findings == []


def test_a_peer_that_died_of_something_else_is_quoted():
    log = traceback(FORWARD, "KeyError: 'labels'", "[rank1]: ")
    (finding,) = explain(log + traceback(BACKWARD, GLOO_LOST, "[rank0]: ")).findings
    assert "rank 1 died first" in finding.summary and "not a memory error" in finding.fix
    assert dict(finding._details)["first"] == "KeyError: 'labels'"


def test_a_timeout_alone_does_not_say_why():
    assert verdict(TIMEOUT) == ("unknown", None, [0])
    assert verdict(TIMEOUT + torchrun_exit(0, -6))[0] == "unknown"
    assert verdict(TIMEOUT + torchrun_exit(2, -11))[0] == "peer_rank_died"


def test_nccl_says_on_a_later_line_that_it_ran_out():
    error = (
        "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:275, unhandled cuda "
        "error\nncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n"
        "Cuda failure 2 'out of memory'"
    )
    (finding,) = explain(traceback(BACKWARD, error, "[rank1]: ")).findings
    assert (finding.cause, finding.phase) == ("unknown", "backward")
    assert "inside NCCL" in finding.summary


def test_nccls_own_warning_takes_the_stack_of_the_error_that_follows():
    log = "node:31:31 [0] include/alloc.h:48 NCCL WARN Cuda failure 'out of memory'\n"
    log += traceback(BACKWARD, "RuntimeError: NCCL error: unhandled cuda error") + steps(1, 9)
    (finding,) = explain(log).findings
    assert (finding.severity, finding.phase) == ("error", "backward")


def test_an_error_that_often_hides_a_full_gpu_is_a_warning():
    error = "RuntimeError: Unable to find a valid cuDNN algorithm to run convolution"
    (finding,) = explain(traceback(BACKWARD, error)).findings
    assert (finding.severity, finding.cause, finding.phase) == ("warning", "unknown", "backward")


def test_an_error_that_was_caught_is_a_note_and_the_fatal_one_is_the_verdict():
    caught = steps(1, 4) + f"WARNING: skipping batch: {oom('9.00 GiB')}\n" + steps(4, 9)
    assert [f.severity for f in explain(caught).findings] == ["note"]
    explanation = explain(caught + traceback(BACKWARD, oom()))
    assert [f.severity for f in explanation.findings] == ["error", "note"]
    assert explanation.figures.requested == 1.5 * GIB


def test_output_flushed_after_the_traceback_does_not_mean_survival():
    assert explain(traceback(FORWARD, oom()) + steps(1, 30)).findings[0].severity == "error"


def test_the_last_attempt_of_a_restarted_job_is_the_verdict():
    log = traceback(FORWARD, oom("9.00 GiB")) + steps(1, 9) + traceback(BACKWARD, oom())
    assert verdict(log)[1] == "backward"


def test_an_error_raised_while_handling_the_first_does_not_hide_it():
    log = traceback(BACKWARD, oom()) + "\nDuring handling of the above exception, another "
    log += "exception occurred:\n\n" + traceback(["a.py:main:torch.save(m, p)"], oom("2.00 MiB"))
    assert verdict(log)[:2] == ("capacity", "backward")


def test_spawn_names_the_rank():
    log = traceback(
        ["a.py:<module>:mp.spawn(main)"], "torch.multiprocessing.spawn.ProcessRaisedException: "
    )
    log += "\n-- Process 2 terminated with the following error:\n" + traceback(FORWARD, oom())
    assert verdict(log) == ("capacity", "forward", [2])
