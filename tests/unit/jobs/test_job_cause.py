"""Which rank is blamed for a job's failure."""

import random

import pytest

from gpulaunch.jobs.host.cause import RankExit, find_cause
from gpulaunch.jobs.host.last_words import lost_a_peer
from gpulaunch.jobs.messages import unrun_exit

GLOO = "RuntimeError: [../gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.1.0.2]:4"


def ended(time, code=1, line="", age=None, stopped=False):
    exit = unrun_exit(code, f"ended with {code}", stopped)
    exit |= {"last_lines": [line], "traceback_age": age}
    return RankExit("host", exit, time)


def follower(time):
    return ended(time, line=GLOO, age=0.1)


def stopped(time, **more):
    return ended(time, 143, stopped=True, **more)


def blame(*exits):
    cause, code = find_cause(dict(enumerate(exits)))
    return cause["rank"], cause["what"], code


@pytest.mark.parametrize(
    "line",
    [
        GLOO,
        "RuntimeError: [gloo/transport/tcp/pair.cc:525] Read error [::1]: Connection reset by peer",
        "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 1800000ms",
        "torch.distributed.DistNetworkError: Failed to recv, got 0 bytes.",
        "ncclRemoteError: A call failed possibly due to a network error",
        "what():  [Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1)",
    ],
)
def test_errors_that_follow_from_the_loss_of_a_peer(line):
    assert lost_a_peer(["Traceback (most recent call last):", line, "a warning at the exit"])


@pytest.mark.parametrize(
    "line",
    [
        "ConnectionResetError: [Errno 104] Connection reset by peer",
        "torch.distributed.DistNetworkError: The server socket has failed to listen on any local",
        "torch.OutOfMemoryError: CUDA out of memory.",
    ],
)
def test_errors_of_a_ranks_own(line):
    assert blame(stopped(20), ended(1, line=line, age=0.1)) == (1, "ended with 1", 1)


@pytest.mark.parametrize("seed", range(20))
def test_the_cause_is_found_in_any_order_of_exits(seed):
    rng = random.Random(seed)
    for _ in range(100):
        # Its trouble begins at time 0, and all else comes later.
        late, others = rng.uniform(0, 10), []
        fault = rng.choice(
            [ended(late, 1, "ValueError", late), ended(0, 137, GLOO), ended(0, None), ended(0, 3)]
        )
        for _ in range(rng.randrange(8)):
            time = rng.uniform(0.2, 10)
            unknown_error, survived = ended(time, 2, "OSError", 0.1), ended(time, 0, age=30)
            kinds = [follower(time), stopped(time), stopped(time, age=30), unknown_error, survived]
            others.append(rng.choice(kinds))
        rank = rng.randint(0, len(others))
        exits = list(enumerate([*others[:rank], fault, *others[rank:]]))
        cause, code = find_cause(dict(rng.sample(exits, len(exits))))
        assert (cause["rank"], code) == (rank, fault.exit["exit_code"])
        assert cause["followers"] == [n for n, each in exits if each.has_failed and n != rank]
        assert cause["stopped"] == [n for n, each in exits if each.exit["was_stopped"]]


def test_a_cause_without_a_traceback_may_exit_last():
    assert blame(follower(1), ended(5, 3), follower(2)) == (1, "ended with 3", 3)


@pytest.mark.parametrize("time", [0, 5])
def test_a_rank_that_finishes_too_early_is_the_cause_but_the_job_still_fails(time):
    rank, what, code = blame(follower(1), ended(time, 0, age=20))
    assert (rank, code) == (1, 1) and "status 0 while the other ranks still needed it" in what


def test_a_rank_that_raises_and_then_hangs_is_the_cause():
    rank, what, code = blame(follower(5), stopped(20), stopped(20, line="ValueError", age=19))
    assert (rank, code) == (2, 1) and "did not exit" in what


def test_a_rank_that_the_others_gave_up_on_is_the_cause():
    rank, what, code = blame(follower(1), stopped(11), follower(1))
    assert (rank, code) == (1, 1) and "did not answer" in what


def test_when_most_ranks_were_well_the_one_that_failed_is_named():
    assert blame(stopped(11), follower(1), stopped(11)) == (1, "ended with 1", 1)


def test_a_rank_that_was_ended_while_it_reported_a_lost_peer_only_followed():
    cause, _ = find_cause({0: stopped(2, line=GLOO), 1: ended(1), 2: stopped(2)})
    assert (cause["followers"], cause["stopped"]) == ([0], [2])


def test_when_all_lost_a_peer_the_first_is_named():
    assert blame(follower(2), follower(1)) == (1, "ended with 1", 1)


def raised(time, error, **more):
    rank = ended(time, age=0.1, **more)
    rank.exit["last_lines"] = ["Traceback (most recent call last):", "  File a", error, "bye"]
    return rank


def test_ranks_with_the_same_error_are_not_cause_and_follower():
    errors = [f"KeyError: 'shard-{rank}'" for rank in range(3)]
    exits = [raised(1, errors[0]), raised(2, errors[1]), raised(3, errors[2], stopped=True)]
    cause, _ = find_cause(dict(enumerate([*exits, raised(2, "OSError"), follower(2), stopped(3)])))
    assert [cause[key] for key in ("rank", "alike", "followers", "stopped")] == [
        0,
        [1, 2],
        [3, 4],
        [5],
    ]
    assert find_cause({0: ended(1, 2, "usage"), 1: ended(2, 2, "usage")})[0]["alike"] == [1]


def with_xid(rank, age):
    return rank._replace(exit={**rank.exit, "gpu_error": {"what": "Xid 79", "age": age}})


def test_a_rank_whose_gpu_failed_is_the_cause_although_it_says_that_it_lost_a_peer():
    assert blame(follower(1), with_xid(follower(2), 5))[0] == 1
    assert blame(ended(1), with_xid(ended(2), 5))[0] == 1


def test_a_rank_that_hung_after_its_gpu_failed_is_the_cause():
    hung = with_xid(stopped(610), 605)
    assert blame(follower(600), hung, stopped(610)) == (1, "did not go on after Xid 79", 1)


def test_an_xid_that_came_after_a_ranks_own_fault_is_not_the_cause():
    assert blame(ended(1), with_xid(stopped(3), 1))[0] == 0


ASSERT = "what():  CUDA error: device-side assert triggered"


@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_ranks_own_cuda_error_beats_the_xid_of_a_shared_card(is_stopped):
    own = ended(5, 134, stopped=is_stopped)
    own.exit["last_lines"] = [ASSERT, GLOO]
    exits = [with_xid(follower(1), 1), with_xid(own, 4), with_xid(stopped(6), 6)]
    cause, _ = find_cause(dict(enumerate(exits)))
    assert (cause["rank"], cause["followers"], cause["stopped"]) == (1, [0], [2])
    assert blame(follower(1), own, stopped(6))[0] == 1


def test_a_cause_that_said_nothing_is_explained_by_its_victim():
    cause, _ = find_cause({0: follower(1), 1: ended(0, 0, "done")})
    assert cause["last_lines"] == ["done", f"[rank 0] {GLOO}"]
